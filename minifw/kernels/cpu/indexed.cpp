// The kernels that take indices: cross-entropy both ways, and the embedding's gradient.
//
// Needs   contiguous tensors, and indices that the launcher has checked
#include "rows.h"

struct Forward {
  const Value* logits;
  const int64* target;
  Value *losses, *statistics;  // per row, the peak and log(total): their sum would lose digits
  Rows rows;
  int64 ignore;
  float64 smoothing;
};

ENTRY(cross_entropy, Forward) {
  args.rows.each([args](int64 row, int64 first, Part part) {
    const Value *x = args.logits + first, peak = peak_of(part.width, x), smoothing = args.smoothing;
    Value* weights = part.spare();
    ACROSS(i, part.width) weights[i] = exp(x[i] - peak);
    const Value log_total = log(sum_of(part.width, itself, weights));
    args.statistics[2 * row] = peak;
    args.statistics[2 * row + 1] = log_total;
    args.losses[row] = 0;
    if (args.target[row] == args.ignore) return;
    Value loss = peak - x[args.target[row]];
    if (smoothing != 0)
      loss = (1 - smoothing) * loss +
             smoothing * sum_of(part.width, [&](auto x) { return peak - x; }, x) / part.width;
    args.losses[row] = loss + log_total;
  });
}

struct Backward {
  const Value *grad, *logits;
  const int64* target;
  const Value* statistics;
  Value* out;
  Rows rows;
  int64 ignore;
  float64 smoothing;
};

ENTRY(cross_entropy_backward, Backward) {
  args.rows.each([args](int64 row, int64 first, Part part) {
    const Value *x = args.logits + first, peak = args.statistics[2 * row],
                log_total = args.statistics[2 * row + 1];
    const Value grad = args.grad[row], spread = args.smoothing / part.width,
                on_target = 1 - args.smoothing + spread;
    const int64 target = args.target[row];
    Value* out = args.out + first;
    if (target == args.ignore)
      ACROSS(i, part.width) out[i] = 0;
    else
      ACROSS(i, part.width)
        out[i] = grad * (exp(x[i] - peak - log_total) - (i == target ? on_target : spread));
  });
}

struct Embedding {
  const Value* grad;
  const int64* ids;
  Value* table;
  int64 count, rows, width, padding, tasks;
};

// A task owns a range of the table's rows and reads every id, so each row is summed in order.
ENTRY(embedding_backward, Embedding) {
  in_parallel(args.tasks, [args](int64 task, int) {
    const int64 top = args.rows * task / args.tasks, end = args.rows * (task + 1) / args.tasks,
                width = args.width;
    __builtin_memset(args.table + top * width, 0, (end - top) * width * sizeof(Value));
    for (int64 place = 0; place < args.count; ++place) {
      const int64 id = args.ids[place];
      if (id >= top && id < end && id != args.padding)
        ACROSS(i, width) args.table[id * width + i] += args.grad[place * width + i];
    }
  });
}
