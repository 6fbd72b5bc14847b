// norm_forward: h = alpha * residual + drop(relu(x + bias));  out = weight * normalised(h) + shift
//
// Reads   residual, x (rows, WIDTH); bias, weight, shift (WIDTH,)
// Writes  out, h (rows, WIDTH); with a relu, which elements passed it. An int8 `out` is quantised.
// Needs   contiguous tensors. A plain LayerNorm or RMSNorm has only `residual`, and writes no h.
//         A sum of embeddings is such a residual: see norm_rows.cuh.
//
// Bandwidth-bound. The row stays in registers, so h is never read back.
#include "norm_rows.cuh"

struct Quantisation {
  float64 scale, low, high;

  INLINE int8 operator()(Value y) const {
    y *= Value(scale);
    y = y < Value(low) ? Value(low) : y > Value(high) ? Value(high) : y == y ? y : 0;
    return TIES_AWAY ? int(y) + int(2 * (y - int(y))) : int(rint(y));
  }
};

struct Args {
  Rows<const Residual> residual;
  const Weight* weight;
  const Shift* shift;
  const X* x;
  const Bias* bias;
  Out* out;
  H* h;
  int64 rows;
  float64 eps;
  DropoutArgs dropout;
  Passed* passed;
  float64 alpha;
  Quantisation quantise;
};

// The statistics must be those of h as stored, because backward sees only that.
template <class Stored> INLINE Value as_stored(Value h) {
  if constexpr (present<Stored>) return convert<Value>(convert<Stored>(h));
  else return h;
}

template <class T> INLINE void store_result(T* address, const Values& y, const Args& args) {
  if constexpr (same<T, int8>) {
    Pack<int8, VECTOR> steps;
    EACH(i, VECTOR) steps[i] = args.quantise(y[i]);
    store(address, steps);
  } else {
    store(address, y);
  }
}

KERNEL(THREADS) {
  const bool active = own_row() < args.rows;
  const int64 start = own_row() * WIDTH;
  const Dropout<Value, DROPS> dropout(args.dropout);
  const auto residual = args.residual.row(own_row(), active);

  // All loads come before the first store, which the compiler must assume could alias them.
  Values h[PACKS] = {}, branch[PACKS];
  EACH(pack, PACKS)
    if (active && in_row(pack)) {
      h[pack] = residual.read(column_of(pack));
      branch[pack] = load<Value, VECTOR>(args.x + start + column_of(pack));
    }
  EACH(pack, PACKS)
    if (present<X> && active && in_row(pack)) {
      const auto bias = load<Value, VECTOR>(args.bias + column_of(pack));
      if (present<Bias>)
        EACH(i, VECTOR) branch[pack][i] += bias[i];
      if (present<Passed>) {
        Pack<bool, VECTOR> passed;
        EACH(i, VECTOR) {
          passed[i] = !(branch[pack][i] <= 0);
          if (!passed[i]) branch[pack][i] = 0;
        }
        store(args.passed + start + column_of(pack), passed);
      }
      dropout.apply(branch[pack], start + column_of(pack));
      if (SCALES)
        EACH(i, VECTOR) h[pack][i] *= Value(args.alpha);
      EACH(i, VECTOR) h[pack][i] = as_stored<H>(h[pack][i] + branch[pack][i]);
      store(args.h + start + column_of(pack), h[pack]);
    }

  normalise(h, args.eps);
  EACH(pack, PACKS)
    if (active && in_row(pack)) {
      const auto weight = load<Value, VECTOR>(args.weight + column_of(pack), 1);
      const auto shift = load<Value, VECTOR>(args.shift + column_of(pack));
      EACH(i, VECTOR) h[pack][i] = h[pack][i] * weight[i] + shift[i];
      store_result(args.out + start + column_of(pack), h[pack], args);
    }
}
