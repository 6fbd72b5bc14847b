// pooling_backward: each pixel's share of the gradients of the windows that cover it
//
// Reads   grad, and for MAX the winning taps (outer, down.places, across.places, inner)
// Writes  grad_x (outer, height, width, inner)
// Needs   packed tensors
//
// A thread gathers for a cell of pixels: no atomics, no zeroing, and the same bits every time.
#include "pooling.cuh"

struct Args {
  const X* grad;
  X* grad_x;
  const Tap* taps;
  Pooling shape;
};

using Pixels = Pack<Value, PACK * VECTOR>;

// The gradients of PACK pixels, from (dy, dx) on in a thread's cell.
INLINE Pixels gather(const Args& args, const Cell& own, Index dy, Index dx) {
  const Pooling& shape = args.shape;
  const Covering rows = shape.down.covering(own.row, dy, 1);
  const Covering columns = shape.across.covering(own.column, dx, PACK);
  Pixels total = {};
  UNROLL_IF_SHORT
  for (Index j = rows.first; j < rows.end; ++j) {
    const Index row = rows.base + j, down = rows.depth - j * Down::stride;
    if (!shape.down.is_tap(down)) continue;
    UNROLL_IF_SHORT
    for (Index k = round_down(columns.first, RUN); k < columns.end; k += RUN) {
      const Index column = columns.base + k;
      const bool exists = shape.down.has_window(row) & shape.across.has_window(column);
      const Index at = exists ? shape.window_at(own, row, column) : 0;  // no branch, as in forward
      const auto grad = load<Value, RUN * VECTOR>(args.grad + at);
      const auto taps = load<Index, RUN * VECTOR>(args.taps + at);
      EACH(window, RUN) {
        const Value share = MAX ? 1 : shape.share(row, column + window);
        EACH(pixel, PACK * VECTOR) {
          const Index across = columns.depth + pixel / VECTOR - (k + window) * Across::stride;
          const int i = window * VECTOR + pixel % VECTOR;
          const Index tap = ADAPTIVE ? shape.place(own.row, own.column) : shape.tap(down, across);
          if (exists & shape.across.is_tap(across) & (!MAX | (taps[i] == tap)))
            total[pixel] += grad[i] * share;
        }
      }
    }
  }
  return total;
}

KERNEL(THREADS) {
  const Pooling& shape = args.shape;
  if (global_thread() >= shape.threads) return;
  const Cell own = shape.locate(global_thread());
  constexpr int PACKS = Across::cell / PACK;
  Pixels totals[Down::cell][PACKS];  // stored last, so that what they share is loaded once
  EACH(dy, Down::cell)
    EACH(pack, PACKS) totals[dy][pack] = gather(args, own, dy, pack * PACK);
  EACH(dy, Down::cell)
    EACH(pack, PACKS) {
      const Index y = own.row * Down::cell + dy, x = own.column * Across::cell + pack * PACK;
      if (shape.down.has_pixel(y) & shape.across.has_pixel(x))
        store(args.grad_x + shape.pixel_at(own, y, x), totals[dy][pack]);
    }
}
