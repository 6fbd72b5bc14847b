// invert: contiguous matrices of SIZE rows, up to 32, by Gauss-Jordan elimination.
//
// A warp takes a matrix, and a lane a row. Rows never move: each column's pivot is the largest entry
// among the rows not yet used, and the result is put in order as it is written.
#include "rows.cuh"

struct Args {
  const T* x;
  T* out;
  int64* is_singular;
  int64 count;
};

struct Pivot {
  T size;
  int row;
};

INLINE Pivot largest(Pivot own) {
  EACH(step, 5) {
    const Pivot other = {__shfl_xor_sync(~0u, own.size, 1 << step),
                         __shfl_xor_sync(~0u, own.row, 1 << step)};
    if (other.size > own.size || (other.size == own.size && other.row < own.row)) own = other;
  }
  return own;
}

KERNEL(THREADS) {
  if (own_row() >= args.count) return;
  const int lane = row_lane();
  const int64 start = own_row() * SIZE * SIZE;
  T row[SIZE];
  EACH(j, SIZE) row[j] = lane < SIZE ? args.x[start + lane * SIZE + j] : 0;
  int pivots[SIZE], own_column = -1;
  EACH(k, SIZE) {
    const T size = row[k] == row[k] ? fabs(row[k]) : 1;  // a NaN spreads, and is no singularity
    const Pivot pivot = largest({lane < SIZE && own_column < 0 ? size : -1, lane});
    if (pivot.size == 0) *args.is_singular = 1;
    const bool is_pivot = lane == pivot.row;
    const T factor = (is_pivot ? 1 : row[k]) / __shfl_sync(~0u, row[k], pivot.row);
    EACH(j, SIZE) {
      const T taken = __shfl_sync(~0u, row[j], pivot.row);
      row[j] = j == k ? factor : (is_pivot ? 0 : row[j]) - factor * taken;
    }
    pivots[k] = pivot.row;
    if (is_pivot) own_column = k;
  }
  if (lane < SIZE) EACH(j, SIZE) args.out[start + own_column * SIZE + pivots[j]] = row[j];
}
