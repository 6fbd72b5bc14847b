// batch_norm_backward: with g the gradient before the activation, and n the normalised x,
//
//     grad_residual = g;   grad_x = scale * (g - sum(g) / count - n * sum(g * n) / count)
//
// Reads   grad, other_grad, out (outer, channels, inner); forward's operands; the two sums (channels,)
// Writes  grad_x, grad_residual; and this block's part of the two sums, for channel_totals
// Needs   tensors packed in one order. All but grad may be absent.
//
// Bandwidth-bound. Training launches it twice: to take the sums, and then to use them. With given
// statistics grad_x needs no sums, so one launch does both.
#include "batch_norm.cuh"

struct Args {
  const Grad* grad;
  const OtherGrad* other_grad;
  const Out* out;
  Operands given;
  const Totals *bias_totals, *weight_totals;
  GradX* grad_x;
  GradResidual* grad_residual;
  Tally<1>* partials;
  float64 inverse_count;
  Channels shape;
};

struct Found {
  Values grad, other_grad, out, x, residual;
};

INLINE Value through_activation(Value grad, Value x) { return ACTIVATION_BACKWARD; }

KERNEL(THREADS, BLOCKS) {
  const Affine affine(args.given, args.shape);
  Values shift = args.shape.spread(args.bias_totals), slope = args.shape.spread(args.weight_totals);
  EACH(i, VECTOR) {
    shift[i] *= Value(args.inverse_count);
    slope[i] *= Value(args.inverse_count) * affine.inverse_deviation[i];
  }

  Tally<VECTOR> sums = {};
  const auto read = [&](Index at) {
    return Found{load<Value, VECTOR>(args.grad + at), load<Value, VECTOR>(args.other_grad + at),
                 load<Value, VECTOR>(args.out + at), load<Value, VECTOR>(args.given.x + at),
                 load<Value, VECTOR>(args.given.residual + at)};
  };
  args.shape.walk<!present<Totals>>(read, [&](Index at, const Found& found) {
    Values g, grad_x;
    EACH(i, VECTOR) {
      const Value z = affine.before_activation(i, found.x[i], found.residual[i]);
      const Value seen = present<Out> ? found.out[i] : SLOPE_FROM_OUTPUT ? activate(z) : z;
      const Value centred = found.x[i] - affine.mean[i];
      const Value grad = present<OtherGrad> ? found.grad[i] + found.other_grad[i] : found.grad[i];
      g[i] = through_activation(grad, seen);
      sums.first[i] += g[i];
      sums.second[i] += g[i] * centred;
      grad_x[i] = affine.scale[i] * (present<Totals> ? g[i] - shift[i] - centred * slope[i] : g[i]);
    }
    store(args.grad_residual + at, g);
    store(args.grad_x + at, grad_x);
  });
  if constexpr (SUMS) {
    EACH(i, VECTOR) sums.second[i] *= affine.inverse_deviation[i];
    args.shape.report<false>(sums, args.partials);
  }
}
