// What printed expressions call: see nodes/launch/cuda_printer.py. It is included before the block of constants.
// None of these has a slow path, since a call would keep wgmma instructions from overlapping.
#pragma once
#include "common/pack.cuh"

// Within 2 units in the last place, over the whole range.
inline float quotient(float dividend, float divisor) {
  float result;
  asm("div.full.f32 %0, %1, %2;" : "=f"(result) : "f"(dividend), "f"(divisor));
  return result;
}

inline float square_root(float x) {
  float result;
  asm("sqrt.approx.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// The divisor is at least 1, so neither step needs the care that is usually taken of subnormals.
inline float sigmoid(float x) {
  constexpr float LOG2_E = 1.442695041f;
  float power, result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(-LOG2_E * x));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1.0f + power));
  return result;
}

// Within 1e-7, in half of erff's instructions. The polynomial is a minimax fit to the tail's logarithm, and falls for
// ever, so the tail ends at zero.
inline float normal_cdf(float x) {
  constexpr float TERMS[] = {-2.33494372e-06f, 3.37377506e-05f, -0.000161293512f,
                             -0.000191704343f, 0.00712686621f,  -0.0525336139f,
                             -0.459198281f,    -1.15110604f,    -1.0f};
  float exponent = TERMS[0], tail;
#pragma unroll
  for (int term = 1; term < 9; ++term) exponent = fmaf(exponent, fabsf(x), TERMS[term]);
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(tail) : "f"(exponent));
  return x < 0 ? tail : 1.0f - tail;
}

template <class T> inline float rounded_to(float x) { return Pack<T, 1>::rounded({x})[0]; }
