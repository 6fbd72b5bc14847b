// Sums, peaks and dropout along a contiguous row of `Value`.
#pragma once
#include "philox.cuh"

#if defined(__AVX512F__)
constexpr int LANES = 64 / sizeof(Value);
#elif defined(__AVX__)
constexpr int LANES = 32 / sizeof(Value);
#else
constexpr int LANES = 16 / sizeof(Value);
#endif
typedef Value Vector __attribute__((vector_size(LANES * sizeof(Value)), aligned(sizeof(Value))));

// Combine term(rows[i]...) for every i, in a fixed order. Both functions take Vectors and Values.
template <class Combine, class Term, class... Row>
INLINE Value fold(Value identity, Combine combine, int64 count, Term term, Row... rows) {
  Vector lanes = Vector{} + identity;
  int64 i = 0;
  for (; i + LANES <= count; i += LANES)
    lanes = combine(lanes, term(*(const Vector*)(rows + i)...));
  Value result = identity;
  EACH(lane, LANES / 2)
    result = combine(result, combine(Value(lanes[lane]), Value(lanes[lane + LANES / 2])));
  for (; i < count; ++i) result = combine(result, term(rows[i]...));
  return result;
}

constexpr auto itself = [](auto x) { return x; };
constexpr auto times = [](auto x, auto y) { return x * y; };

// A long sum is taken in blocks, so that float32 does not drift.
template <class Term, class... Row> INLINE Value sum_of(int64 count, Term term, Row... rows) {
  constexpr int64 BLOCK = 1024;
  double total = 0;
  for (int64 i = 0; i < count; i += BLOCK)
    total +=
        fold(0, [](auto x, auto y) { return x + y; }, least(BLOCK, count - i), term, rows + i...);
  return total;
}

// It passes over a NaN, which still spoils the row when the peak is subtracted from it.
INLINE Value peak_of(int64 count, const Value* row) {
  return fold(lowest<Value>(), [](auto x, auto y) { return y > x ? y : x; }, count, itself, row);
}

// Dropout, if there is a key, of the `count` values from logical index `first`.
static void drop(const DropoutArgs& args, Value* values, int64 count, int64 first) {
  if (!args.draw.key) return;
  constexpr int BATCH = 256;
  const Philox philox(args.draw);
  const int32 threshold = args.threshold, skipped = first % 8;
  const Value keep_scale = args.keep_scale;
  for (int64 done = 0; done < count; done += BATCH) {
    const int64 size = least(BATCH, count - done);
    uint32 words[BATCH / 2 + 4];
    ACROSS(i, ceil_div(skipped + size, 8)) {
      const auto block = philox.block((first + done) / 8 + i);
      EACH(word, 4) words[4 * i + word] = block[word];
    }
    typedef uint16 __attribute__((may_alias)) HalfWord;
    const HalfWord* draws = (const HalfWord*)words + skipped;
    ACROSS(i, size) values[done + i] *= draws[i] >= threshold ? keep_scale : 0;
  }
}
