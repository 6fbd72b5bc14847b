// What attention's kernels share. A block works on TILE queries and TILE keys at a time, and each
// warp takes 16 rows of every product. A thread holds two rows' scores for eight keys of a group.
//
// A Philox block holds the dropout draws of eight neighbouring keys, but a tensor core gives a
// thread only two neighbouring columns. So keys are shuffled as they enter shared memory, such that
// a thread's columns in four adjacent tiles are eight neighbouring keys. No draw is then wasted.
#pragma once
#include "philox.cuh"
#include "scalar.cuh"
#include "tensor_core.cuh"

constexpr int TILE = THREADS / 2;            // queries or keys
constexpr int GROUP = 32;                    // keys that are shuffled among themselves
constexpr int CHUNK = 16 / sizeof(Element);  // what one access moves
constexpr Value LOG2_E = 1.4426950408889634;

// A tile in shared memory. Zeros fill a row up to WIDTH, and a gap follows against bank conflicts.
template <int SIZE> struct alignas(16) Rows {
  static constexpr int WIDTH = (SIZE + 15) / 16 * 16, PITCH = WIDTH + CHUNK;
  Element at[TILE][PITCH];
};

// A warp's 16 x SIZE, laid out as a tensor core holds it.
template <int SIZE> struct Sums {
  Value at[Rows<SIZE>::WIDTH / 8][4];

  // Element `i` of the thread's values in its row `half`.
  INLINE Value& operator()(int half, int i) { return at[i / 2][2 * half + i % 2]; }
  INLINE Value operator()(int half, int i) const { return at[i / 2][2 * half + i % 2]; }
};
using Scores = Sums<GROUP>;

// One (length, SIZE) matrix. If STRIDE gives its row stride, rows are at immediate offsets.
template <int SIZE, int64 STRIDE> struct Head {
  Element* start;
  int64 stride;
  INLINE Element* operator[](int row) const { return start + row * (STRIDE ? STRIDE : stride); }
};

template <int SIZE, int64 STRIDE> struct Heads {  // (batch, heads, length, SIZE), last stride 1
  Element* start;
  int64 batch_stride, head_stride, row_stride;

  INLINE Head<SIZE, STRIDE> at(uint32 number, uint32 heads) const {
    return {start + number / heads * batch_stride + number % heads * head_stride, row_stride};
  }
};

struct Problem {
  int64 heads, queries, keys;
  float64 scale;
  DropoutArgs dropout;

  INLINE uint32 key_heads() const { return uint32(heads) / GROUPS; }
};

// A weight is exp(score - peak) / 2^log_total. One logsumexp would not do: beside the -1e9 of a
// mask, the logarithm would be rounded away.
struct alignas(2 * sizeof(Value)) Statistics {
  Value peak, log_total;
};

// Tells the compiler that a value is the same across the warp, which frees registers and branches.
template <class T> INLINE T uniform(T value) { return __shfl_sync(~0u, value, 0); }

INLINE int tiles_in(int length) { return (length + TILE - 1) / TILE; }
INLINE bool exists(int row, int length) { return WHOLE_TILES || row < length; }
INLINE int lane() { return threadIdx.x % 32; }
INLINE int warp_top() { return threadIdx.x / 32 * 16; }
INLINE int own_row(int half) { return warp_top() + lane() / 4 + 8 * half; }
INLINE int own_keys() { return lane() % 4 * 8; }  // the first of its eight, within a group
INLINE int shuffled(int row) { return (row & 33) | (row & 6) << 2 | (row & 24) >> 2; }

INLINE float power_of_two(float x) { return fast_exp2(x); }
INLINE double power_of_two(double x) { return exp2(x); }

template <class Combine> INLINE Value across_quad(Value value, Combine combine) {
  value = combine(value, __shfl_xor_sync(~0u, value, 1));
  return combine(value, __shfl_xor_sync(~0u, value, 2));
}
INLINE Value quad_sum(Value value) {
  return across_quad(value, [](Value x, Value y) { return x + y; });
}

// Start copying a tile of `head` from row `first`. What lies past its edges becomes zero.
template <bool SHUFFLED, int SIZE, int64 STRIDE>
INLINE void fetch(Rows<SIZE>& rows, const Head<SIZE, STRIDE>& head, int first, int length) {
  constexpr int WIDTH = Rows<SIZE>::WIDTH;
  const auto placed = [](int row) { return SHUFFLED ? shuffled(row) : row; };
  if constexpr (ALIGNED) {
    constexpr int CHUNKS = WIDTH / CHUNK, ACROSS = CHUNKS % 8 ? CHUNKS & -CHUNKS : 8;
    const int top = threadIdx.x / ACROSS, left = threadIdx.x % ACROSS * CHUNK;
    const Head<SIZE, STRIDE> from{head[first + top] + left, head.stride};
    Element* to = &rows.at[placed(top)][left];
    EACH(turn, TILE * ACROSS / THREADS)
      EACH(step, CHUNKS / ACROSS) {
        // `down` shares no bit with `top`, so it shuffles apart from it.
        const int down = turn * (THREADS / ACROSS), right = step * ACROSS * CHUNK;
        const bool valid =
            exists(first + top + down, length) && (SIZE == WIDTH || left + right < SIZE);
        copy_async(to + placed(down) * Rows<SIZE>::PITCH + right,
                   valid ? from[down] + right : head[0], valid);
      }
  } else {
    for (int i = threadIdx.x; i < TILE * WIDTH; i += THREADS) {
      const int row = i / WIDTH, column = i % WIDTH;
      const bool valid = exists(first + row, length) && column < SIZE;
      rows.at[placed(row)][column] = valid ? head[first + row][column] : Element{};
    }
  }
}

INLINE Philox philox_of(const Problem& problem) {
  Philox philox = DROPS ? Philox(problem.dropout.draw) : Philox();
  philox.seed = uniform(philox.seed);
  philox.call = uniform(philox.call);
  return philox;
}

// Whether dropout keeps each of the thread's eight keys in one row.
struct Kept {
  Pack<uint32, 4> draws;
  uint32 threshold;  // in the upper half of a word, so that a draw needs no masking

  INLINE Kept(const Philox& philox, const Problem& problem, uint32 head, int query, int key)
      : threshold(uint32(problem.dropout.threshold) << 16) {
    const uint64 row = uint64(head) * uint32(problem.queries) + query;
    if constexpr (DROPS && WHOLE_OCTETS) {
      draws = philox.block(row * uint32(problem.keys / 8) + (key + own_keys()) / 8);
    } else if constexpr (DROPS) {  // the eight draws straddle two blocks
      const uint64 first = row * uint32(problem.keys) + key + own_keys();
      const auto low = philox.block(first / 8), high = philox.block(first / 8 + 1);
      uint32 words[8] = {low[0], low[1], low[2], low[3], high[0], high[1], high[2], high[3]};
      EACH(i, 6) words[i] = first & 4 ? words[i + 2] : words[i];
      EACH(i, 5) words[i] = first & 2 ? words[i + 1] : words[i];
      EACH(i, 4) draws[i] = first & 1 ? words[i] >> 16 | words[i + 1] << 16 : words[i];
    }
  }
  INLINE bool operator[](int i) const {
    return !DROPS || draws[i / 2] << (i % 2 ? 0 : 16) >= threshold;
  }
};
