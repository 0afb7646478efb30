// The activation functions. They compare rather than call fmaxf and fminf, which would drop a NaN.
#pragma once

struct ActivationParameters {
  float low, high, slope;
};

template <Activation KIND> inline float activate(float x, const ActivationParameters& parameters) {
  if constexpr (KIND == Activation::RELU)
    return x < 0.0f ? 0.0f : x;
  else if constexpr (KIND == Activation::CLAMP)
    return x < parameters.low ? parameters.low : x > parameters.high ? parameters.high : x;
  else if constexpr (KIND == Activation::LEAKY_RELU)
    return x < 0.0f ? x * parameters.slope : x;
  else if constexpr (KIND == Activation::SILU)
    return __fdividef(x, 1.0f + __expf(-x));
  else
    return x;
}
