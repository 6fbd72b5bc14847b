// A matrix product on one thread, for matmul, attention and recurrences.
//
// A block of b is packed into panels as wide as a tile. A panel stays in the L1 cache while strips
// of a pass it, and their tile of the result lives in registers. Each element is summed in the
// order of the inner index, so how the result is divided among threads changes no bit.
#pragma once
#include "vectors.h"

constexpr int TILE_ROWS = LANES * sizeof(Value) == 64 ? 12 : 6, TILE_COLUMNS = 2 * LANES;
constexpr int BLOCK_DEPTH = 256, BLOCK_COLUMNS = 512, BLOCK_ROWS = 96;

struct Matrix {
  Value* data;
  int64 row_step, column_step;

  INLINE Value& at(int64 row, int64 column) const {
    return data[row * row_step + column * column_step];
  }
  INLINE Matrix from(int64 row, int64 column = 0) const {
    return {&at(row, column), row_step, column_step};
  }
  INLINE Matrix transposed() const { return {data, column_step, row_step}; }
};

// Copy (depth, width) of `source` to panels of (depth, WIDTH). The last is padded with zeros.
template <int WIDTH> static void pack(Value* panels, Matrix source, int64 depth, int64 width) {
  int64 left = 0;
  if (source.column_step == 1) {
    left = width - width % WIDTH;
    for (int64 k = 0; k < depth; ++k)
      for (int64 j = 0; j < left; j += WIDTH)
        __builtin_memcpy(panels + j * depth + k * WIDTH, &source.at(k, j), WIDTH * sizeof(Value));
  }
  for (; left < width; left += WIDTH) {
    Value* panel = panels + left * depth;
    const Matrix part = source.from(0, left);
    if (left + WIDTH <= width && source.row_step == 1)
      ACROSS(k, depth)
        EACH(j, WIDTH) panel[k * WIDTH + j] = part.data[j * part.column_step + k];
    else
      for (int64 k = 0; k < depth; ++k)
        EACH(j, WIDTH) panel[k * WIDTH + j] = left + j < width ? part.at(k, j) : 0;
  }
}

template <int ROWS = TILE_ROWS>
INLINE void multiply_tile(Matrix out, Matrix strip, const Value* panel, int64 depth, bool adds) {
  Vector sums[ROWS][2] = {};
  EACH(i, ROWS) __builtin_prefetch(&out.at(i, TILE_COLUMNS - 1), 1);
  _Pragma("GCC unroll 4") for (int64 k = 0; k < depth; ++k) {
    const Vector* b = reinterpret_cast<const Vector*>(panel + k * TILE_COLUMNS);
    EACH(i, ROWS)
      EACH(j, 2) sums[i][j] += strip.at(i, k) * b[j];
  }
  EACH(i, ROWS) {
    Vector* target = reinterpret_cast<Vector*>(&out.at(i, 0));
    EACH(j, 2) target[j] = adds ? target[j] + sums[i][j] : sums[i][j];
  }
}

// A block of rows against the packed panels. Whole strips of contiguous rows are read in place.
INLINE void multiply_block(Matrix out, Matrix a, const Value* panels, Value* strips, int64 rows,
                           int64 columns, int64 depth, bool adds) {
  alignas(64) Value spare[TILE_ROWS * TILE_COLUMNS];
  const int64 in_place = a.column_step == 1 ? rows - rows % TILE_ROWS : 0;
  pack<TILE_ROWS>(strips + in_place * depth, a.from(in_place).transposed(), depth, rows - in_place);
  for (int64 left = 0; left < columns; left += TILE_COLUMNS) {
    for (int64 top = 0; top < rows; top += TILE_ROWS) {
      const int64 height = least(TILE_ROWS, rows - top),
                  width = least(TILE_COLUMNS, columns - left);
      const bool whole = height == TILE_ROWS && width == TILE_COLUMNS;
      const Matrix tile = out.from(top, left),
                   target = whole ? tile : Matrix{spare, TILE_COLUMNS, 1};
      if (top < in_place)
        multiply_tile(target, {&a.at(top, 0), a.row_step, 1}, panels + left * depth, depth,
                      whole && adds);
      else
        multiply_tile(target, {strips + top * depth, 1, TILE_ROWS}, panels + left * depth, depth,
                      whole && adds);
      for (int64 i = 0; i < (whole ? 0 : height); ++i) {
        Value* row = &tile.at(i, 0);
        ACROSS(j, width) row[j] = (adds ? row[j] : 0) + spare[i * TILE_COLUMNS + j];
      }
    }
  }
}

// out = a @ b, or out += a @ b. The rows of `out` are contiguous, and `depth` is not zero.
__attribute__((noinline)) static void multiply(Matrix out, Matrix a, Matrix b, int64 rows,
                                               int64 columns, int64 depth, bool adds) {
  alignas(64) static thread_local Value memory[BLOCK_DEPTH * (BLOCK_COLUMNS + BLOCK_ROWS)];
  Value* volatile panels = memory;  // or the compiler looks the thread's address up in every loop
  for (int64 left = 0; left < columns; left += BLOCK_COLUMNS) {
    for (int64 k = 0; k < depth; k += BLOCK_DEPTH) {
      const int64 width = least(BLOCK_COLUMNS, columns - left),
                  deep = least(BLOCK_DEPTH, depth - k);
      pack<TILE_COLUMNS>(panels, b.from(k, left), deep, width);
      for (int64 top = 0; top < rows; top += BLOCK_ROWS)
        multiply_block(out.from(top, left), a.from(top, k), panels,
                       panels + BLOCK_DEPTH * BLOCK_COLUMNS, least(BLOCK_ROWS, rows - top), width,
                       deep, adds || k > 0);
    }
  }
}
