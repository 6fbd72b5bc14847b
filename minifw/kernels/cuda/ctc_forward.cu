// ctc_forward: each sample's loss, and all that backward needs.
//
// Reads   log_probs (steps, batch, classes), any strides; a `Problem`
// Writes  losses (batch,); paths (2, steps, batch, 2 * longest + 1), within each sample's lengths;
//         repeats (batch, longest)
//
// Bound by the latency of its chain of frames. So a sample has three blocks, which run side by
// side: one for alpha, one for beta, and one that checks and links the labels. A thread owns a
// state. States depend only on those before them, so a long target goes THREADS states at a time.
#include "ctc.cuh"

struct Args {
  Frames<const LogProbs> log_probs;
  Problem problem;
  Value* losses;
  Value* paths;
  Repeat* repeats;
  Checks checks;
};

constexpr int AHEAD = 8;  // frames whose emissions are loaded while the ones before are summed

INLINE void link_repeats(const Sample& sample, Repeat* repeats) {
  for (int place = threadIdx.x; place < sample.labels; place += THREADS) {
    const int64 label = sample.label(place);
    Repeat repeat = {label != sample.problem.blank, sample.labels};
    for (int other = sample.labels - 1; other >= 0; --other)
      if (sample.target[other] == label) {
        if (other > place) repeat.next = other;
        if (other < place) repeat.is_first = false;
      }
    repeats[place] = repeat;
  }
}

KERNEL(THREADS) {
  const Problem& problem = args.problem;
  const int64 index = blockIdx.x;
  const Sample sample(problem, index);
  if (blockIdx.y == 2) {
    args.checks.run(problem, index);
    return link_repeats(sample, args.repeats + index * problem.longest);
  }

  // Beta is alpha with the frames and the states both counted from the end.
  const int direction = blockIdx.y, frames = sample.frames, states = 2 * sample.labels + 1;
  const auto time_of = [&](int t) { return direction ? frames - 1 - t : t; };
  const auto state_of = [&](int s) { return direction ? states - 1 - s : s; };
  const auto class_of = [&](int s) {
    return s % 2 ? sample.label(state_of(s) / 2) : problem.blank;
  };
  const auto path = [&](int t, int s) -> Value& {
    return args.paths[row_of(problem, direction, time_of(t), index) + state_of(s)];
  };

  // Two rows in turn, so one barrier a frame is enough. Each starts with the two states before.
  __shared__ Value rows[2][2 + THREADS];
  const int lane = threadIdx.x;
  for (int first = 0; first < states; first += THREADS) {
    const int s = first + lane;
    const bool is_state = s < states;
    const int64 label = is_state ? class_of(s) : problem.blank;
    const bool may_skip = is_state && s >= 2 && label != class_of(s - 2);
    const auto emission = [&](int t) {
      return args.log_probs.at(time_of(minimum(t, frames - 1)), index, label);
    };
    LogProbs coming[AHEAD];
    if (frames)
      EACH(i, AHEAD) coming[i] = emission(i);
    Value own = s == 0 ? 0 : IMPOSSIBLE;
    for (int start = 0; start < frames; start += AHEAD) {
      Value emitted[AHEAD];
      EACH(i, AHEAD) emitted[i] = widen(coming[i]);
      EACH(i, AHEAD) coming[i] = emission(start + AHEAD + i);
      EACH(i, AHEAD) {
        const int t = start + i;
        if (t >= frames) break;
        Value* row = rows[i % 2];
        row[2 + lane] = own;
        if (lane < 2) row[lane] = first && t ? path(t - 1, s - 2) : IMPOSSIBLE;
        __syncthreads();
        own = emitted[i] + log_add(own, row[1 + lane], may_skip ? row[lane] : IMPOSSIBLE);
        if (is_state) path(t, s) = own;
      }
    }
    __syncthreads();  // these states are read from memory next
  }

  if (direction || lane) return;
  if (frames == 0) {
    args.losses[index] = states > 1 ? highest<Value>() : 0;
  } else {
    const Value on_label = states > 1 ? path(frames - 1, states - 2) : IMPOSSIBLE;
    args.losses[index] = -log_add(path(frames - 1, states - 1), on_label);
  }
}
