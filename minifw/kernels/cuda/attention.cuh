// What attention's two kernels share. A block is four warps, and works on 64 queries and 64 keys at
// a time. Each warp takes 16 rows of every product.
//
// A Philox block holds the dropout draws of eight neighbouring keys, but a tensor core gives a
// thread only two neighbouring columns. So keys are shuffled as they enter shared memory, such that
// a thread's columns in four adjacent tiles are eight neighbouring keys. No draw is then wasted.
#pragma once
#include "philox.cuh"
#include "scalar.cuh"
#include "tensor_core.cuh"

constexpr int TILE = 64;   // queries or keys
constexpr int GROUP = 32;  // keys that are shuffled among themselves
constexpr int PAD = 8;     // halves at the end of a shared row, against bank conflicts
constexpr int PITCH = HEAD + PAD;
constexpr float LOG2_E = 1.4426950408889634f;

using Rows = Half[TILE][PITCH];
using HeadSums = float[HEAD / 8][4];  // a warp's 16 x HEAD
using Scores = float[GROUP / 8][4];   // a warp's 16 x GROUP

// One (length, HEAD) matrix. Its row stride is a constant, so rows are reached by immediate
// offsets.
template <int64 ROW_STRIDE> struct Head {
  Half* start;
  INLINE Half* operator[](int row) const { return start + row * ROW_STRIDE; }
};

template <int64 ROW_STRIDE> struct Heads {  // (batch, heads, length, HEAD), with a last stride of 1
  Half* start;
  int64 batch_stride, head_stride;

  INLINE Head<ROW_STRIDE> at(uint32 number, uint32 heads) const {
    return {start + number / heads * batch_stride + number % heads * head_stride};
  }
};

struct Problem {
  int64 heads, queries, keys;
  float64 scale;
  DropoutArgs dropout;
};

// Tells the compiler that a value is the same across the warp, which frees registers and branches.
template <class T> INLINE T uniform(T value) { return __shfl_sync(~0u, value, 0); }

INLINE Philox philox_of(const Problem& problem) {
  Philox philox = DROPS ? Philox(problem.dropout.draw) : Philox();
  philox.seed = uniform(philox.seed);
  philox.call = uniform(philox.call);
  return philox;
}

INLINE bool exists(int row, int length) { return WHOLE_TILES || row < length; }
INLINE int lane() { return threadIdx.x % 32; }
INLINE int warp_top() { return threadIdx.x / 32 * 16; }
INLINE int own_row(int half) { return warp_top() + lane() / 4 + 8 * half; }
INLINE int own_keys() { return lane() % 4 * 8; }  // the first of its eight, within a group

// Element `i` of the thread's eight keys in its row `half`.
INLINE float& score(Scores& scores, int half, int i) { return scores[i / 2][2 * half + i % 2]; }

// A thread copies 16 bytes from each of several rows. Rows past the end become zeros.
template <bool SHUFFLED, class Source>
INLINE void fetch(Rows& rows, const Source& head, int first, int length) {
  constexpr int CHUNKS = HEAD / 8, TURNS = TILE * CHUNKS / THREADS;
  const auto shuffled = [](int row) {
    return SHUFFLED ? (row & 33) | (row & 6) << 2 | (row & 24) >> 2 : row;
  };
  const int top = threadIdx.x / CHUNKS, column = threadIdx.x % CHUNKS * 8;
  const Source from{head[first + top] + column};
  Half* to = &rows[shuffled(top)][column];
  EACH(turn, TURNS) {
    const int down = turn * (TILE / TURNS);  // shares no bit with `top`, so shuffles apart from it
    const bool valid = exists(first + top + down, length);
    copy_async(to + shuffled(down) * PITCH, valid ? from[down] : head[0], valid);
  }
}

// The 16 x 16 square at (top, left), with its quarters in the order that each operand needs.
template <bool TRANSPOSED, int WIDTH>
INLINE void load_down(uint32 (&tiles)[4], const Half (&rows)[TILE][WIDTH], int top, int left) {
  load_tiles<TRANSPOSED>(tiles, &rows[top + lane() % 16][left + lane() / 16 * 8]);
}
template <bool TRANSPOSED, int WIDTH>
INLINE void load_across(uint32 (&tiles)[4], const Half (&rows)[TILE][WIDTH], int top, int left) {
  load_tiles<TRANSPOSED>(tiles,
                         &rows[top + lane() % 8 + lane() / 16 * 8][left + lane() / 8 % 2 * 8]);
}

