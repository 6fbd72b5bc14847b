// pooling_forward: each window's mean; or its MAX, and which tap that is
//
// Reads   x (outer, height, width, inner)
// Writes  out, taps (outer, down.places, across.places, inner)
// Needs   packed tensors
//
// A thread has RUN windows of a row. The cache serves the pixels that it shares with other threads.
#include "pooling.cuh"
#include "scalar.cuh"

struct Args {
  const X* x;
  X* out;
  Tap* taps;
  Pooling shape;
};

KERNEL(THREADS) {
  const Pooling& shape = args.shape;
  if (global_thread() >= shape.threads) return;
  const Cell own = shape.locate(global_thread());
  const Index column = own.column * RUN;
  const Index top = shape.down.start(own.row), left = shape.across.start(column);
  const Index height = shape.down.span(own.row);
  const Index width = shape.across.span(column) + (RUN - 1) * Across::stride;
  const Index aligned = round_down(-Across::padding, PACK) + Across::padding;

  Pack<Value, RUN * VECTOR> result;
  Pack<Index, RUN * VECTOR> taps;
  EACH(i, RUN * VECTOR) result[i] = MAX ? lowest<Value>() : 0, taps[i] = -1;
  UNROLL_IF_SHORT
  for (Index dy = 0; dy < height; dy += Down::dilation) {
    UNROLL_IF_SHORT
    for (Index dx = aligned; dx < width; dx += PACK * Across::dilation) {
      // Padding reads the first pixels in vain: without a branch, all loads are in flight at once.
      const bool inside = shape.down.has_pixel(top + dy) & shape.across.has_pixel(left + dx);
      const Index at = inside ? shape.pixel_at(own, top + dy, left + dx) : 0;
      const auto pixels = load<Value, PACK * VECTOR>(args.x + at);
      EACH(pixel, PACK * VECTOR)
        EACH(window, RUN) {
          const Index depth = dx + pixel / VECTOR - window * Across::stride;
          const int i = window * VECTOR + pixel % VECTOR;
          const Value x = pixels[pixel];
          const bool counts = inside & shape.across.is_tap(depth);
          if (!MAX && counts) result[i] += x;
          if (MAX & counts & ((x > result[i]) | (x != x) | (taps[i] < 0))) {
            result[i] = x;
            taps[i] = ADAPTIVE ? shape.place(top + dy, left + dx) : shape.tap(dy, depth);
          }
        }
    }
  }
  if (!MAX)
    EACH(i, RUN * VECTOR) result[i] *= shape.share(own.row, column + i / VECTOR);
  const Index at = shape.window_at(own, own.row, column);
  store(args.out + at, result);
  store(args.taps + at, taps);
}
