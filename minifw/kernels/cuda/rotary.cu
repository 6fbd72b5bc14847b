// rotary: first = a * cos - SIGN * b * sin;  second = b * cos + SIGN * a * sin
//
// Reads   x (rows, 2 * half) with any strides between rows; tables with any strides
// Writes  out, likewise; it may be x itself
//
// A thread turns VECTOR neighbouring pairs. It is bandwidth-bound: the tables stay in the cache.
#include "strided.cuh"

constexpr int OPERANDS = 6;

struct Args {
  const X* x;
  const Cos* cos;
  const Sin* sin;
  const SecondCos* second_cos;
  const SecondSin* second_sin;
  Out* out;
  int64 count, half;
  int64 steps[4];                   // each table's, from pair to pair
  Strides<OPERANDS, RANK> strides;  // the last dimension counts a row's threads
};

using Values = Pack<Value, VECTOR>;

template <class T> INLINE Values table(const T* address, int64 step, const Values& otherwise = {}) {
  if constexpr (!present<T>) return otherwise;
  else if constexpr (PACKED_TABLES) return load<Value, VECTOR>(address);
  else {
    Values values;
    EACH(i, VECTOR) values[i] = convert<Value>(address[i * step]);
    return values;
  }
}

KERNEL(THREADS) {
  if (global_thread() >= args.count) return;
  Index at[OPERANDS];
  args.strides.locate(global_thread(), at);
  const int64 apart = INTERLEAVED ? VECTOR : args.half;
  Values x[2] = {load<Value, VECTOR>(args.x + at[0]), load<Value, VECTOR>(args.x + at[0] + apart)};
  const Values cos = table(args.cos + at[1], args.steps[0]);
  const Values sin = table(args.sin + at[2], args.steps[1]);
  const Values second_cos = table(args.second_cos + at[3], args.steps[2], cos);
  const Values second_sin = table(args.second_sin + at[4], args.steps[3], sin);
  EACH(i, VECTOR) {
    Value& first = INTERLEAVED ? x[2 * i / VECTOR][2 * i % VECTOR] : x[0][i];
    Value& second = INTERLEAVED ? x[(2 * i + 1) / VECTOR][(2 * i + 1) % VECTOR] : x[1][i];
    const Value a = first, b = second;
    first = a * cos[i] - SIGN * b * sin[i];
    second = b * second_cos[i] + SIGN * a * second_sin[i];
  }
  store(args.out + at[5], x[0]);
  store(args.out + at[5] + apart, x[1]);
}