// scores += a @ (the group of `rows` from `top`, columns `left` to `left` + 16).T
INLINE void add_scores(Scores& scores, const uint32 (&a)[4], const Rows& rows, int top, int left) {
  EACH(pair, GROUP / 16) {
    uint32 b[4];
    load_across<false>(b, rows, top + 16 * pair, left);
    multiply_add<Half>(scores[2 * pair], a, b[0], b[1]);
    multiply_add<Half>(scores[2 * pair + 1], a, b[2], b[3]);
  }
}

// sums += a @ (the 16 of `rows` from `top`)
INLINE void add_rows(HeadSums& sums, const uint32 (&a)[4], const Rows& rows, int top) {
  EACH(pair, HEAD / 16) {
    uint32 b[4];
    load_down<true>(b, rows, top, 16 * pair);
    multiply_add<Half>(sums[2 * pair], a, b[0], b[1]);
    multiply_add<Half>(sums[2 * pair + 1], a, b[2], b[3]);
  }
}

// sums += weights @ (the group of `rows` from `top`), with the weights rounded to halves.
INLINE void add_weighted(HeadSums& sums, const Scores& weights, const Rows& rows, int top) {
  EACH(pair, GROUP / 16) {
    uint32 a[4];
    EACH(i, 4) {
      const float* two = &weights[2 * pair + i / 2][i % 2 * 2];
      a[i] = pack_pair<Half>(two[0], two[1]);
    }
    add_rows(sums, a, rows, top + 16 * pair);
  }
}

// Hide the keys that the thread's rows may not see. The block's rows start at `query`.
INLINE void mask(Scores& scores, int query, int warp_query, int key, int keys) {
  if (exists(key + GROUP - 1, keys) && !(CAUSAL && key + GROUP > warp_query)) return;
  EACH(half, 2) {
    const int limit = CAUSAL ? minimum(keys, query + own_row(half) + 1) : keys;
    EACH(i, 8)
      if (i >= limit - key - own_keys()) score(scores, half, i) = lowest<float>();
  }
}

template <class Combine> INLINE float across_quad(float value, Combine combine) {
  value = combine(value, __shfl_xor_sync(~0u, value, 1));
  return combine(value, __shfl_xor_sync(~0u, value, 2));
}
INLINE float quad_sum(float value) {
  return across_quad(value, [](float x, float y) { return x + y; });
}

// Whether dropout keeps each of the thread's eight keys in one row.
struct Kept {
  Pack<uint32, 4> draws;
  uint32 threshold;  // in the upper half of a word, so that a draw needs no masking

  INLINE Kept(const Philox& philox, const Problem& problem, uint32 head, int query, int key)
      : threshold(uint32(problem.dropout.threshold) << 16) {
    const uint64 row = uint64(head) * uint32(problem.queries) + query;
    if (DROPS) draws = philox.block(row * uint32(problem.keys / 8) + (key + own_keys()) / 8);
  }
  INLINE bool operator[](int i) const {
    return !DROPS || draws[i / 2] << (i % 2 ? 0 : 16) >= threshold;
  }
};

// Write the warp's rows. Neighbours swap a pair of values, so that each store fills a sector.
template <class Target>
INLINE void store_rows(const Target& head, const HeadSums& sums, int first, int length,
                       float top_scale, float bottom_scale) {
  const bool odd = lane() % 2;
  const Target to{head[first + own_row(0)] + 8 * odd + (lane() & 2) * 2};
  EACH(half, 2)
    EACH(pair, HEAD / 16) {
      const float scale = half ? bottom_scale : top_scale;
      const float *left = &sums[2 * pair][2 * half], *right = &sums[2 * pair + 1][2 * half];
      const uint32 in_left = pack_pair<Half>(left[0] * scale, left[1] * scale);
      const uint32 in_right = pack_pair<Half>(right[0] * scale, right[1] * scale);
      const uint32 swapped = __shfl_xor_sync(~0u, odd ? in_left : in_right, 1);
      const Pack<uint32, 2> four = {{odd ? swapped : in_left, odd ? in_right : swapped}};
      if (exists(first + own_row(half), length))
        *reinterpret_cast<Pack<uint32, 2>*>(to[8 * half] + 16 * pair) = four;
    }
}
