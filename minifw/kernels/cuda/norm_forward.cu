// norm_forward: h = residual + drop(x + bias);  out = weight * normalised(h) + shift
//
// Reads   residual, x (rows, WIDTH); bias, weight, shift (WIDTH,)
// Writes  out, h (rows, WIDTH)
// Needs   contiguous tensors. A plain LayerNorm or RMSNorm has only `residual`, and writes no h.
//
// Bandwidth-bound. The row stays in registers, so h is never read back.
#include "norm.cuh"

struct Args {
  const Residual* residual;
  const Weight* weight;
  const Shift* shift;
  const X* x;
  const Bias* bias;
  Out* out;
  H* h;
  int64 rows;
  float64 eps;
  DropoutArgs dropout;
};

// The statistics must be those of h as stored, because backward sees only that.
template <class Stored> INLINE Value as_stored(Value h) {
  if constexpr (present<Stored>) return convert<Value>(convert<Stored>(h));
  else return h;
}

KERNEL(THREADS) {
  const bool active = own_row() < args.rows;
  const int64 start = own_row() * WIDTH;
  const Dropout<Value, DROPS> dropout(args.dropout);

  // All loads come before the first store, which the compiler must assume could alias them.
  Values h[PACKS] = {}, branch[PACKS];
  EACH(pack, PACKS)
    if (active && in_row(pack)) {
      h[pack] = load<Value, VECTOR>(args.residual + start + column_of(pack));
      branch[pack] = load<Value, VECTOR>(args.x + start + column_of(pack));
    }
  EACH(pack, PACKS)
    if (present<X> && active && in_row(pack)) {
      const auto bias = load<Value, VECTOR>(args.bias + column_of(pack));
      if (present<Bias>)
        EACH(i, VECTOR) branch[pack][i] += bias[i];
      dropout.apply(branch[pack], start + column_of(pack));
      EACH(i, VECTOR) h[pack][i] = as_stored<H>(h[pack][i] + branch[pack][i]);
      store(args.h + start + column_of(pack), h[pack]);
    }

  normalise(h, args.eps);
  EACH(pack, PACKS)
    if (active && in_row(pack)) {
      const auto weight = load<Value, VECTOR>(args.weight + column_of(pack), 1);
      const auto shift = load<Value, VECTOR>(args.shift + column_of(pack));
      EACH(i, VECTOR) h[pack][i] = h[pack][i] * weight[i] + shift[i];
      store(args.out + start + column_of(pack), h[pack]);
    }
}
