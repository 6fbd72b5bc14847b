// pooling_forward: each window's mean; or its MAX, and that pixel's place in its plane
//
// Reads   x (outer, height, width, inner)
// Writes  out, places (outer, down.places, across.places, inner)
// Needs   packed tensors
//
// A thread has one window. Where windows overlap, the cache serves the repeated reads.
#include "pooling.cuh"
#include "scalar.cuh"

struct Args {
  const X* x;
  X* out;
  Place* places;
  Pooling shape;
};

KERNEL(THREADS) {
  const Pooling& shape = args.shape;
  if (global_thread() * VECTOR >= shape.elements) return;
  const Index own = global_thread() * VECTOR, width = shape.across.length;
  const Pixel pixel = shape.locate(own, shape.down.places, shape.across.places);
  const Range rows = shape.down.window(pixel.row), columns = shape.across.window(pixel.column);

  Values result;
  Pack<Index, VECTOR> places;
  EACH(i, VECTOR) result[i] = MAX ? lowest<Value>() : 0, places[i] = -1;
  for (Index row = rows.first; row < rows.end; row += shape.down.step())
    for (Index column = columns.first; column < columns.end; column += shape.across.step()) {
      const Index at = pixel.offset(row, column, shape.down.length, width, shape.inner);
      const auto x = load<Value, VECTOR>(args.x + at);
      EACH(i, VECTOR) {
        if (!MAX) result[i] += x[i];
        else if (x[i] > result[i] || x[i] != x[i] || places[i] < 0)
          result[i] = x[i], places[i] = row * width + column;
      }
    }
  if (!MAX) {
    const Value share = 1 / shape.divisor_at(pixel.row, pixel.column);
    EACH(i, VECTOR) result[i] *= share;
  }
  store(args.out + own, result);
  store(args.places + own, places);
}
