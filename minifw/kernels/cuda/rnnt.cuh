// What the RNN transducer's kernels share. Its grid of cells is (batch, steps, longest + 1).
#pragma once
#include "alignment.cuh"

struct Cell {
  Value peak, log_total;  // of its logits; their sum would round away the second
  Value stay, move;       // the log probabilities of the blank and of the next label
};

INLINE int64 cell_count(const Problem& problem) {
  return problem.batch * problem.steps * (problem.longest + 1);
}

struct Position {
  int64 sample, t, u;

  // A row past the last one wraps around, so that its sample can still be read.
  INLINE Position(const Problem& problem, int64 row)
      : sample(row / (problem.longest + 1) / problem.steps % problem.batch),
        t(row / (problem.longest + 1) % problem.steps),
        u(row % (problem.longest + 1)) {}

  INLINE bool is_in(const Sample& own) const { return t < own.frames && u <= own.labels; }
};
