// softmax_backward: y * (grad - sum(grad * y)), or for the logarithm grad - exp(y) * sum(grad).
//
// Reads   grad and the forward output y (rows, width), contiguous; unless a row FITS, twice
// Writes  out (rows, width)
#include "softmax.cuh"

struct Args {
  const Grad* grad;
  const Y* y;
  Out* out;
  int64 rows, width;
};

struct Part {  // as it is stored, which takes the fewest registers
  Pack<Grad, VECTOR> grad;
  Pack<Y, VECTOR> y;

  INLINE Value sum() const {
    Value sum = 0;
    EACH(i, VECTOR) sum += convert<Value>(grad[i]) * (LOG ? 1 : convert<Value>(y[i]));
    return sum;
  }
  INLINE Values result(Value sum) const {
    Values out;
    EACH(i, VECTOR) {
      const Value g = convert<Value>(grad[i]), v = convert<Value>(y[i]);
      out[i] = LOG ? g - fast_exp(v) * sum : v * (g - sum);
    }
    return out;
  }
};

KERNEL(THREADS) {
  const int64 start = own_row() * args.width, width = own_width(args.rows, args.width);
  const auto read = [&](int64 column) {
    return Part{load<Grad, VECTOR>(args.grad + start + column),
                load<Y, VECTOR>(args.y + start + column)};
  };
  Value sum = 0;
  if constexpr (FITS) {
    Part parts[HELD];
    EACH_HELD(pack, width) parts[pack] = read(held_column(pack));
    EACH_HELD(pack, width) sum += parts[pack].sum();
    sum = row_sum(sum);
    EACH_HELD(pack, width) store(args.out + start + held_column(pack), parts[pack].result(sum));
  } else {
    EACH_COLUMN(column, width) sum += read(column).sum();
    sum = row_sum(sum);
    EACH_COLUMN(column, width) store(args.out + start + column, read(column).result(sum));
  }
}
