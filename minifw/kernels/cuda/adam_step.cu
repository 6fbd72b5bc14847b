// adam_step: Adam's or AdamW's update of many parameters, in place.
//
// Reads   parameter, gradient and both moments, all dense with equal strides
// Writes  parameter and both moments
//
// Bandwidth-bound: seven trips through memory, the fewest possible.
#include "adam.cuh"
#include "multi_tensor.cuh"

struct Args {
  const Settings* settings;
  const int64* flag;
  const Corrections* corrections;
  Tensors tensors;
};

KERNEL(THREADS) {
  if (*args.flag || args.settings->skip) return;
  const int tensor = args.tensors.own_tensor();
  T* parameters = args.tensors.at<T>(0, tensor);
  const T* grads = args.tensors.at<T>(1, tensor);
  T* means = args.tensors.at<T>(2, tensor);
  T* squares = args.tensors.at<T>(3, tensor);

  const Settings settings = *args.settings;
  const Value shrink = 1 - settings.lr * settings.decay, decay = settings.decay, eps = settings.eps;
  const Value mean_rate = 1 - settings.beta1, beta2 = settings.beta2,
              square_rate = 1 - settings.beta2;
  const Value step_size = args.corrections[tensor].step_size;
  const Value spread_scale = args.corrections[tensor].spread_scale;

  args.tensors.for_each_pack(tensor, [&](int64 index, auto width) {
    constexpr int N = decltype(width)::value;
    auto weight = load<Value, N>(parameters + index), mean = load<Value, N>(means + index);
    auto square = load<Value, N>(squares + index);
    const auto given = load<Value, N>(grads + index);
    EACH(i, N) {
      Value grad = MAXIMIZE ? -given[i] : given[i];
      if (DECOUPLED) weight[i] *= shrink;
      else grad += decay * weight[i];
      mean[i] += mean_rate * (grad - mean[i]);
      square[i] = beta2 * square[i] + square_rate * grad * grad;
      weight[i] -= step_size * mean[i] / (sqrt(square[i]) * spread_scale + eps);
    }
    store(parameters + index, weight);
    store(means + index, mean);
    store(squares + index, square);
  });
}
