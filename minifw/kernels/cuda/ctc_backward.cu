// ctc_backward: -grad times each class's share of the paths through a frame.
//
// Reads   grad, losses (batch,); log_probs; a `Problem`; paths and repeats from ctc_forward
// Writes  out (steps, batch, classes), any strides, zero past each sample's length
//
// A warp takes a frame. A label's states are summed by the thread of its first place, in order, so
// there are no atomics. A loss that is not finite gives NaN, unless its `grad` is zero.
#include "ctc.cuh"
#include "rows.cuh"

struct Args {
  const Value* grad;
  Frames<const LogProbs> log_probs;
  Problem problem;
  const Value* losses;
  const Value* paths;
  const Repeat* repeats;
  Frames<LogProbs> out;
};

KERNEL(THREADS) {
  const Problem& problem = args.problem;
  const int64 time = own_row() / problem.batch, index = own_row() % problem.batch;
  const Sample sample(problem, index);
  const Value grad = args.grad[index], loss = args.losses[index];
  const bool counts = time < sample.frames && grad != 0, is_finite = loss - loss == 0;
  if (time < problem.steps)
    for (int64 label = row_lane(); label < problem.classes; label += ROW_THREADS)
      args.out.at(time, index, label) = convert<LogProbs>(counts ? loss - loss : 0);
  __syncthreads();  // other threads overwrite some of those
  if (!counts || !is_finite) return;

  const Value* alpha = args.paths + row_of(problem, 0, time, index);
  const Value* beta = args.paths + row_of(problem, 1, time, index);
  const auto share = [&](int state, Value emitted) {
    return emitted == IMPOSSIBLE ? 0 : fast_exp(alpha[state] + loss + (beta[state] - emitted));
  };

  const Repeat* repeats = args.repeats + index * problem.longest;
  for (int first = row_lane(); first < sample.labels; first += ROW_THREADS) {
    if (!repeats[first].is_first) continue;
    const int64 label = sample.label(first);
    const Value emitted = widen(args.log_probs.at(time, index, label));
    Value sum = 0;
    for (int place = first; place < sample.labels; place = repeats[place].next)
      sum += share(2 * place + 1, emitted);
    args.out.at(time, index, label) = convert<LogProbs>(-grad * sum);
  }

  const Value emitted = widen(args.log_probs.at(time, index, problem.blank));
  Value sum = 0;
  for (int place = row_lane(); place <= sample.labels; place += ROW_THREADS)
    sum += share(2 * place, emitted);
  sum = row_sum(sum);
  if (row_lane() == 0) args.out.at(time, index, problem.blank) = convert<LogProbs>(-grad * sum);
}
