// softmax_backward: y * (grad - sum(grad * y)), or for the logarithm grad - exp(y) * sum(grad).
//
// Reads   grad and the forward output y (rows, width), contiguous
// Writes  out (rows, width)
#include "softmax.cuh"

struct Args {
  const Grad* grad;
  const Y* y;
  Out* out;
  int64 rows, width;
};

KERNEL(THREADS) {
  const int64 start = own_row() * args.width, width = own_width(args.rows, args.width);
  Value sum = 0;
  EACH_COLUMN(column, width) {
    const auto grad = load<Value, VECTOR>(args.grad + start + column);
    const auto y = load<Value, VECTOR>(args.y + start + column);
    EACH(i, VECTOR) sum += LOG ? grad[i] : grad[i] * y[i];
  }
  sum = row_sum(sum);
  EACH_COLUMN(column, width) {
    auto grad = load<Value, VECTOR>(args.grad + start + column);
    const auto y = load<Value, VECTOR>(args.y + start + column);
    EACH(i, VECTOR) grad[i] = LOG ? grad[i] - fast_exp(y[i]) * sum : y[i] * (grad[i] - sum);
    store(args.out + start + column, grad);
  }
}
