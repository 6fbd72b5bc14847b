// What attention's three kernels for Hopper share. The formulas are derived in ops/attention.py.
//
// A block is one warpgroup. It owns a tile of queries or keys, and the others stream past it.
// Several blocks share a multiprocessor, so that one's products run during the others'
// exponentials.
//
// Both backward kernels work the weights out: that takes seven products instead of five, but needs
// no atomics, no pass before or after, and no barrier between warpgroups.
#pragma once
#include "scalar.cuh"
#include "wgmma.cuh"

constexpr int TILE = 64, STAGES = 3;  // a tile has as many rows as a head has features
constexpr float LOG2_E = 1.4426950408889634f;

struct Tile {
  Pack<uint32, 4> chunks[TILE * 8];

  // Eight halves of a row, where the copy engine's swizzle has put them.
  INLINE Pack<uint32, 4>& at(int row, int chunk) { return chunks[8 * row + (chunk ^ row % 8)]; }
};

// What the first kernel tells the second of a tile's queries.
struct alignas(16) Rows {
  float shift[TILE];  // the log of the sum of exponentials, to base 2
  float flow[TILE];   // rowsum(grad * out)
};

struct Target {  // (batch, heads, length, TILE), last stride 1
  Half* start;
  int64 batch_stride, head_stride, row_stride;
};

struct Angles {  // each table is (batch, length, TILE / 2)
  const Table* tables[4];
  int64 batch_stride, row_stride;
};

struct BackwardArgs {
  TensorMap q, k, v, out, grad;
  const float* log_totals;  // (batch, heads, queries)
  Rows* rows;               // (batch, heads, tiles of queries)
  Target grad_q, grad_k, grad_v;
  Angles angles;
  int64 heads, queries, keys;
  float64 scale;
};

using Sums = float[32];
using Held = uint32[4][4];  // a tile in registers, as the left side of products

INLINE int tiles_in(int length) { return (length + TILE - 1) / TILE; }
INLINE int lane() { return threadIdx.x % 32; }
INLINE int warp_top() { return threadIdx.x / 32 * 16; }
// Where in the tile the thread's sum `i` is.
INLINE int row_of(int i) { return warp_top() + lane() / 4 + i / 2 % 2 * 8; }
INLINE int column_of(int i) { return i / 4 * 8 + lane() % 4 * 2 + i % 2; }

// The address that this lane gives to move the warp's 16 x 16 square number `part`.
INLINE void* square_of(Tile& tile, int part) {
  return &tile.at(warp_top() + lane() % 16, 2 * part + lane() / 16);
}

INLINE void hold(Held& held, Tile& tile) {
  EACH(part, 4) load_tiles<false>(held[part], square_of(tile, part));
}

INLINE void hold(Held& held, const Sums& sums) {
  EACH(i, 16) held[i / 4][i % 4] = pack_pair<Half>(sums[2 * i], sums[2 * i + 1]);
}

// Start sums = left @ tile.T, as a batch of its own. `left` cannot stay in registers across a loop:
// CUDA 13.0's assembler gives them to other values after one turn.
INLINE void start_scores(Sums& sums, const Tile& left, const Tile& tile) {
  EACH(part, 4) {
    start_product<Half, false>(sums, operand_at(&left, 0) + 2 * part,
                               operand_at(&tile, 0) + 2 * part, part > 0);
  }
  close_batch();
}

// Start sums += weights @ tile.
INLINE void start_adding(Sums& sums, const Held& weights, const Tile& tile) {
  EACH(part, 4)
    start_product<Half, true>(sums, weights[part], operand_at(&tile, 0) + 128 * part, true);
}

// Rotary positions, as in rotary.cu, if there are TABLES. A thread has both members of each pair.
INLINE void rotate(Sums& sums, const Angles& angles, int batch, int first, int length) {
  EACH(pair, TABLES ? 16 : 0) {
    const int i = INTERLEAVED ? 2 * pair : pair, j = i + (INTERLEAVED ? 1 : 16);
    const int row = minimum(first + row_of(i), length - 1);
    const int angle = INTERLEAVED ? i / 4 * 4 + lane() % 4 : column_of(i);
    const int64 at = batch * angles.batch_stride + row * angles.row_stride + angle * ANGLE_STRIDE;
    const auto table = [&](int which) { return convert<float>(angles.tables[which][at]); };
    const float a = sums[i], b = sums[j];
    sums[i] = a * table(0) - SIGN * b * table(1);
    sums[j] = b * table(TABLES - 2) + SIGN * a * table(TABLES - 1);
  }
}

// By way of a tile that is no longer needed, so that each store covers whole rows.
INLINE void store_rows(const Target& target, int batch, int head, int first, int length, Sums& sums,
                       float upper_scale, float lower_scale, Tile& spare) {
  EACH(i, 32) sums[i] *= i / 2 % 2 ? lower_scale : upper_scale;
  Held rounded;
  hold(rounded, sums);
  EACH(part, 4) store_tiles(square_of(spare, part), rounded[part]);
  __syncwarp();
  Half* start = target.start + batch * target.batch_stride + head * target.head_stride;
  EACH(turn, 4) {
    const int row = warp_top() + 4 * turn + lane() / 8;
    auto* chunks = reinterpret_cast<Pack<uint32, 4>*>(start + (first + row) * target.row_stride);
    if (first + row < length) chunks[lane() % 8] = spare.at(row, lane() % 8);
  }
}

// In the last tile of keys that a tile of queries sees, from key `first`.
INLINE bool is_hidden(int i, int first, int keys) {
  return CAUSAL ? column_of(i) > row_of(i) : first + column_of(i) >= keys;
}

template <int COUNT> INLINE void prepare(Barrier (&barriers)[COUNT]) {
  EACH(i, COUNT) barriers[i].init(1);
  hand_to_copy_engine();
}
