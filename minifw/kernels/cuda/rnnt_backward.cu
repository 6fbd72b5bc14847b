// rnnt_backward: the gradient of the logits, through the log softmax.
//
// Reads   grad (batch,); logits, contiguous, once; a `Problem`; cells and paths from forward
// Writes  out, like logits and maybe over them, zero in the padding
#include "rnnt.cuh"
#include "softmax.cuh"

struct Args {
  const Value* grad;
  const Logits* logits;
  Problem problem;
  const Cell* cells;
  const Value* paths;
  Out* out;
  float64 fastemit;
};

KERNEL(THREADS) {
  const Problem& problem = args.problem;
  const int64 row = own_row(), start = row * problem.classes, columns = problem.longest + 1;
  if (row >= cell_count(problem)) return;
  const Position at(problem, row);
  const Sample sample(problem, at.sample);
  if (!at.is_in(sample)) {
    EACH_COLUMN(column, problem.classes) store(args.out + start + column, Values{});
    return;
  }

  const Cell cell = args.cells[row];
  const Value* beta = args.paths + cell_count(problem);
  const Value grad = args.grad[at.sample];
  const Value before = args.paths[row] - beta[at.sample * problem.steps * columns];
  const bool has_label = at.u < sample.labels;
  const Value after_stay = at.t + 1 < sample.frames ? beta[row + columns]
                           : has_label              ? IMPOSSIBLE
                                                    : 0;
  const Value staying = exp(before + cell.stay + after_stay);
  const Value moving =
      has_label ? exp(before + cell.move + beta[row + 1]) * Value(1 + args.fastemit) : 0;
  const int64 label = has_label ? sample.label(at.u) : -1;
  EACH_COLUMN(column, problem.classes) {
    auto x = load<Value, VECTOR>(args.logits + start + column);
    EACH(i, VECTOR) {
      const Value taken = column + i == problem.blank ? staying : column + i == label ? moving : 0;
      x[i] = grad * (fast_exp(x[i] - cell.peak - cell.log_total) * (staying + moving) - taken);
    }
    store(args.out + start + column, x);
  }
}
