// What batch norm's two kernels share, so that backward finds the very sign that forward did.
#pragma once
#include "channel_stages.cuh"
#include "scalar.cuh"

struct Operands {  // any may be absent
  const X* x;
  const Weight* weight;
  const Bias* bias;
  const Residual* residual;
  Mean* mean;
  Variance* variance;
  float64 eps;
};

struct Affine {
  Values mean, inverse_deviation, scale, bias;

  INLINE Affine(const Operands& given, const Part& part)
      : Affine(given, part, part.spread(given.mean), part.spread(given.variance)) {}

  INLINE Affine(const Operands& given, const Part& part, Values means, Values variance) {
    mean = means;
    bias = part.spread(given.bias);
    const Values weight = part.spread(given.weight, 1);
    EACH(i, VECTOR) {
      inverse_deviation[i] = present<Variance> ? rsqrt(variance[i] + Value(given.eps)) : 1;
      scale[i] = inverse_deviation[i] * weight[i];
    }
  }

  // The mean is not folded into the bias: beside a large one, x * scale would lose its digits.
  INLINE Value before_activation(int i, Value x, Value residual) const {
    const Value z = fma(x - mean[i], scale[i], bias[i]);
    return present<Residual> ? z + residual : z;
  }
};

INLINE Value activate(Value x) { return ACTIVATION; }
