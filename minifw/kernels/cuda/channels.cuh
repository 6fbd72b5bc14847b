// For kernels over (outer, channels, inner), in which a thread keeps its channels and walks over
// their positions.
//
// Channels last has inner = 1: a vector holds neighbouring channels, and `lanes` threads sit side
// by side. Otherwise the tensor is PLANAR: a block has one channel, and a vector holds neighbouring
// pixels. blockIdx.x chooses the channels, and blockIdx.y a part of the positions.
#pragma once
#include "tally.cuh"

constexpr int OWN_CHANNELS = PLANAR ? 1 : VECTOR;
using Values = Pack<Value, VECTOR>;

struct Channels {
  int64 channels, inner;
  int64 positions;  // of one channel, in vectors if PLANAR
  int64 lanes;

  INLINE Index own() const {
    return (Index(blockIdx.x) * Index(lanes) + (threadIdx.x & (lanes - 1))) * OWN_CHANNELS;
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
    const Index count = positions, rows = THREADS / Index(lanes), row = threadIdx.x / Index(lanes);
    const auto at = [&](Index step) { return offset(FROM_END ? count - 1 - step : step); };
    Index top = blockIdx.y * rows * UNROLL;
    for (; top + rows * UNROLL <= count; top += gridDim.y * rows * UNROLL) {
      decltype(read(0)) found[UNROLL];
      EACH(k, UNROLL) found[k] = read(at(top + k * rows + row));
      EACH(k, UNROLL) use(at(top + k * rows + row), found[k]);
    }
    _Pragma("unroll 1") for (Index step = top + row; step < count; step += rows)
      use(at(step), read(at(step)));
  }

  // Merge the block's tallies, and write them as one row of (gridDim.y, channels).
  template <bool WELFORD, int N> INLINE void report(Tally<N> own_tally, Tally<1>* partials) const {
    Tally<OWN_CHANNELS> tally;
    if constexpr (PLANAR) {
      tally = own_tally.only(0);
      EACH(i, N - 1) tally.template merge<WELFORD>(own_tally.only(i + 1));
    } else {
      tally = own_tally;
    }
    merge_across_block<WELFORD>(tally, lanes);
    if (threadIdx.x < lanes && is_active())
      EACH(i, OWN_CHANNELS) partials[blockIdx.y * channels + own() + i] = tally.only(i);
  }
};
