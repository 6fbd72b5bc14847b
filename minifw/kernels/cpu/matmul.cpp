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

constexpr int64 TALLEST_TASK = 768;

ENTRY(matmul, Args) {
  // A task packs its own operands, so it is as large and as square as the threads allow.
  int64 down = ceil_div(args.rows, TALLEST_TASK), across = ceil_div(args.columns, BLOCK_COLUMNS);
  while (args.batch * down * across < args.fewest_tasks)
    (args.rows / down > args.columns / across ? down : across) *= 2;
  const int64 height = ceil_div(args.rows, down * TILE_ROWS) * TILE_ROWS;
  const int64 width = ceil_div(args.columns, across * TILE_COLUMNS) * TILE_COLUMNS;
  in_parallel(args.batch * down * across, [&](int64 task, int) {
    const int64 matrix = task / across / down, top = task / across % down * height,
                left = task % across * width;
    const int64 rows = least(height, args.rows - top), columns = least(width, args.columns - left);
    if (rows <= 0 || columns <= 0) return;
    Matrix a = args.a.from(top), b = args.b.from(0, left);
    a.data += matrix * args.a_step;
    b.data += matrix * args.b_step;
    const Matrix out = Matrix{args.out, args.columns, 1}.from(matrix * args.rows + top, left);
    if (args.bias)
      for (int64 row = 0; row < rows; ++row)
        __builtin_memcpy(&out.at(row, 0), args.bias + left, columns * sizeof(Value));
    multiply(out, a, b, rows, columns, args.depth, args.bias);
  });
}
