// rejection: gamma, beta and Poisson draws, as ops/rejection.py defines them.
//
// A parameter is a number, or a tensor with any strides. An invalid one is flagged and gives NaN.
#include "sampling.cuh"
#include "scalar.cuh"
#include "strided.cuh"

enum class Distribution { gamma, beta, poisson };

struct Args {
  Draw draw;
  Word parameters[2];
  Out* out;
  int64 count;
  float64 least;  // the smallest normal Out
  IndexCheck check;
  Strides<2, RANK> strides;
};

constexpr int ATTEMPTS = 64;

// One element's own Philox blocks.
struct Stream {
  Philox philox;
  uint64 element;

  INLINE Pack<uint32, 4> block(int number) const {
    return philox.block(element | uint64(number) << 48);
  }
};

// A draw is body * exp(log_boost / shape). The second factor is kept apart, since it underflows.
struct GammaParts {
  Value body, log_boost;
};

INLINE GammaParts gamma_parts(Value shape, const Stream& stream, int lane) {
  const Value d = (shape < 1 ? shape + 1 : shape) - Value(1. / 3), c = rsqrt(d) * Value(1. / 3);
  for (int attempt = 0; attempt < ATTEMPTS; ++attempt) {
    const auto words = stream.block(2 * attempt + lane);
    Value u[4];
    EACH(i, 4) u[i] = open_fraction<Value, 32>(words[i]);
    const Value x = quick_root(2 * minus_log(u[0])) * cosine_of_turns(u[1]), t = c * x;
    if (t <= -1) continue;
    if (u[2] >= 1 - Value(0.0331) * (x * x) * (x * x)) {
      const Value series = -t * t * t * t * (Value(0.25) - t * (Value(0.2) - t * Value(1. / 6)));
      const Value direct = log1p(t) - t * (1 - t * (Value(0.5) - t * Value(1. / 3)));
      if (-minus_log(u[2]) >= d * (fabs(t) < Value(0.02) ? series : direct) * 3) continue;
    }
    const Value near_d = d + d * (t * (3 + t * (3 + t))), cubed = d * (1 + t) * (1 + t) * (1 + t);
    return {fabs(t) < Value(0.02) ? near_d : cubed, shape < 1 ? -minus_log(u[3]) : 0};
  }
  return {d, 0};
}

INLINE Value gamma_draw(Value shape, Value scale, Value least, const Stream& stream) {
  const GammaParts parts = gamma_parts(shape, stream, 0);
  const Value root = shape < 1 ? exp(parts.log_boost / shape / 2) : 1;
  return maximum((parts.body * root) * (scale * root), least);
}

INLINE Value beta_draw(Value alpha, Value beta, const Stream& stream) {
  const GammaParts a = gamma_parts(alpha, stream, 0), b = gamma_parts(beta, stream, 1);
  const Value smaller = minimum(alpha, beta);
  if (smaller >= 1) return 1 / (1 + b.body / a.body);
  const Value gap = (b.log_boost * (smaller / beta) - a.log_boost * (smaller / alpha)) / smaller;
  return 1 / (1 + exp(log(b.body) - log(a.body) + gap));
}

INLINE double wide_fraction(const Pack<uint32, 4>& words, int half) {
  return open_fraction<double, 64>(words[2 * half] | uint64(words[2 * half + 1]) << 32);
}

// Whether `height` is at most the mass at k. Divisions and logarithms are what take the time.
INLINE bool is_under_mass(double height, double k, double rate) {
  if (k < 16) return log(height) <= k * log(rate) - rate - lgamma(k + 1);
  const double inverse = 1 / k, stirling = (1. / 12 - inverse * inverse * (1. / 360)) * inverse;
  const double exponent = (k - rate) + k * log1p((rate - k) * inverse) - stirling;
  return log(height * height * (6.283185307179586 * k)) <= 2 * exponent;
}

INLINE double poisson_draw(double rate, const Stream& stream) {
  if (rate < 10) {
    double term = exp(-rate), left = wide_fraction(stream.block(0), 0) - term, k = 0;
    while (left >= 0 && k < ATTEMPTS) k += 1, term *= rate, left = left * k - term;
    return k;
  }
  const double b = 0.931 + 2.53 * sqrt(rate), a = 0.02483 * b - 0.059;
  for (int attempt = 0; attempt < ATTEMPTS; ++attempt) {
    const auto words = stream.block(attempt);
    const double u = wide_fraction(words, 0) - 0.5, v = wide_fraction(words, 1), s = 0.5 - fabs(u);
    const double k = floor((2 * a / s + b) * u + rate + 0.43);
    if (s >= 0.07 && (0.9277 - v) * (b - 2) >= 3.6224) return k;
    if (k < 0 || (s < 0.013 && v > s)) continue;
    const double height = v * (1.1239 * (b - 3.4) + 1.1328) * s * s / ((b - 3.4) * (a + b * s * s));
    if (is_under_mass(height, k, rate)) return k;
  }
  return floor(rate);
}

template <class T> INLINE Value parameter(Word word, Index offset) {
  if constexpr (present<T>) return widen(static_cast<const T*>(word.pointer)[offset]);
  else return word.real;
}

INLINE void draw_element(const Args& args, const Philox& philox, int64 place) {
  Index offsets[2];
  args.strides.locate(place, offsets);
  const Value a = parameter<First>(args.parameters[0], offsets[0]);
  const Value b = parameter<Second>(args.parameters[1], offsets[1]);
  const Stream stream = {philox, uint64(place)};
  constexpr Distribution KIND = Distribution::DISTRIBUTION;
  const bool is_in_domain = KIND == Distribution::poisson ? a >= 0 : a > 0 && b > 0;
  Value value = __uint_as_float(0x7fc00000);
  if (!(is_in_domain && maximum(a, b) < highest<Value>())) blame(args.check, place);
  else if (KIND == Distribution::gamma) value = gamma_draw(a, b, args.least, stream);
  else if (KIND == Distribution::beta) value = beta_draw(a, b, stream);
  else value = poisson_draw(a, stream);
  args.out[place] = convert<Out>(value);
}

KERNEL(THREADS) {
  const Philox philox(args.draw);
  const int64 first = own_block() * TURNS * THREADS + threadIdx.x;
#pragma unroll 1
  for (int turn = 0; turn < TURNS && first + turn * THREADS < args.count; ++turn)
    draw_element(args, philox, first + turn * THREADS);
}
