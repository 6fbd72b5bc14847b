// region_pool: each bin's mean or MAX over a grid of samples; or, BACKWARD, its gradient spread
//
// Reads   image (N, C, H, W); boxes (K, 4); their images' numbers; the winners, if already chosen
// Writes  bins, and for MAX their winning samples (K, C, down.bins, across.bins). BACKWARD reads
//         those, and adds to a zeroed image with atomics
// Needs   packed tensors, except the image
//
// A thread works out the samples of one bin, and uses them for CHUNK channels.
#include "scalar.cuh"

constexpr int TAPS = WHOLE_PIXELS ? 1 : 2;

// A bin's samples along one axis. Only `count` are visited, but a mean divides by `divisor`.
struct Run {
  Value start, step, divisor;
  int count;
};

struct Taps {
  Index offsets[2];
  Value weights[2];
};

struct Axis {
  int64 size, stride, bins;

  INLINE int clipped(int64 pixel) const { return pixel < 0 ? 0 : pixel < size ? pixel : size; }

  INLINE Run pixels(Value low, Value high, int place) const {
    const int first = round(low), side = maximum(int(round(high)) - first + 1, 1);
    const int start = clipped(first + int64(place) * side / bins);
    const int count = clipped(first + (int64(place + 1) * side + bins - 1) / bins) - start;
    return {Value(start), 1, Value(count), count};
  }

  INLINE Run samples(Value low, Value high, int place, int ratio, bool aligned) const {
    const Value width = (aligned ? high - low : maximum(high - low, Value(1))) / Value(bins);
    const Value start = low - Value(aligned ? 0.5 : 0) + place * width;
    const Value total = ratio ? Value(ratio) : maximum<Value>(ceil(width), 0);
    const Value step = width / maximum(total, Value(1));
    Value skipped = 0, count = total;
    if (!ratio) {  // of a huge box, visit only the samples on the image and beside it
      skipped = fmax(fmin(floor((-2 - start) / step), total - 1), Value(0));
      count = minimum(total - skipped, Value(2 * size + 8));
    }
    return {start + (skipped + Value(0.5)) * step, step, total, int(count)};
  }

  INLINE Taps taps(const Run& run, int number) const {
    const Value at = run.start + number * run.step, last = int(size) - 1;
    if (WHOLE_PIXELS) return {{Index(at) * Index(stride)}, {1}};
    const Value inside = at >= -1 && at <= last + 1, held = minimum(maximum(at, Value(0)), last);
    const Index pixel = held, following = held < last ? pixel + 1 : pixel;
    const Value fraction = held - Value(pixel);
    return {{pixel * Index(stride), following * Index(stride)},
            {inside * (1 - fraction), inside * fraction}};
  }
};

struct Args {
  Image* image;
  const Value* boxes;
  const int64* numbers;
  const int32* chosen;
  Bins* bins;
  int32* winners;
  int64 threads, channels, image_stride, channel_stride, ratio, aligned;
  float64 scale;
  Axis down, across;
};

KERNEL(THREADS) {
  if (global_thread() >= args.threads) return;
  const Index thread = global_thread(), channels = args.channels, columns = args.across.bins;
  const Index per_box = Index(args.down.bins) * columns, chunks = (channels + CHUNK - 1) / CHUNK;
  const Index bin = thread % per_box, box = thread / per_box / chunks;
  const Index channel = thread / per_box % chunks * CHUNK, left = channels - channel;
  const Index first = (box * channels + channel) * per_box + bin;

  Value corners[4];
  bool valid = true;
  EACH(i, 4) corners[i] = args.boxes[4 * box + i] * Value(args.scale);
  EACH(i, 4) valid &= absolute(corners[i]) <= FARTHEST_CORNER;
  const auto run_along = [&](const Axis& axis, Value low, Value high, int place) {
    if (!valid) return Run{};
    if (WHOLE_PIXELS) return axis.pixels(low, high, place);
    return axis.samples(low, high, place, args.ratio, args.aligned);
  };
  const Run rows = run_along(args.down, corners[1], corners[3], bin / columns);
  const Run across = run_along(args.across, corners[0], corners[2], bin % columns);
  const Value share = MAX ? 1 : 1 / maximum(rows.divisor * across.divisor, Value(1));

  Value results[CHUNK];
  int winners[CHUNK];
  Index planes[CHUNK];
  EACH(c, CHUNK) {
    const Index own = c < left ? c : 0;
    planes[c] = Index(args.numbers[box]) * Index(args.image_stride) +
                (channel + own) * Index(args.channel_stride);
    results[c] = BACKWARD && c < left ? share * widen(args.bins[first + c * per_box]) : 0;
    winners[c] = MAX && args.chosen ? args.chosen[first + own * per_box] : -1;
  }

  for (int i = 0, number = 0; i < rows.count; ++i) {
    const Taps ys = args.down.taps(rows, i);
    for (int j = 0; j < across.count; ++j, ++number) {
      const Taps xs = args.across.taps(across, j);
      EACH(c, CHUNK) {
        Value value = 0;
        EACH(y, TAPS)
          EACH(x, TAPS) {
            Image* pixel = args.image + (planes[c] + ys.offsets[y] + xs.offsets[x]);
            const Value weight = ys.weights[y] * xs.weights[x];
#if BACKWARD
            if (c < left && weight != 0 && (!MAX || winners[c] == number))
              atomicAdd(pixel, weight * results[c]);
#else
            const Value stored = widen(*pixel);
            value += weight != 0 ? weight * stored : 0;
#endif
          }
        if (BACKWARD) continue;
        if (MAX && !args.chosen && (value > results[c] || value != value || number == 0))
          winners[c] = number;
        if (!MAX) results[c] += value;
        else if (winners[c] == number) results[c] = value;
      }
    }
  }

  EACH(c, CHUNK) {
    if (BACKWARD || c >= left) continue;
    const Value result = valid ? share * results[c] : Value(__uint_as_float(0x7fc00000));
    args.bins[first + c * per_box] = convert<Bins>(result);
    if (MAX) args.winners[first + c * per_box] = winners[c];
  }
}
