// What Adam's two kernels share. Both do nothing while the bad-index flag is set, so a step
// computed from a bad batch leaves the weights alone. Nor do they act on `skip`, which a
// GradScaler sets after an overflow.
#pragma once

struct Settings {
  float64 lr, beta1, beta2, eps, decay, skip;
};

struct Corrections {  // of one parameter's bias, at its own step count
  float64 step_size, spread_scale;
};
