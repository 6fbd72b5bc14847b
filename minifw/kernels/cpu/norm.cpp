// add_norm: h = alpha * residual + drop(relu(x + bias));  out = norm(h) * weight + shift, which may
// be quantised. Without x, h is the residual. norm_backward: all their gradients, as derived in
// ops/norms.py.
//
// Needs   contiguous tensors; an absent one is a null pointer
//
// A row stays in the L1 cache, so each optional part can be a plain loop of its own.
#include "rows.h"

struct Statistics {
  Value mean, inverse_deviation;

  INLINE Statistics(const Value* h, int64 width, Value eps, bool rms) {
    mean = rms ? 0 : sum_of(width, itself, h) / width;
    inverse_deviation =
        rsqrt(sum_of(width, [&](auto x) { return (x - mean) * (x - mean); }, h) / width + eps);
  }
  template <class T> INLINE T normalise(T h) const { return (h - mean) * inverse_deviation; }
};

struct Quantisation {
  float64 scale, low, high;
  int64 ties_away;

  INLINE void store(int8* target, Value* y, int64 width) const {
    const Value factor = scale, least = low, most = high;
    ACROSS(i, width) {
      const Value scaled = y[i] * factor;
      y[i] = scaled < least ? least : scaled > most ? most : scaled == scaled ? scaled : 0;
    }
    if (ties_away)
      ACROSS(i, width) target[i] = int(y[i]) + int(2 * (y[i] - int(y[i])));
    else
      ACROSS(i, width) target[i] = int(rint(y[i]));
  }
};

struct Forward {
  const Value *residual, *weight, *shift, *x, *bias;
  DropoutArgs dropout;
  void* out;
  Value* h;
  uint8* passed;  // given with a relu
  Rows rows;      // with a spare row if `out` is int8
  float64 eps;
  int64 rms;
  float64 alpha;
  Quantisation quantisation;
};

ENTRY(add_norm, Forward) {
  args.rows.each([args](int64, int64 first, Part part) {
    const int64 width = part.width;
    const Value *h = args.residual + first, alpha = args.alpha;
    if (args.x) {
      Value* sum = args.h + first;
      ACROSS(i, width) sum[i] = args.x[first + i];
      if (args.bias)
        ACROSS(i, width) sum[i] += args.bias[i];
      if (args.passed)
        ACROSS(i, width) {
          args.passed[first + i] = !(sum[i] <= 0);
          sum[i] = sum[i] <= 0 ? 0 : sum[i];
        }
      drop(args.dropout, sum, width, first);
      if (args.residual)
        ACROSS(i, width) sum[i] += alpha * h[i];
      h = sum;
    }
    const Statistics statistics(h, width, args.eps, args.rms);
    Value* out = args.rows.spare ? part.spare() : (Value*)args.out + first;
    ACROSS(i, width) out[i] = statistics.normalise(h[i]);
    if (args.weight)
      ACROSS(i, width) out[i] *= args.weight[i];
    if (args.shift)
      ACROSS(i, width) out[i] += args.shift[i];
    if (args.rows.spare) args.quantisation.store((int8*)args.out + first, out, width);
  });
}

struct Backward {
  const Value *grad, *grad_h, *h, *weight;
  const uint8* passed;
  DropoutArgs dropout;
  Value *grad_residual, *grad_weight, *grad_shift, *grad_x, *grad_bias;
  Rows rows;
  float64 eps;
  int64 rms;
  float64 alpha;
};

ENTRY(norm_backward, Backward) {
  args.rows.each([args](int64, int64 first, Part part) {
    const int64 width = part.width;
    const Value *h = args.h + first, *grad = args.grad + first, alpha = args.alpha;
    const Statistics statistics(h, width, args.eps, args.rms);
    Value *weight_sums = part.sums(0), *g = args.grad_x ? args.grad_x + first : part.spare();
    if (args.grad_weight)
      ACROSS(i, width) weight_sums[i] += grad[i] * statistics.normalise(h[i]);
    if (args.grad_shift) part.add(1, grad);

    ACROSS(i, width) g[i] = grad[i];
    if (args.weight)
      ACROSS(i, width) g[i] *= args.weight[i];
    const Value mean = args.rms ? 0 : sum_of(width, itself, g) / width;
    const Value along =
        sum_of(width, [&](auto g, auto h) { return g * statistics.normalise(h); }, g, h) / width;
    ACROSS(i, width)
      g[i] = statistics.inverse_deviation * (g[i] - mean - statistics.normalise(h[i]) * along);
    if (args.grad_h)
      ACROSS(i, width) g[i] += args.grad_h[first + i];
    if (args.grad_residual)
      ACROSS(i, width) args.grad_residual[first + i] = alpha * g[i];
    drop(args.dropout, g, width, first);
    if (args.passed)
      ACROSS(i, width) g[i] = args.passed[first + i] ? g[i] : 0;
    if (args.grad_bias) part.add(2, g);
  });
  args.rows.store_sums(0, args.grad_weight);
  args.rows.store_sums(1, args.grad_shift);
  args.rows.store_sums(2, args.grad_bias);
}
