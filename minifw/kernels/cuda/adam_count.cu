// adam_count: advance each parameter's step count, and work out its bias corrections once.
#include "adam.cuh"

struct Args {
  const Settings* settings;
  const int64* flag;
  Corrections* corrections;
  float32* steps[CAPACITY];  // null past the last parameter
};

KERNEL(THREADS) {
  float32* step = args.steps[threadIdx.x];
  if (*args.flag || args.settings->skip || !step) return;
  const float64 count = *step += 1;
  const Settings settings = *args.settings;
  args.corrections[threadIdx.x] = {settings.lr / (1 - pow(settings.beta1, count)),
                                   rsqrt(1 - pow(settings.beta2, count))};
}
