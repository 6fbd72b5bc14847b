// rnnt_forward: alpha, beta and each sample's loss.
//
// Reads   cells from rnnt_cells; a `Problem`
// Writes  losses (batch,); paths (2, batch, steps, longest + 1), within each sample's lengths
//
// A sample has one block for alpha and one for beta. A thread owns a column of labels, and the
// block sweeps the diagonals. A long target goes THREADS columns at a time.
#include "rnnt.cuh"

struct Args {
  const Cell* cells;
  Problem problem;
  Value* losses;
  Value* paths;
  Checks checks;
};

KERNEL(THREADS) {
  const Problem& problem = args.problem;
  const int64 index = blockIdx.x;
  const Sample sample(problem, index);
  const int is_beta = blockIdx.y, lane = threadIdx.x;
  const int frames = sample.frames, columns = sample.labels + 1;
  if (!is_beta) args.checks.run(problem, index);

  // Beta counts frames and columns from the end. A move's probability is in the cell that it
  // leaves.
  const auto place = [&](int t, int u) {
    const int64 row = index * problem.steps + (is_beta ? frames - 1 - t : t);
    return row * (problem.longest + 1) + (is_beta ? columns - 1 - u : u);
  };
  Value* paths = args.paths + is_beta * cell_count(problem);
  const int back = !is_beta;

  __shared__ Value diagonals[2][1 + THREADS];  // two in turn, so one barrier each is enough
  for (int first = 0; first < columns; first += THREADS) {
    const int u = first + lane;
    const auto is_cell = [&](int t) { return 0 <= t && t < frames && u < columns; };
    const auto moves_into = [&](int t) -> Pack<Value, 2> {
      if (!is_cell(t)) return {};
      return {t >= back ? args.cells[place(t - back, u)].stay : 0,
              u >= back ? args.cells[place(t, u - back)].move : 0};
    };
    Value own = u == 0 ? 0 : IMPOSSIBLE;
    Pack<Value, 2> coming = moves_into(-lane);
    for (int diagonal = 0; diagonal < frames + minimum(columns - first, THREADS) - 1; ++diagonal) {
      const int t = diagonal - lane;
      const Pack<Value, 2> moves = coming;
      coming = moves_into(t + 1);
      Value* previous = diagonals[diagonal % 2];
      previous[1 + lane] = own;
      if (lane == 0) previous[0] = first && is_cell(t) ? paths[place(t, u - 1)] : IMPOSSIBLE;
      __syncthreads();
      if (is_cell(t)) paths[place(t, u)] = own = log_add(own + moves[0], previous[lane] + moves[1]);
    }
    __syncthreads();  // these columns are read from memory next
  }
  if (is_beta && lane == 0)
    args.losses[index] = frames ? -paths[place(frames - 1, columns - 1)] : highest<Value>();
}
