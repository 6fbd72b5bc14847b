// sum_of_squares: each block's share of the sum over many tensors. A reduction adds the shares.
#include "multi_tensor.cuh"
#include "rows.cuh"

struct Args {
  Value* shares;
  Tensors tensors;
};

KERNEL(THREADS) {
  const int tensor = args.tensors.own_tensor();
  const T* x = args.tensors.at<T>(0, tensor);
  Value sum = 0;
  args.tensors.for_each_pack(tensor, [&](int64 index, auto width) {
    constexpr int N = decltype(width)::value;
    const auto values = load<Value, N>(x + index);
    EACH(i, N) sum += values[i] * values[i];
  });
  sum = row_sum(sum);
  if (threadIdx.x == 0) args.shares[blockIdx.x] = sum;
}
