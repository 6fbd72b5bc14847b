// The arithmetic of one element of a recurrent cell, both ways. The CPU's kernels include this too.
#pragma once
#include "scalar.cuh"

INLINE Value sigmoid_slope(Value y) { return y * (1 - y); }
INLINE Value tanh_slope(Value y) { return 1 - y * y; }

// GATES is 4 for an LSTM (i, f, g, o), 3 for a GRU (r, z, n), and 1 for tanh or RELU.
struct Gates {
  Value a[GATES], b[GATES], old_h = 0, old_c = 0, peephole[3] = {};  // given
  Value gates[GATES], h, c = 0, squashed;                            // from `advance`
  Value grad[GATES], grad_old_h = 0, grad_c, peeped;                 // from `differentiate`

  INLINE void advance() {
    if constexpr (GATES == 4) {
      EACH(i, 2) gates[i] = sigmoid(a[i] + b[i] + peephole[i] * old_c);
      gates[2] = tanh(a[2] + b[2]);
      c = gates[1] * old_c + gates[0] * gates[2];
      gates[3] = sigmoid(a[3] + b[3] + peephole[2] * c);
      squashed = tanh(c);
      h = gates[3] * squashed;
    } else if constexpr (GATES == 3) {
      EACH(i, 2) gates[i] = sigmoid(a[i] + b[i]);
      gates[2] = tanh(a[2] + gates[0] * b[2]);
      h = (1 - gates[1]) * gates[2] + gates[1] * old_h;
    } else {
      h = RELU ? maximum(a[0] + b[0], Value(0)) : tanh(a[0] + b[0]);
    }
  }

  // After `advance`. `grad` is the gradient of a, and `grad_old_h` leaves out the way through b.
  INLINE void differentiate(Value grad_h, Value later_c) {
    if constexpr (GATES == 4) {
      const Value i = gates[0], f = gates[1], g = gates[2], o = gates[3];
      grad[3] = grad_h * squashed * sigmoid_slope(o);
      grad_c = later_c + grad_h * o * tanh_slope(squashed) + grad[3] * peephole[2];
      grad[0] = grad_c * g * sigmoid_slope(i);
      grad[1] = grad_c * old_c * sigmoid_slope(f);
      grad[2] = grad_c * i * tanh_slope(g);
      peeped = grad[0] * peephole[0] + grad[1] * peephole[1];
    } else if constexpr (GATES == 3) {
      const Value r = gates[0], z = gates[1], n = gates[2];
      grad[2] = grad_h * (1 - z) * tanh_slope(n);
      grad[0] = grad[2] * b[2] * sigmoid_slope(r);
      grad[1] = grad_h * (old_h - n) * sigmoid_slope(z);
      grad_old_h = grad_h * z;
    } else {
      grad[0] = RELU ? (!(h <= 0) ? grad_h : 0) : grad_h * tanh_slope(h);
    }
  }

  // Only for a GRU.
  INLINE Value grad_b(int gate) const { return grad[gate] * (gate == 2 ? gates[0] : 1); }

  // Only for an LSTM.
  INLINE Value grad_old_c() const { return grad_c * gates[1] + peeped; }
  INLINE Value grad_peephole(int row) const { return row < 2 ? grad[row] * old_c : grad[3] * c; }
};
