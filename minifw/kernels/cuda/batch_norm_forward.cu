// batch_norm_forward: out = act((x - mean) / sqrt(variance + eps) * weight + bias + residual)
//
// Reads   x, residual (outer, channels, inner); weight, bias, mean, variance (channels,)
// Writes  out, like x; if STAGED, first mean and variance, as x's own
// Needs   tensors packed in one order. With only a bias, this is a convolution's epilogue.
//
// Bandwidth-bound. A thread works out its channels' factors once.
#include "batch_norm.cuh"

struct Args {
  Operands given;
  Out* out;
  Stages stages;
  Channels shape;
};

struct Found {
  Values x, residual;
};

INLINE void normalise(const Args& args, const Part& part, const Affine& affine) {
  const auto read = [&](Index at) {
    return Found{load_last<STAGED>(args.given.x + at), load_last<STAGED>(args.given.residual + at)};
  };
  part.walk<false>(read, [&](Index at, const Found& found) {
    Values out;
    EACH(i, VECTOR) out[i] = activate(affine.before_activation(i, found.x[i], found.residual[i]));
    store_last<STAGED>(args.out + at, out);
  });
}

KERNEL(THREADS, BLOCKS) {
  if constexpr (STAGED) {
    const auto first = [&](const Part& part) { return part.measure<true>(args.given.x); };
    const auto second = [&](const Part& part, const Tally<1>& total) {
      const Value mean = total.first[0], variance = total.second[0] / total.count;
      if (part.part == 0 && threadIdx.x == 0) {
        store_one(args.given.mean + part.tile, mean);
        store_one(args.given.variance + part.tile, variance);
      }
      normalise(args, part, Affine(args.given, part, all_of(mean), all_of(variance)));
    };
    args.stages.run<true>(args.shape, first, second);
  } else {
    const Part part = own_part(args.shape);
    normalise(args, part, Affine(args.given, part));
  }
}
