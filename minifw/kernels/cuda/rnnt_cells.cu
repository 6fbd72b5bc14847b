// rnnt_cells: the log softmax of each cell's logits, at the two classes that a path can take.
//
// Reads   logits (batch, steps, longest + 1, classes), contiguous, once; a `Problem`
// Writes  cells, within each sample's lengths. The padding is not even read.
#include "rnnt.cuh"
#include "softmax.cuh"

struct Args {
  const Logits* logits;
  Problem problem;
  Cell* cells;
};

KERNEL(THREADS) {
  const Problem& problem = args.problem;
  const Position at(problem, own_row());
  const Sample sample(problem, at.sample);
  const bool is_used = own_row() < cell_count(problem) && at.is_in(sample);
  const Logits* logits = args.logits + own_row() * problem.classes;
  const Statistics row = row_statistics(logits, is_used ? problem.classes : 0);
  if (!is_used || row_lane() != 0) return;

  const Value log_total = log(row.total);
  const auto log_prob = [&](int64 label) { return widen(logits[label]) - row.peak - log_total; };
  const Value move = at.u < sample.labels ? log_prob(sample.label(at.u)) : IMPOSSIBLE;
  args.cells[own_row()] = {row.peak, log_total, log_prob(problem.blank), move};
}
