// batch_norm_forward: out = act((x - mean) / sqrt(variance + eps) * weight + bias + residual)
//
// Reads   x, residual (outer, channels, inner); weight, bias, mean, variance (channels,)
// Writes  out, like x
// Needs   tensors packed in one order. With only a bias, this is a convolution's epilogue.
//
// Bandwidth-bound. A thread works out its channels' factors once.
#include "batch_norm.cuh"

struct Args {
  Operands given;
  Out* out;
  Channels shape;
};

struct Found {
  Values x, residual;
};

KERNEL(THREADS, BLOCKS) {
  const Affine affine(args.given, args.shape);
  const auto read = [&](Index at) {
    return Found{load<Value, VECTOR>(args.given.x + at),
                 load<Value, VECTOR>(args.given.residual + at)};
  };
  args.shape.walk<false>(read, [&](Index at, const Found& found) {
    Values out;
    EACH(i, VECTOR) out[i] = activate(affine.before_activation(i, found.x[i], found.residual[i]));
    store(args.out + at, out);
  });
}
