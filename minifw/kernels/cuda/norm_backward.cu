// norm_backward: with n the normalised h, r its reciprocal deviation and g = grad * weight,
//
//     total = grad_h + r * (g - mean(g) - n * mean(g * n))
//     grad_residual = alpha * total;   grad_x = drop(total), where the relu passed
//
// Reads   grad, grad_h, h, passed (rows, WIDTH); weight (WIDTH,)
// Writes  grad_residual, grad_x (rows, WIDTH); and for weight, shift and bias, sums over this
//         block's rows, (gridDim.x, WIDTH) each, which a reduction then adds up
// Needs   contiguous tensors. Any output may be absent.
//
// Bandwidth-bound. A few blocks per multiprocessor walk down the rows, with their column sums in
// registers: no atomics, so the result repeats bit for bit. Only tables' gradients are added
// atomically: see norm_rows.cuh.
#include "norm_rows.cuh"

struct Args {
  const Grad* grad;
  const GradH* grad_h;
  Rows<const H> h;
  const Weight* weight;
  Rows<GradResidual> grad_residual;
  GradX* grad_x;
  WeightSums* weight_sums;
  ShiftSums* shift_sums;
  BiasSums* bias_sums;
  int64 rows;
  float64 eps;
  DropoutArgs dropout;
  const Passed* passed;
  float64 alpha;
};

constexpr bool PREFETCHES = sizeof(H) == 2;  // a float32 row already keeps enough bytes under way

KERNEL(THREADS, BLOCKS_PER_MULTIPROCESSOR) {
  const Dropout<Value, DROPS> dropout(args.dropout);
  Values weight_sums[PACKS] = {}, shift_sums[PACKS] = {}, bias_sums[PACKS] = {};

  // The loop is the same for the whole block, since its body has barriers.
  const int64 step = gridDim.x * ROWS_PER_BLOCK;
  for (int64 top = blockIdx.x * ROWS_PER_BLOCK; top < args.rows; top += step) {
    const int64 row = args.rows - 1 - top - row_in_block();  // from the end: see `own_block`
    const int64 start = row * WIDTH;
    const bool active = row >= 0;
    const auto h = args.h.row(row, active);
    Values n[PACKS] = {}, g[PACKS] = {}, total[PACKS];
    Pack<bool, VECTOR> passed[PACKS];
    EACH(pack, PACKS)
      if (active && in_row(pack)) {
        n[pack] = h.read(column_of(pack));
        g[pack] = load<Value, VECTOR>(args.grad + start + column_of(pack));
        total[pack] = load<Value, VECTOR>(args.grad_h + start + column_of(pack));
        passed[pack] = load<bool, VECTOR>(args.passed + start + column_of(pack));
      }
    if (const int64 next = row - step; PREFETCHES && next >= 0) {
      args.h.expect(next);
      prefetch_row(args.grad + next * WIDTH, WIDTH);
      prefetch_row(args.grad_h + next * WIDTH, WIDTH);
    }
    const Value inverse_deviation = normalise(n, args.eps);

    Value sum = 0, projection = 0;
    EACH(pack, PACKS)
      if (active && in_row(pack)) {
        const auto weight = load<Value, VECTOR>(args.weight + column_of(pack), 1);
        EACH(i, VECTOR) {
          weight_sums[pack][i] += g[pack][i] * n[pack][i];
          shift_sums[pack][i] += g[pack][i];
          g[pack][i] *= weight[i];
          sum += g[pack][i];
          projection += g[pack][i] * n[pack][i];
        }
      }
    const Value mean = RMS ? 0 : row_sum(sum) * (Value(1) / WIDTH);
    projection = row_sum(projection) * (Value(1) / WIDTH);

    const auto grad_residual = args.grad_residual.row(row, active);
    EACH(pack, PACKS)
      if (active && in_row(pack)) {
        EACH(i, VECTOR)
          total[pack][i] += inverse_deviation * (g[pack][i] - mean - n[pack][i] * projection);
        Values scaled = total[pack];
        if (SCALES)
          EACH(i, VECTOR) scaled[i] *= Value(args.alpha);
        grad_residual.write(column_of(pack), scaled);
        dropout.apply(total[pack], start + column_of(pack));
        if (present<Passed>)
          EACH(i, VECTOR) total[pack][i] = passed[pack][i] ? total[pack][i] : 0;
        store(args.grad_x + start + column_of(pack), total[pack]);
        EACH(i, VECTOR) bias_sums[pack][i] += total[pack][i];
      }
  }

  EACH(pack, PACKS) {
    const int64 place = int64(blockIdx.x) * WIDTH + column_of(pack);
    store_column_sums(args.weight_sums + place, weight_sums[pack], in_row(pack));
    store_column_sums(args.shift_sums + place, shift_sums[pack], in_row(pack));
    store_column_sums(args.bias_sums + place, bias_sums[pack], in_row(pack));
  }
}
