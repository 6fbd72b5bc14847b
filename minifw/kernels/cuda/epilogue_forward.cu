// epilogue_forward: out = residual + drop(act(x + bias)), with any part absent.
//
// Reads   x, residual (rows, width); bias (width,)
// Writes  out (rows, width)
// Needs   contiguous tensors, and VECTOR dividing the width
//
// Bandwidth-bound: one trip through memory instead of up to four, and no mask is stored.
#include "philox.cuh"
#include "scalar.cuh"

struct Args {
  const X* x;
  const Residual* residual;
  const Bias* bias;
  Out* out;
  int64 count, width;
  DropoutArgs dropout;
};

INLINE Value activate(Value x) { return ACTIVATION; }

KERNEL(THREADS) {
  const int64 first = global_thread() * VECTOR;
  if (first >= args.count) return;
  auto values = load<Value, VECTOR>(args.x + first);
  const auto residual = load<Value, VECTOR>(args.residual + first);
  const auto bias = load<Value, VECTOR>(args.bias + Index(first) % Index(args.width));
  EACH(i, VECTOR) values[i] = activate(present<Bias> ? values[i] + bias[i] : values[i]);
  Dropout<Value, DROPS>(args.dropout).apply(values, first);
  if (present<Residual>)
    EACH(i, VECTOR) values[i] += residual[i];
  store(args.out + first, values);
}
