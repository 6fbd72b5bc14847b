// random: fill a contiguous tensor from one distribution. A thread turns one Philox block into
// as many elements as it has bits for. The formulas are those of ops/random.py.
#include "philox.cuh"

enum Distribution { uniform, normal, integers, keep };

struct Args {
  Draw draw;
  Out* out;
  int64 count;
  int64 parameters[2];  // integers: low and span; keep: the threshold
};

constexpr int PER_BLOCK = 128 / BITS;

template <int SIGNIFICANT> INLINE Value fraction(uint64 bits) {
  return Value(bits >> (BITS - SIGNIFICANT)) / Value(1ull << SIGNIFICANT);
}

template <Distribution KIND>
INLINE Out sample(const uint64 (&draws)[PER_BLOCK], int i, const int64 (&parameters)[2]) {
  if constexpr (KIND == uniform) {
    return convert<Out>(fraction<PRECISION>(draws[i]));
  } else if constexpr (KIND == normal) {
    constexpr int FULL = BITS == 64 ? 53 : BITS - 8;
    const Value radius = sqrt(-2 * log(1 - fraction<FULL>(draws[i & ~1])));
    const Value half_turns = 2 * fraction<FULL>(draws[i | 1]);
    return convert<Out>(radius * (i & 1 ? sinpi(half_turns) : cospi(half_turns)));
  } else if constexpr (KIND == integers) {
    return convert<Out>(parameters[0] + int64(draws[i] % uint64(parameters[1])));
  } else {
    return convert<Out>(int64(draws[i]) >= parameters[0]);
  }
}

KERNEL(THREADS) {
  const int64 first = global_thread() * PER_BLOCK;
  if (first >= args.count) return;
  const auto words = Philox(args.draw).block(global_thread());
  const uint64 halves[2] = {words[0] | uint64(words[1]) << 32, words[2] | uint64(words[3]) << 32};
  uint64 draws[PER_BLOCK];
  EACH(i, PER_BLOCK) draws[i] = halves[i * BITS / 64] >> (i * BITS % 64) & ~0ull >> (64 - BITS);
  EACH(i, PER_BLOCK) {
    if (first + i < args.count)
      args.out[first + i] = sample<DISTRIBUTION>(draws, i, args.parameters);
  }
}
