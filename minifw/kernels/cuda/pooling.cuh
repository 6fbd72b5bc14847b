// What pooling's two kernels share: the geometry, and which pixel a thread has.
//
// Images are (outer, height, width, inner). NCHW has outer = N * C and inner = 1, and channels last
// has outer = N and inner = C. A thread has VECTOR neighbours along `inner`.
#pragma once

using Values = Pack<Value, VECTOR>;

struct Range {
  Index first, end;
};

struct Axis {
  int64 length, places;  // of the input, and of the output
  int64 size, stride, padding, dilation;

  INLINE Index step() const { return MAX ? Index(dilation) : 1; }
  INLINE Index start(Index place) const { return place * Index(stride) - Index(padding); }
  INLINE Index span() const { return Index(size - 1) * step() + 1; }

  // The pixels of the image that a window has.
  INLINE Range window(Index place) const {
    if (ADAPTIVE)
      return {Index(place * length / places), Index(((place + 1) * length + places - 1) / places)};
    const Index first = start(place), end = first + span();
    const Index skipped = first < 0 ? (step() - 1 - first) / step() * step() : 0;
    return {first + skipped, end < length ? end : Index(length)};
  }

  // The windows whose span has this pixel.
  INLINE Range covering(Index pixel) const {
    if (ADAPTIVE)
      return {Index(pixel * places / length), Index(((pixel + 1) * places + length - 1) / length)};
    const Index padded = pixel + Index(padding), end = padded / Index(stride) + 1;
    return {padded < span() ? 0 : (padded - span()) / Index(stride) + 1,
            end < places ? end : Index(places)};
  }

  INLINE Index counted(Index place, bool counts_padding) const {
    if (!counts_padding) return window(place).end - window(place).first;
    const Index room = Index(length + padding) - start(place);
    return room < size ? room : Index(size);
  }
};

struct Pixel {
  Index outer, row, column, inner;

  INLINE Index offset(Index y, Index x, Index height, Index width, Index depth) const {
    return ((outer * height + y) * width + x) * depth + inner;
  }
};

struct Pooling {
  int64 elements;  // of what the kernel writes
  int64 inner;
  Axis down, across;
  int64 counts_padding, divisor;

  INLINE Pixel locate(Index offset, Index height, Index width) const {
    const Index pixel = offset / Index(inner), line = pixel / width, outer = line / height;
    return {outer, line - outer * height, pixel - line * width, offset - pixel * Index(inner)};
  }

  INLINE Value divisor_at(Index row, Index column) const {
    if (divisor) return divisor;
    return down.counted(row, counts_padding) * across.counted(column, counts_padding);
  }
};
