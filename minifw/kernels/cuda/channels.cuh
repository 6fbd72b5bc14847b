// For kernels over (outer, channels, inner), in which a thread keeps its channels and walks over
// their positions.
//
// Channels last has inner = 1: a vector holds neighbouring channels, and `lanes` threads sit side
// by side. Otherwise the tensor is PLANAR: a block has one channel, and a vector holds neighbouring
// pixels. A block has one tile of the channels, and a part of its positions.
#pragma once
#include "tally.cuh"

constexpr int OWN_CHANNELS = PLANAR ? 1 : VECTOR;
using Values = Pack<Value, VECTOR>;
using Tallies = Tally<OWN_CHANNELS>;

INLINE Values all_of(Value value) {
  Values values;
  EACH(i, VECTOR) values[i] = value;
  return values;
}

struct Channels {
  int64 channels, inner;
  int64 positions;  // of one channel, in vectors if PLANAR
  int64 lanes;
};

struct Part : Channels {
  Index tile, part, parts;

  INLINE int width() const { return PLANAR ? 1 : lanes; }
  INLINE Index own() const {
    return (tile * width() + (threadIdx.x & (width() - 1))) * OWN_CHANNELS;
  }
  INLINE bool is_active() const { return own() < Index(channels); }

  INLINE Index offset(Index position) const {
    if (!PLANAR) return position * Index(channels) + own();
    const Index outer = position * VECTOR / Index(inner);
    return position * VECTOR + (outer * Index(channels - 1) + own()) * Index(inner);
  }

  // A per-channel operand's value for each element of this thread's vectors.
  template <class T> INLINE Values spread(const T* vector, Value otherwise = 0) const {
    const auto found = load<Value, OWN_CHANNELS>(vector + (is_active() ? own() : 0), otherwise);
    Values values;
    EACH(i, VECTOR) values[i] = found[i % OWN_CHANNELS];
    return values;
  }

  // use(offset, read(offset)) at each of this thread's positions, with UNROLL reads in flight.
  // A pass that starts where the one before it ended finds its first data in the L2 cache.
  template <bool FROM_END, class Read, class Use> INLINE void walk(Read read, Use use) const {
    if (!is_active()) return;
    const Index count = positions, rows = THREADS / Index(width()),
                row = threadIdx.x / Index(width());
    const auto at = [&](Index step) { return offset(FROM_END ? count - 1 - step : step); };
    Index top = part * rows * UNROLL;
    for (; top + rows * UNROLL <= count; top += parts * rows * UNROLL) {
      decltype(read(0)) found[UNROLL];
      EACH(k, UNROLL) found[k] = read(at(top + k * rows + row));
      EACH(k, UNROLL) use(at(top + k * rows + row), found[k]);
    }
    _Pragma("unroll 1") for (Index step = top + row; step < count; step += rows)
        use(at(step), read(at(step)));
  }

  // This thread's tally of x. One division serves a whole vector.
  template <bool WELFORD, class T> INLINE Tallies measure(const T* x) const {
    Tallies tally = {};
    const auto read = [&](Index at) { return load<Value, VECTOR>(x + at); };
    walk<true>(read, [&](Index, const Values& found) {
      if constexpr (PLANAR) {
        tally.merge<WELFORD>(tally_of<WELFORD>(found));
      } else {
        const Value share = quick_quotient(Value(1), ++tally.count);
        EACH(i, VECTOR) {
          const Value gap = WELFORD ? found[i] - tally.first[i] : found[i];
          tally.first[i] += WELFORD ? gap * share : gap;
          tally.second[i] += gap * (WELFORD ? found[i] - tally.first[i] : gap);
        }
      }
    });
    return tally;
  }

  // Merge the block's tallies, and write them as one row of (parts, channels).
  template <bool WELFORD> INLINE void report(Tallies tally, Tally<1>* partials) const {
    merge_across_block<WELFORD>(tally, width());
    if (threadIdx.x < width() && is_active())
      EACH(i, OWN_CHANNELS) partials[part * channels + own() + i] = tally.only(i);
  }
};

INLINE Part own_part(const Channels& shape) {
  return {shape, Index(blockIdx.x), Index(blockIdx.y), Index(gridDim.y)};
}
