// order_few: what bucket_sort.cu does, in one launch, for so few keys that each block reads all.
//
// A key's top bits name its block. The block counts the keys of earlier blocks, collects its own
// after them, and ranks those by comparing each with each.
#include "rows.cuh"

struct Args {
  const uint64* keys;
  int64* order;
  uint64* collected;  // the keys, block by block
  int32* positions;   // where each of those came from
  int64 size, shift;
};

KERNEL(THREADS) {
  __shared__ int32 count;
  if (threadIdx.x == 0) count = 0;
  int32 earlier = 0;
#pragma unroll 8
  for (int32 i = threadIdx.x; i < args.size; i += THREADS)
    earlier += args.keys[i] >> args.shift < blockIdx.x;
  const int32 begin = row_sum(earlier);

#pragma unroll 8
  for (int32 i = threadIdx.x; i < args.size; i += THREADS) {
    const uint64 key = args.keys[i];
    if (key >> args.shift != blockIdx.x) continue;
    const int32 slot = begin + atomicAdd(&count, 1);
    args.collected[slot] = key, args.positions[slot] = i;
  }
  __syncthreads();

  const int32 end = begin + count;
  for (int32 slot = begin + threadIdx.x; slot < end; slot += THREADS) {
    const uint64 key = args.collected[slot];
    const int32 position = args.positions[slot];
    int32 rank = begin;
#pragma unroll 4
    for (int32 other = begin; other < end; ++other) {
      const uint64 other_key = args.collected[other];
      rank += (other_key < key) | ((other_key == key) & (args.positions[other] < position));
    }
    args.order[rank] = position;
  }
}
