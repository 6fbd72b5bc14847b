// epilogue_backward: grad_x = drop(grad) * act'(x + bias), and its column sums for the bias.
//
// Reads   grad, x (rows, width); bias (width,)
// Writes  grad_x (rows, width); bias_sums (gridDim.y, width), which a reduction then adds up
// Needs   contiguous tensors, and VECTOR dividing the width
//
// A thread keeps its columns and walks down the rows, so the bias gradient costs no second pass.
// With no bias, the launcher presents the tensor as one long row.
#include "philox.cuh"
#include "rows.cuh"
#include "scalar.cuh"

struct Args {
  const Grad* grad;
  const X* x;
  const Bias* bias;
  GradX* grad_x;
  BiasSums* bias_sums;
  int64 rows, width;
  DropoutArgs dropout;
};

INLINE Value through_activation(Value grad, Value x) { return ACTIVATION_BACKWARD; }

KERNEL(THREADS) {
  const int64 column = (int64(blockIdx.x) * ROW_THREADS + row_lane()) * VECTOR;
  const bool in_range = column < args.width;
  Pack<Value, VECTOR> sums = {};
  if (in_range) {
    const Dropout<Value, DROPS> dropout(args.dropout);
    const auto bias = load<Value, VECTOR>(args.bias + column);
    const int64 step = gridDim.y * ROWS_PER_BLOCK;
    for (int64 row = blockIdx.y * ROWS_PER_BLOCK + row_in_block(); row < args.rows; row += step) {
      const int64 first = row * args.width + column;
      auto grad = load<Value, VECTOR>(args.grad + first);
      const auto x = load<Value, VECTOR>(args.x + first);
      dropout.apply(grad, first);
      EACH(i, VECTOR) {
        grad[i] = through_activation(grad[i], present<Bias> ? x[i] + bias[i] : x[i]);
        sums[i] += grad[i];
      }
      store(args.grad_x + first, grad);
    }
  }
  store_column_sums(args.bias_sums + blockIdx.y * args.width + column, sums, in_range);
}
