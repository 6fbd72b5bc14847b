// What attention's backward kernels share: the scores' gradient, as derived in ops/attention.py.
// Each sum has one owner and a fixed order, so results repeat bit for bit.
#pragma once
#include "attention_stream.cuh"

// What backward needs to know of a query.
struct alignas(SCALES_FIRST ? sizeof(Value) : 8) Row {
  Value flow;                      // rowsum(grad * out)
  Value shifts[1 + SCALES_FIRST];  // the statistics: their sum to base 2, or log_total and peak

  INLINE Value weigh(Value score, Value scale) const {
    if (SCALES_FIRST) return power_of_two((score - shifts[SCALES_FIRST]) * LOG2_E - shifts[0]);
    return power_of_two(score * (scale * LOG2_E) - shifts[0]);
  }
  // The factor of its grad_q. Skipped tiles would keep a blind row's NaN from reaching that.
  INLINE Value passing(Value scale) const { return BLIND_IS_NAN ? scale + 0 * flow : scale; }
};

struct Args {
  Operands in;
  Heads<VALUE_SIZE, GRAD_STRIDE> grad;
  Heads<KEY_SIZE, GRAD_Q_STRIDE> grad_q;
  Heads<KEY_SIZE, GRAD_K_STRIDE> grad_k;
  Heads<VALUE_SIZE, GRAD_V_STRIDE> grad_v;
  Row* rows;            // (batch, heads, queries rounded up to whole tiles)
  Value* partial_sums;  // of grad_q in attention_backward, or of the mask's gradient
  int64 batch, mask_batch, mask_heads, mask_queries, splits;  // for attention_backward_mask

  INLINE Row* rows_of(uint32 head) const {
    return rows + int64(head) * tiles_in(in.problem.queries) * TILE;
  }
};

// Fill `rows` from `first` to `end`. Four threads take a row. Doing this once up front keeps
// memory's latency out of the main loop.
INLINE void prepare_rows(Row* rows, const Args& args, uint32 head, int first, int end) {
  constexpr int STEP = !ALIGNED ? 1 : VALUE_SIZE >= 32 ? CHUNK : 4;
  const int queries = args.in.problem.queries;
  const auto grad = args.grad.at(head, args.in.problem.heads);
  const auto out = args.in.out.at(head, args.in.problem.heads);
#pragma unroll 4
  for (int query = first + threadIdx.x / 4; query < end; query += THREADS / 4) {
    Statistics statistics = {0, highest<Value>()};  // a row past the end weighs nothing
    Value flow = 0;
    if (exists(query, queries)) {
      statistics = args.in.statistics[int64(head) * queries + query];
      EACH(part, (VALUE_SIZE + 4 * STEP - 1) / (4 * STEP)) {
        const int column = (4 * part + lane() % 4) * STEP;
        if (VALUE_SIZE % (4 * STEP) && column >= VALUE_SIZE) continue;
        const auto x = load<Value, STEP>(grad[query] + column),
                   y = load<Value, STEP>(out[query] + column);
        EACH(i, STEP) flow += x[i] * y[i];
      }
    }
    Row row = {quad_sum(flow), {statistics.log_total}};
    row.shifts[SCALES_FIRST] += SCALES_FIRST ? statistics.peak : statistics.peak * LOG2_E;
    if (lane() % 4 == 0) rows[query] = row;
  }
}

// From the masked scores and grad @ v.T, to the kept weights and the scores' gradient, in place.
INLINE void differentiate(Scores& scores, Scores& grads, const Row (&rows)[2], const Philox& philox,
                          const Problem& problem, uint32 head, int query, int key) {
  const Value keep_scale = problem.dropout.keep_scale;
  EACH(half, 2) {
    const Kept kept(philox, problem, head, query + own_row(half), key);
    EACH(i, 8) {
      const Value weight = rows[half].weigh(scores(half, i), problem.scale);
      const Value through = kept[i] ? grads(half, i) : 0;
      grads(half, i) = weight * (through * keep_scale - rows[half].flow);
      scores(half, i) = kept[i] ? weight : 0;
    }
  }
}
