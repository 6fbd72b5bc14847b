// scale_all: target = factor * source over many tensors. With no factor it is a cast.
//
// In place with a factor of 1, as in a step that needs no clipping, it touches no tensor.
#include "multi_tensor.cuh"

struct Args {
  const Factor* factor;
  Tensors tensors;  // sources, targets
};

KERNEL(THREADS) {
  const int tensor = args.tensors.own_tensor();
  const Value factor = load<Value, 1>(args.factor, 1)[0];
  const Source* source = args.tensors.at<Source>(0, tensor);
  Target* target = args.tensors.at<Target>(1, tensor);
  if (factor == 1 && static_cast<const void*>(source) == target) return;
  args.tensors.for_each_pack(tensor, [&](int64 index, auto width) {
    constexpr int N = decltype(width)::value;
    auto values = load<Value, N>(source + index);
    EACH(i, N) values[i] *= factor;
    store(target + index, values);
  });
}
