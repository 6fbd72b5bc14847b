// pooling_backward: each pixel's share of the gradients of the windows that cover it
//
// Reads   grad, and for MAX the winners' places (outer, down.places, across.places, inner)
// Writes  grad_x (outer, height, width, inner)
// Needs   packed tensors
//
// A thread gathers for one pixel: no atomics and no zeroing, and the result repeats bit for bit.
#include "pooling.cuh"

struct Args {
  const X* grad;
  X* grad_x;
  const Place* places;
  Pooling shape;
};

KERNEL(THREADS) {
  const Pooling& shape = args.shape;
  if (global_thread() * VECTOR >= shape.elements) return;
  const Index own = global_thread() * VECTOR, width = shape.across.length;
  const Pixel pixel = shape.locate(own, shape.down.length, width);
  const Range rows = shape.down.covering(pixel.row), columns = shape.across.covering(pixel.column);

  Values total = {};
  for (Index row = rows.first; row < rows.end; ++row)
    for (Index column = columns.first; column < columns.end; ++column) {
      const Index at =
          pixel.offset(row, column, shape.down.places, shape.across.places, shape.inner);
      const auto grad = load<Value, VECTOR>(args.grad + at);
      const auto places = load<Index, VECTOR>(args.places + at);
      const Value share = MAX ? 1 : 1 / shape.divisor_at(row, column);
      EACH(i, VECTOR)
        if (!MAX || places[i] == pixel.row * width + pixel.column) total[i] += grad[i] * share;
    }
  store(args.grad_x + own, total);
}
