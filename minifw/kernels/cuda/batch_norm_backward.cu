// batch_norm_backward: with g the gradient before the activation, and n the normalised x,
//
//     grad_residual = g;   grad_x = scale * (g - sum(g) / count - n * sum(g * n) / count)
//
// Reads   grad, other_grad, out (outer, channels, inner); forward's operands; the sums (channels,)
// Writes  grad_x, grad_residual; this block's part of the two sums, or if STAGED the whole sums
// Needs   tensors packed in one order. All but grad may be absent.
//
// Bandwidth-bound. Training takes the sums, and then uses them: in a SECOND launch, or STAGED. With
// given statistics grad_x needs no sums, so there are no Totals, and one pass does both.
#include "batch_norm.cuh"

struct Args {
  const Grad* grad;
  const OtherGrad* other_grad;
  const Out* out;
  Operands given;
  const Totals *bias_totals, *weight_totals;
  GradX* grad_x;
  GradWeight* grad_weight;
  GradBias* grad_bias;
  GradResidual* grad_residual;
  Tally<1>* partials;
  float64 inverse_count;
  Stages stages;
  Channels shape;
};

struct Found {
  Values grad, x, other_grad, out, residual;
};

INLINE Value through_activation(Value grad, Value x) { return ACTIVATION_BACKWARD; }

// With USES_SUMS, `shift` and `slope` start as the two sums.
template <bool USES_SUMS>
INLINE Tallies pass_over(const Args& args, const Part& part, Values shift = {}, Values slope = {}) {
  const Affine affine(args.given, part);
  EACH(i, VECTOR) {
    shift[i] *= Value(args.inverse_count);
    slope[i] *= Value(args.inverse_count) * affine.inverse_deviation[i];
  }

  // The residual's gradient is g itself, so a later launch needs nothing else but x.
  constexpr bool HAS_G = SECOND && same<GradResidual, Grad>, LAST = STAGED && USES_SUMS;
  const Grad* grads = HAS_G ? reinterpret_cast<const Grad*>(args.grad_residual) : args.grad;
  const auto read = [&](Index at) {
    Found found = {load_last<LAST>(grads + at), load_last<LAST>(args.given.x + at)};
    if (HAS_G) return found;
    found.other_grad = load_last<LAST>(args.other_grad + at);
    found.out = load_last<LAST>(args.out + at);
    found.residual = load_last<LAST>(args.given.residual + at);
    return found;
  };
  Tallies sums = {};
  part.walk<!USES_SUMS>(read, [&](Index at, const Found& found) {
    Values g, grad_x;
    EACH(i, VECTOR) {
      const Value z = affine.before_activation(i, found.x[i], found.residual[i]);
      const Value seen = present<Out> ? found.out[i] : SLOPE_FROM_OUTPUT ? activate(z) : z;
      const Value centred = found.x[i] - affine.mean[i];
      const Value grad = present<OtherGrad> ? found.grad[i] + found.other_grad[i] : found.grad[i];
      g[i] = HAS_G ? found.grad[i] : through_activation(grad, seen);
      sums.first[i % OWN_CHANNELS] += g[i];
      sums.second[i % OWN_CHANNELS] += g[i] * centred;
      grad_x[i] = affine.scale[i] * (USES_SUMS ? g[i] - shift[i] - centred * slope[i] : g[i]);
    }
    if (USES_SUMS == STAGED) store_last<LAST>(args.grad_residual + at, g);
    if (USES_SUMS == present<Totals>) store_last<LAST>(args.grad_x + at, grad_x);
  });
  EACH(i, OWN_CHANNELS) sums.second[i] *= affine.inverse_deviation[i];
  return sums;
}

KERNEL(THREADS, BLOCKS) {
  if constexpr (STAGED) {
    const auto first = [&](const Part& part) { return pass_over<false>(args, part); };
    const auto second = [&](const Part& part, const Tally<1>& sums) {
      if (part.part == 0 && threadIdx.x == 0) {
        store_one(args.grad_bias + part.tile, sums.first[0]);
        store_one(args.grad_weight + part.tile, sums.second[0]);
      }
      pass_over<true>(args, part, all_of(sums.first[0]), all_of(sums.second[0]));
    };
    args.stages.run<false>(args.shape, first, second);
  } else {
    const Part part = own_part(args.shape);
    const auto sums = pass_over<SECOND>(args, part, part.spread(args.bias_totals),
                                        part.spread(args.weight_totals));
    if constexpr (SUMS) part.report<false>(sums, args.partials);
  }
}
