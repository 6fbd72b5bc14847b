// Clipping and Adam, over lists of dense tensors. A task is a chunk of one tensor.
//
// After the arguments come the op's inputs as addresses, in the order of ops/multi_tensor.py.
#include "vectors.h"

struct Chunks {
  const struct Chunk {
    int64 tensor, first, count;
  }* list;
  int64 count;

  template <class Work> void each(const Work& work) const {
    in_parallel(count, [&](int64 task, int) { work(list[task], task); });
  }
};

struct Squares {
  Chunks chunks;
  Value* total;
  Value* sums;  // one for each chunk
  const Value* tensors[];
};

ENTRY(sum_of_squares, Squares) {
  args.chunks.each([&](auto chunk, int64 task) {
    const Value* x = args.tensors[chunk.tensor] + chunk.first;
    args.sums[task] = sum_of(chunk.count, times, x, x);
  });
  *args.total = sum_of(args.chunks.count, itself, args.sums);
}

struct Scaling {
  Chunks chunks;
  const Value* factor;
  Value* tensors[];
};

ENTRY(scale_all, Scaling) {
  const Value factor = *args.factor;
  if (factor == 1) return;  // most steps clip nothing
  args.chunks.each([&](auto chunk, int64) {
    Value* x = args.tensors[chunk.tensor] + chunk.first;
    ACROSS(i, chunk.count) x[i] *= factor;
  });
}

struct Adam {
  Chunks chunks;
  int64 count, decoupled, maximize;
  const struct Settings {
    float64 lr, beta1, beta2, eps, decay, skip;
  }* settings;
  struct {
    Value *weight, *grad, *mean, *square;
    float32* step;
  } tensors[];
};

ENTRY(adam_step, Adam) {
  if (args.settings->skip) return;
  for (int64 tensor = 0; tensor < args.count; ++tensor) *args.tensors[tensor].step += 1;
  args.chunks.each([&](auto chunk, int64) {
    const auto [lr, beta1, beta2, eps, decay, skip] = *args.settings;
    const auto own = args.tensors[chunk.tensor];
    const bool decoupled = args.decoupled;
    const Value sign = args.maximize ? -1 : 1, shrink = decoupled ? 1 - lr * decay : 1;
    const Value step_size = lr / (1 - pow(beta1, *own.step)),
                spread_scale = rsqrt(1 - pow(beta2, *own.step));
    ACROSS(offset, chunk.count) {
      const int64 i = chunk.first + offset;
      const Value grad = sign * own.grad[i] + (decoupled ? 0 : Value(decay) * own.weight[i]);
      const Value mean = own.mean[i] += Value(1 - beta1) * (grad - own.mean[i]);
      const Value square = own.square[i] =
          Value(beta2) * own.square[i] + Value(1 - beta2) * (grad * grad);
      own.weight[i] =
          shrink * own.weight[i] - step_size * mean / (sqrt(square) * spread_scale + Value(eps));
    }
  });
}
