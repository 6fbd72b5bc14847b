// cell_backward: one step back through a recurrent cell. The gates are worked out again.
//
// Reads   a `Step`; grad (batch, size), any strides; what the later step left: `product`, which is
//         its grad_b @ weight, and a `Carried`. Each of these may be null, which stands for zero.
// Writes  grad_a and, for a GRU, grad_b (batch, GATES * size); a `Carried`, which may be in place
#include "cell.cuh"

struct Carried {
  Value* h;         // (batch, size): the gradient of h other than through the product
  Value* c;         // (batch, size)
  Value* peephole;  // (batch, 3, size): a running sum over the steps
};

struct Args {
  Step step;
  const Element* grad;
  int64 grad_row_stride, grad_column_stride;
  const Element* product;
  Carried later, earlier;
  Element* grad_a;
  Element* grad_b;
};

template <class T> INLINE Value or_zero(const T* values, int64 place) {
  return values ? widen(values[place]) : 0;
}

INLINE Value sigmoid_slope(Value y) { return y * (1 - y); }
INLINE Value tanh_slope(Value y) { return 1 - y * y; }

KERNEL(THREADS) {
  const int64 place = global_thread(), size = args.step.size;
  if (place >= args.step.batch * size) return;
  Cell cell(args.step, place);
  const Value later_h = or_zero(args.later.h, place) + or_zero(args.product, place);
  const Value later_c = or_zero(args.later.c, place);
  const Value grad_h = later_h + or_zero(args.grad, cell.row * args.grad_row_stride +
                                                        cell.column * args.grad_column_stride);
  cell.advance();

  Value grad[GATES], direct = 0;
  if constexpr (GATES == 4) {
    const Value i = cell.gates[0], f = cell.gates[1], g = cell.gates[2], o = cell.gates[3];
    grad[3] = grad_h * cell.squashed * sigmoid_slope(o);
    const Value grad_c =
        later_c + grad_h * o * tanh_slope(cell.squashed) + grad[3] * cell.peephole[2];
    grad[0] = grad_c * g * sigmoid_slope(i);
    grad[1] = grad_c * cell.old_c * sigmoid_slope(f);
    grad[2] = grad_c * i * tanh_slope(g);
    const Value peeped = grad[0] * cell.peephole[0] + grad[1] * cell.peephole[1];
    args.earlier.c[place] = cell.active ? grad_c * f + peeped : later_c;
    if (args.earlier.peephole) {
      const Value terms[] = {grad[0] * cell.old_c, grad[1] * cell.old_c, grad[3] * cell.c};
      EACH(term, 3) {
        const int64 at = (cell.row * 3 + term) * size + cell.column;
        args.earlier.peephole[at] =
            or_zero(args.later.peephole, at) + (cell.active ? terms[term] : 0);
      }
    }
  } else if constexpr (GATES == 3) {
    const Value r = cell.gates[0], z = cell.gates[1], n = cell.gates[2];
    grad[2] = grad_h * (1 - z) * tanh_slope(n);
    grad[0] = grad[2] * cell.b[2] * sigmoid_slope(r);
    grad[1] = grad_h * (cell.old_h - n) * sigmoid_slope(z);
    direct = grad_h * z;
    EACH(gate, 3)
      args.grad_b[cell.first_gate + gate * size] =
          convert<Element>(cell.active ? grad[gate] * (gate == 2 ? r : 1) : 0);
  } else {
    grad[0] = RELU ? (cell.h <= 0 ? 0 : grad_h) : grad_h * tanh_slope(cell.h);
  }
  EACH(gate, GATES)
    args.grad_a[cell.first_gate + gate * size] = convert<Element>(cell.active ? grad[gate] : 0);
  args.earlier.h[place] = cell.active ? direct : later_h;
}
