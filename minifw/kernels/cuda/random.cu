// random: fill a contiguous tensor from one distribution. A thread turns each of its Philox blocks
// into as many elements as it has bits for. The formulas are those of ops/random.py.
#include "sampling.cuh"

enum Distribution { uniform, normal, exponential, bernoulli, integers, keep };

struct Args {
  Draw draw;
  Out* out;
  int64 count;
  Word parameters[2];
  IndexCheck check;
};

constexpr int PER_BLOCK = 128 / BITS;
using Draws = Pack<uint64, PER_BLOCK>;

template <int SIGNIFICANT> INLINE Value fraction(uint64 bits) {
  return as_number<Value, BITS>(bits >> (BITS - SIGNIFICANT)) / Value(1ull << SIGNIFICANT);
}

// Never fused with a sum, so that scaled uniform draws have the CPU's bits.
INLINE float rounded_product(float x, float y) { return __fmul_rn(x, y); }
INLINE double rounded_product(double x, double y) { return __dmul_rn(x, y); }

// Bernoulli's, from a tensor of T or from one number.
template <class T> INLINE Pack<Value, PER_BLOCK> chances_from(const Args& args, int64 first) {
  Pack<Value, PER_BLOCK> chances;
  if constexpr (present<T>) {
    const T* given = static_cast<const T*>(args.parameters[0].pointer) + first;
    int bad = -1;
    EACH(i, PER_BLOCK) {
      chances[i] = widen(first + i < args.count ? given[i] : T{});
      if (!(chances[i] >= 0 && chances[i] <= 1)) bad = i;
    }
    if (bad >= 0) blame(args.check, first + bad);
  } else {
    EACH(i, PER_BLOCK) chances[i] = args.parameters[0].real;
  }
  return chances;
}

template <Distribution KIND>
INLINE Out sample(const Args& args, const Draws& draws, int i, Value chance) {
  const Word a = args.parameters[0], b = args.parameters[1];
  if constexpr (KIND == uniform) {
    const Value unit = fraction<PRECISION>(draws[i]);
    return convert<Out>(rounded_product(unit, Value(b.real)) + Value(a.real));
  } else if constexpr (KIND == normal) {
    constexpr int FULL = BITS == 64 ? 53 : BITS - 8;
    const Value inside = fraction<FULL>(draws[i & ~1]);
    const Value radius = quick_root(2 * minus_log(1 - inside, inside));
    const Value turns = fraction<FULL>(draws[i | 1]);
    const Value unit = radius * (i & 1 ? sine_of_turns(turns) : cosine_of_turns(turns));
    return convert<Out>(unit * Value(b.real) + Value(a.real));
  } else if constexpr (KIND == exponential) {
    const Value past = open_fraction<Value, BITS>(draws[i]);
    const Value time = minus_log(1 - past, past) * Value(a.real);
    return convert<Out>(fmax(time, Value(b.real)));
  } else if constexpr (KIND == bernoulli) {
    return convert<Out>(open_fraction<Value, BITS>(draws[i]) < chance);
  } else if constexpr (KIND == integers) {
    return convert<Out>(a.integer + int64(__umul64hi(draws[i], b.integer)));
  } else {
    return convert<Out>(int64(draws[i]) >= a.integer);
  }
}

KERNEL(THREADS) {
  const Philox philox(args.draw);
  EACH(turn, TURNS) {
    const int64 block = (own_block() * TURNS + turn) * THREADS + threadIdx.x;
    const int64 first = block * PER_BLOCK;
    if (first >= args.count) return;
    const auto chances = chances_from<Chance>(args, first);
    const auto words = philox.block(block);
    const uint64 halves[2] = {words[0] | uint64(words[1]) << 32, words[2] | uint64(words[3]) << 32};
    Draws draws;
    EACH(i, PER_BLOCK) draws[i] = halves[i * BITS / 64] >> (i * BITS % 64) & ~0ull >> (64 - BITS);
    Pack<Out, PER_BLOCK> values;
    EACH(i, PER_BLOCK) values[i] = sample<DISTRIBUTION>(args, draws, i, chances[i]);
    if (first + PER_BLOCK <= args.count && uint64(args.out) % 16 == 0) {
      *reinterpret_cast<Pack<Out, PER_BLOCK>*>(args.out + first) = values;
    } else {
      EACH(i, PER_BLOCK) {
        if (first + i < args.count) args.out[first + i] = values[i];
      }
    }
  }
}
