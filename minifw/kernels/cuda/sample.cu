// sample: images read at float coordinates; or, BACKWARD, each read's gradient added to its taps
//
// Reads   image (N, C, H, W); ys, xs (M, OH, OW); which image each of the M reads, if given
// Writes  reads (M, C, OH, OW). BACKWARD reads those, and adds to a zeroed image with atomics
//
// Any strides will do. A thread works out the taps of one point, and uses them for CHUNK channels.
#include "scalar.cuh"
#include "strided.cuh"

enum { AT_YS, AT_XS, AT_READS, OWNER, CHANNEL, OFFSETS };

struct Taps {
  Index offsets[TAPS];
  Value weights[TAPS];
  bool inside[TAPS];
};

INLINE int beyond_border(int i, int size) { return BORDER; }

struct Axis {
  int64 size, stride;
  float64 polynomials[TAPS][TAPS];  // per tap, in the coordinate's fraction, highest power first

  // A NaN coordinate reads pixels that exist, with NaN weights.
  INLINE Taps taps(Value coordinate) const {
    const Value held = maximum(minimum(coordinate, Value(FARTHEST)), -Value(FARTHEST));
    const Value whole = TAPS == 1 ? rint(held) : floor(held), fraction = held - whole;
    Taps found;
    EACH(tap, TAPS) {
      const int i = (whole == whole ? int(whole) : 0) + tap - (TAPS - 1) / 2;
      const bool on_image = uint32(i) < uint32(size);
      found.offsets[tap] = Index(on_image ? i : beyond_border(i, size)) * Index(stride);
      found.inside[tap] = on_image || !CONSTANT;
      Value weight = 0;
      EACH(power, TAPS) weight = weight * fraction + Value(polynomials[tap][power]);
      found.weights[tap] = weight;
    }
    return found;
  }
};

struct Args {
  Image* image;
  const Value *ys, *xs;
  const int64* numbers;
  Reads* reads;
  float64 constant;
  int64 threads, channels, image_stride, channel_stride, reads_channel_stride;
  Axis down, across;
  Strides<OFFSETS, 4> strides;
};

KERNEL(THREADS) {
  if (global_thread() >= args.threads) return;
  Index at[OFFSETS];
  args.strides.locate(global_thread(), at);
  const Taps rows = args.down.taps(args.ys[at[AT_YS]]);
  const Taps columns = args.across.taps(args.xs[at[AT_XS]]);
  const Index owner = args.numbers ? args.numbers[at[OWNER]] : at[OWNER];
  const Index left = Index(args.channels) - at[CHANNEL];
  Value totals[CHUNK];  // stored last, so that all loads are in flight at once
  EACH(c, CHUNK) {
    const Index own = c < left ? c : 0;
    const Index plane =
        owner * Index(args.image_stride) + (at[CHANNEL] + own) * Index(args.channel_stride);
    const Reads* read = args.reads + (at[AT_READS] + own * Index(args.reads_channel_stride));
    totals[c] = BACKWARD ? widen(*read) : 0;
    EACH(y, TAPS)
      EACH(x, TAPS) {
        Image* pixel = args.image + (plane + rows.offsets[y] + columns.offsets[x]);
        const Value weight = rows.weights[y] * columns.weights[x];
        const bool inside = rows.inside[y] & columns.inside[x];
#if BACKWARD
        if (inside && c < left) atomicAdd(pixel, weight * totals[c]);
#else
        const Value stored = widen(*pixel);
        totals[c] += weight * (inside ? stored : Value(args.constant));
#endif
      }
  }
  EACH(c, CHUNK)
    if (!BACKWARD && c < left)
      args.reads[at[AT_READS] + c * Index(args.reads_channel_stride)] = convert<Reads>(totals[c]);
}
