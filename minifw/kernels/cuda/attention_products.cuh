// The products of attention's tiles, twice: on tensor cores, and in plain arithmetic.
//
//   Held(rows)                               the warp's 16 rows, ready for many products
//   add_scores(scores, left, rows, top)      scores += left @ (the group of `rows` from `top`).T
//   add_weighted(sums, weights, rows, top)   sums += weights @ (the group of `rows` from `top`)
//   add_transposed(sums, square, rows, top)  sums += square.T @ rows, over the 16 rows from `top`
//   four_columns(sums, half, pair, scale)    neighbours from column 16 * pair + own_columns()
#pragma once
#include "attention.cuh"

using Square = Rows<TILE>;

#if TENSOR_CORES

// The 16 x 16 square at (top, left), with its quarters in the order that each operand needs.
template <bool TRANSPOSED, int SIZE>
INLINE void load_down(uint32 (&tiles)[4], const Rows<SIZE>& rows, int top, int left) {
  load_tiles<TRANSPOSED>(tiles, &rows.at[top + lane() % 16][left + lane() / 16 * 8]);
}
template <bool TRANSPOSED, int SIZE>
INLINE void load_across(uint32 (&tiles)[4], const Rows<SIZE>& rows, int top, int left) {
  load_tiles<TRANSPOSED>(tiles,
                         &rows.at[top + lane() % 8 + lane() / 16 * 8][left + lane() / 8 % 2 * 8]);
}

template <int SIZE> struct Held {
  uint32 parts[Rows<SIZE>::WIDTH / 16][4];

  INLINE explicit Held(const Rows<SIZE>& rows) {
    EACH(part, Rows<SIZE>::WIDTH / 16) load_down<false>(parts[part], rows, warp_top(), 16 * part);
  }
};

template <int SIZE>
INLINE void add_part(Scores& scores, const uint32 (&a)[4], const Rows<SIZE>& rows, int top,
                     int part) {
  EACH(pair, GROUP / 16) {
    uint32 b[4];
    load_across<false>(b, rows, top + 16 * pair, 16 * part);
    multiply_add<Element>(scores.at[2 * pair], a, b[0], b[1]);
    multiply_add<Element>(scores.at[2 * pair + 1], a, b[2], b[3]);
  }
}

template <int SIZE>
INLINE void add_scores(Scores& scores, const Held<SIZE>& left, const Rows<SIZE>& rows, int top) {
  EACH(part, Rows<SIZE>::WIDTH / 16) add_part(scores, left.parts[part], rows, top, part);
}

template <int SIZE>
INLINE void add_scores(Scores& scores, const Rows<SIZE>& left, const Rows<SIZE>& rows, int top) {
  EACH(part, Rows<SIZE>::WIDTH / 16) {
    uint32 a[4];
    load_down<false>(a, left, warp_top(), 16 * part);
    add_part(scores, a, rows, top, part);
  }
}

// sums += a @ (the 16 of `rows` from `top`)
template <int SIZE>
INLINE void add_rows(Sums<SIZE>& sums, const uint32 (&a)[4], const Rows<SIZE>& rows, int top) {
  EACH(pair, Rows<SIZE>::WIDTH / 16) {
    uint32 b[4];
    load_down<true>(b, rows, top, 16 * pair);
    multiply_add<Element>(sums.at[2 * pair], a, b[0], b[1]);
    multiply_add<Element>(sums.at[2 * pair + 1], a, b[2], b[3]);
  }
}

template <int SIZE>
INLINE void add_weighted(Sums<SIZE>& sums, const Scores& weights, const Rows<SIZE>& rows, int top) {
  EACH(pair, GROUP / 16) {
    uint32 a[4];
    EACH(i, 4) {
      const float* two = &weights.at[2 * pair + i / 2][i % 2 * 2];
      a[i] = pack_pair<Element>(two[0], two[1]);
    }
    add_rows(sums, a, rows, top + 16 * pair);
  }
}

template <int SIZE>
INLINE void add_transposed(Sums<SIZE>& sums, const Square& square, const Rows<SIZE>& rows,
                           int top) {
  uint32 a[4];
  load_across<true>(a, square, top, warp_top());
  add_rows(sums, a, rows, top);
}

