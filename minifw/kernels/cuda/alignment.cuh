// What the CTC and RNN-T kernels share: a sample's lengths and labels, and sums of probabilities.
#pragma once
#include "scalar.cuh"

struct Problem {
  const int64* targets;  // (batch, longest)
  const int64* frames;   // (batch,): the inputs' lengths
  const int64* labels;   // (batch,): the targets' lengths
  int64 batch, steps, longest, classes, blank;
};

// A bad length reads as 0 and a bad label as the blank, so no access strays. `Checks` reports them.
struct Sample {
  const Problem& problem;
  const int64* target;
  int frames, labels;

  INLINE Sample(const Problem& problem, int64 index)
      : problem(problem),
        target(problem.targets + index * problem.longest),
        frames(uint64(problem.frames[index]) <= problem.steps ? problem.frames[index] : 0),
        labels(uint64(problem.labels[index]) <= problem.longest ? problem.labels[index] : 0) {}

  INLINE int64 label(int place) const {
    return uint64(target[place]) < problem.classes ? target[place] : problem.blank;
  }
};

struct Checks {
  IndexCheck frames, labels, label, not_blank;

  // By all threads of a block.
  INLINE void run(const Problem& problem, int64 index) const {
    frames.passes(problem.frames[index], problem.steps + 1);
    labels.passes(problem.labels[index], problem.longest + 1);
    const Sample sample(problem, index);
    for (int place = threadIdx.x; place < sample.labels; place += THREADS) {
      label.passes(sample.target[place], problem.classes);
      if (sample.target[place] == problem.blank) not_blank.passes(problem.blank, 0);
    }
  }
};

#define IMPOSSIBLE lowest<Value>()

// log(exp(x) + exp(y) + exp(z))
INLINE Value log_add(Value x, Value y, Value z = IMPOSSIBLE) {
  const Value peak = fmax(x, fmax(y, z)), shift = peak == IMPOSSIBLE ? 0 : peak;
  return shift + log(fast_exp(x - shift) + fast_exp(y - shift) + fast_exp(z - shift));
}
