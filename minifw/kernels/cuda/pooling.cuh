// What pooling's two kernels share: the geometry, and which cell of the image a thread has.
//
// Images are (outer, height, width, inner). NCHW has outer = N * C and inner = 1, and channels last
// has outer = N and inner = C. One access moves VECTOR neighbours along `inner`; or, where that is
// 1, PACK pixels or RUN windows of a row. Those lie wholly on the image or wholly off it.
//
// The window is a constant and loops count from the cell's corner, so for a small window they
// unroll, and the compiler settles which pixel is which tap of which window.
#pragma once

#define UNROLL_IF_SHORT _Pragma("unroll 4")

INLINE Index round_down(Index x, Index step) { return (x < 0 ? x - step + 1 : x) / step * step; }

// The windows `base + j`, for j from `first` to `end`. A pixel is `depth` into window `base`.
struct Covering {
  Index base, first, end, depth;
};

template <Index SIZE, Index STRIDE, Index PADDING, Index DILATION, Index CELL> struct Axis {
  static constexpr Index size = SIZE, stride = STRIDE, padding = PADDING, dilation = DILATION;
  static constexpr Index cell = CELL;  // a thread's windows in forward, and its pixels in backward
  static constexpr Index SPAN = (SIZE - 1) * DILATION + 1;
  int64 length, places, cells;  // of the input, of the output, and of the threads

  INLINE bool has_pixel(Index pixel) const { return 0 <= pixel && pixel < Index(length); }
  INLINE bool has_window(Index place) const { return 0 <= place && place < Index(places); }
  INLINE bool is_tap(Index depth) const {
    return ADAPTIVE || (0 <= depth && depth < SPAN && depth % DILATION == 0);
  }

  INLINE Index start(Index place) const {
    return ADAPTIVE ? place * length / places : place * STRIDE - PADDING;
  }
  INLINE Index span(Index place) const {
    return ADAPTIVE ? ((place + 1) * length + places - 1) / places - start(place) : SPAN;
  }

  // The windows whose span meets `count` pixels from `offset` on in a cell. Some may not exist.
  INLINE Covering covering(Index own, Index offset, Index count) const {
    if (ADAPTIVE)
      return {0, Index(own * places / length), Index(((own + 1) * places + length - 1) / length)};
    const Index base = CELL % STRIDE ? own * CELL / STRIDE : own * (CELL / STRIDE);
    const Index depth = (CELL % STRIDE ? own * CELL % STRIDE : 0) + offset + PADDING;
    const Index first = round_down(depth - SPAN, STRIDE) / STRIDE + 1;
    const Index end = (depth + count - 1) / STRIDE + 1, left = Index(places) - base;
    if (SPAN <= 4 * STRIDE) return {base, first, end, depth};  // few enough to unroll
    return {base, first > -base ? first : -base, end < left ? end : left, depth};
  }

  INLINE Index counted(Index place, bool counts_padding) const {
    const Index margin = counts_padding ? PADDING : 0, limit = Index(length) + margin;
    const Index first = start(place), end = first + span(place);
    return (end < limit ? end : limit) - (first > -margin ? first : -margin);
  }
};

using Down = Axis<DOWN>;
using Across = Axis<ACROSS>;

struct Cell {
  Index outer, row, column, inner;
};

struct Pooling {
  int64 threads, channels;
  Down down;
  Across across;
  int64 counts_padding;
  float64 uniform_share;

  INLINE Index inner() const { return CHANNELS_LAST ? channels : 1; }

  INLINE Cell locate(Unsigned thread) const {
    const Unsigned packs = Unsigned(inner()) / VECTOR, columns = across.cells, rows = down.cells;
    const Unsigned cell = thread / packs, line = cell / columns;
    return {Index(line / rows), Index(line % rows), Index(cell % columns),
            Index(thread % packs * VECTOR)};
  }

  INLINE Index pixel_at(const Cell& own, Index y, Index x) const {
    return ((own.outer * Index(down.length) + y) * Index(across.length) + x) * inner() + own.inner;
  }
  INLINE Index window_at(const Cell& own, Index y, Index x) const {
    return ((own.outer * Index(down.places) + y) * Index(across.places) + x) * inner() + own.inner;
  }

  // A tap's number, from how deep into the window it lies each way.
  INLINE Index tap(Index dy, Index dx) const {
    return dy / Down::dilation * Across::size + dx / Across::dilation;
  }

  // Adaptive windows differ in size, so there a tap's number is its pixel's in the plane.
  INLINE Index place(Index y, Index x) const { return y * Index(across.length) + x; }

  // The weight of each pixel in a window's mean.
  INLINE Value share(Index row, Index column) const {
    if (UNIFORM) return uniform_share;
    return 1 / Value(down.counted(row, counts_padding) * across.counted(column, counts_padding));
  }
};