// Neighbours swap a pair of values, so that each store fills a sector.
INLINE int own_columns() { return lane() % 2 * 8 + (lane() & 2) * 2; }
template <int SIZE>
INLINE Pack<uint32, 2> four_columns(const Sums<SIZE>& sums, int half, int pair, float scale) {
  const auto two = [&](int i) {
    return pack_pair<Element>(sums(half, i) * scale, sums(half, i + 1) * scale);
  };
  const bool odd = lane() % 2;
  const uint32 left = two(4 * pair), right = two(4 * pair + 2);
  const uint32 swapped = __shfl_xor_sync(~0u, odd ? left : right, 1);
  return {{odd ? swapped : left, odd ? right : swapped}};
}

#else  // Outer loops stay rolled here: unrolled, they would outgrow the instruction cache.

template <int SIZE> using Held = const Rows<SIZE>&;

INLINE int own_columns() { return lane() % 4 * 4; }
template <int SIZE>
INLINE Pack<Element, 4> four_columns(const Sums<SIZE>& sums, int half, int pair, Value scale) {
  Pack<Element, 4> four;
  EACH(i, 4) four[i] = convert<Element>(sums(half, 4 * pair + i) * scale);
  return four;
}

template <int SIZE>
INLINE void add_scores(Scores& scores, const Rows<SIZE>& left, const Rows<SIZE>& rows, int top) {
#pragma unroll 2
  for (int column = 0; column < SIZE; column += 4) {
    Pack<Value, 4> a[2];
    EACH(half, 2) a[half] = load<Value, 4>(&left.at[own_row(half)][column]);
    EACH(i, 8) {
      const auto b = load<Value, 4>(&rows.at[top + shuffled(own_keys()) + shuffled(i)][column]);
      EACH(half, 2)
        EACH(j, 4) scores(half, i) += a[half][j] * b[j];
    }
  }
}

// Add one of `rows` to both of the thread's rows, each with its own weight.
template <int SIZE>
INLINE void add_row(Sums<SIZE>& sums, Value upper, Value lower, const Rows<SIZE>& rows, int row) {
  EACH(pair, Rows<SIZE>::WIDTH / 16) {
    const auto four = load<Value, 4>(&rows.at[row][16 * pair + own_columns()]);
    EACH(half, 2)
      EACH(i, 4) sums(half, 4 * pair + i) += (half ? lower : upper) * four[i];
  }
}

template <int SIZE>
INLINE void add_weighted(Sums<SIZE>& sums, const Scores& weights, const Rows<SIZE>& rows, int top) {
#pragma unroll 1
  for (int owner = 0; owner < 4; ++owner)
    EACH(i, 8) {
      const auto weight = [&](int half) {
        return __shfl_sync(~0u, weights(half, i), lane() / 4 * 4 + owner);
      };
      const Value upper = weight(0), lower = weight(1);
      add_row(sums, upper, lower, rows, top + shuffled(8 * owner) + shuffled(i));
    }
}

template <int SIZE>
INLINE void add_transposed(Sums<SIZE>& sums, const Square& square, const Rows<SIZE>& rows,
                           int top) {
#pragma unroll 4
  for (int row = top; row < top + 16; ++row)
    add_row(sums, widen(square.at[row][own_row(0)]), widen(square.at[row][own_row(1)]), rows, row);
}

#endif

// Write the warp's rows of the tile from row `first`.
template <int SIZE, int64 STRIDE>
INLINE void store_rows(const Head<SIZE, STRIDE>& head, const Sums<SIZE>& sums, int first,
                       int length, Value upper_scale, Value lower_scale) {
  constexpr int WIDTH = Rows<SIZE>::WIDTH;
  const Head<SIZE, STRIDE> to{head[first + own_row(0)] + own_columns(), head.stride};
  EACH(half, 2)
    EACH(pair, WIDTH / 16) {
      auto four = four_columns(sums, half, pair, half ? lower_scale : upper_scale);
      Element* target = to[8 * half] + 16 * pair;
      const int room = SIZE == WIDTH ? 4 : SIZE - 16 * pair - own_columns();
      if (!exists(first + own_row(half), length)) continue;
      if constexpr (ALIGNED) {
        if (room > 0) *reinterpret_cast<decltype(four)*>(target) = four;
      } else {
        EACH(i, 4)
          if (i < room) target[i] = four[i];
      }
    }
}
