// cudnn_seed: the seed and offset that cuDNN's dropout reads, derived from one of our draws.
// A fresh seed per call keeps calls independent, however cuDNN counts its offset.
#include "philox.cuh"

struct Args {
  Draw draw;
  uint64* seed_and_offset;
};

KERNEL(THREADS) {
  const auto words = Philox(args.draw).block(0);
  args.seed_and_offset[0] = words[0] | uint64(words[1]) << 32;
  args.seed_and_offset[1] = 0;
}
