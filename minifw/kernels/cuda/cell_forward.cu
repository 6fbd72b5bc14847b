// cell_forward: one step of a recurrent cell, after the step's product.
//
// Reads   a `Step`, contiguous
// Writes  out (batch, size), any strides; the next h and c (batch, size)
//
// Past its length a sequence keeps its state and outputs 0.
#include "cell.cuh"

struct Args {
  Step step;
  Element* out;
  int64 out_row_stride, out_column_stride;
  Element* h;
  Value* c;
  int64 steps;
  IndexCheck check;
};

KERNEL(THREADS) {
  const Step& step = args.step;
  if (global_thread() >= step.batch * step.size) return;
  Cell cell(step, global_thread());
  cell.advance();
  args.out[cell.row * args.out_row_stride + cell.column * args.out_column_stride] =
      convert<Element>(cell.active ? cell.h : 0);
  args.h[cell.place] = convert<Element>(cell.active ? cell.h : cell.old_h);
  if constexpr (GATES == 4) args.c[cell.place] = cell.active ? cell.c : cell.old_c;
  if (step.lengths && step.time == 0 && cell.column == 0)
    args.check.passes(step.lengths[cell.row], args.steps + 1);
}
