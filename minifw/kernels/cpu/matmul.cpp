// matmul: out = a @ b + bias, for a batch of matrices.
//
// Reads   a (batch, rows, depth), b (batch, depth, columns), any strides; bias (columns,)
// Writes  out (batch, rows, columns), contiguous
#include "product.h"

struct Args {
  Matrix a, b;
  const Value* bias;
  Value* out;
  int64 a_step, b_step, batch, rows, columns, depth, fewest_tasks;
};

ENTRY(matmul, Args) {
  // Every task packs its own columns of b, so rows are divided no more finely than the threads need.
  const int64 across = ceil_div(args.columns, BLOCK_COLUMNS), tiles = ceil_div(args.rows, TILE_ROWS);
  const int64 height = ceil_div(tiles, ceil_div(args.fewest_tasks, args.batch * across)) * TILE_ROWS;
  const int64 down = ceil_div(args.rows, height);
  in_parallel(args.batch * down * across, [&](int64 task, int) {
    const int64 matrix = task / across / down, top = task / across % down * height, left = task % across * BLOCK_COLUMNS;
    const int64 rows = least(height, args.rows - top), columns = least(BLOCK_COLUMNS, args.columns - left);
    Matrix a = args.a.from(top), b = args.b.from(0, left);
    a.data += matrix * args.a_step;
    b.data += matrix * args.b_step;
    const Matrix out = Matrix{args.out, args.columns, 1}.from(matrix * args.rows + top, left);
    if (args.bias)
      for (int64 row = 0; row < rows; ++row) __builtin_memcpy(&out.at(row, 0), args.bias + left, columns * sizeof(Value));
    multiply(out, a, b, rows, columns, args.depth, args.bias);
  });
}
