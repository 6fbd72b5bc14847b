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

KERNEL(THREADS) {
  const int64 place = global_thread(), size = args.step.size;
  if (place >= args.step.batch * size) return;
  Cell cell(args.step, place);
  const Value later_h = or_zero(args.later.h, place) + or_zero(args.product, place);
  const Value later_c = or_zero(args.later.c, place);
  const Value grad_h = later_h + or_zero(args.grad, cell.row * args.grad_row_stride +
                                                        cell.column * args.grad_column_stride);
  cell.advance();
  cell.differentiate(grad_h, later_c);

  if constexpr (GATES == 4) {
    args.earlier.c[place] = cell.active ? cell.grad_old_c() : later_c;
    if (args.earlier.peephole) {
      const Value terms[] = {cell.grad_peephole(0), cell.grad_peephole(1), cell.grad_peephole(2)};
      EACH(term, 3) {
        const int64 at = (cell.row * 3 + term) * size + cell.column;
        args.earlier.peephole[at] =
            or_zero(args.later.peephole, at) + (cell.active ? terms[term] : 0);
      }
    }
  } else if constexpr (GATES == 3) {
    EACH(gate, 3)
      args.grad_b[cell.first_gate + gate * size] =
          convert<Element>(cell.active ? cell.grad_b(gate) : 0);
  }
  EACH(gate, GATES)
    args.grad_a[cell.first_gate + gate * size] =
        convert<Element>(cell.active ? cell.grad[gate] : 0);
  args.earlier.h[place] = cell.active ? cell.grad_old_h : later_h;
}
