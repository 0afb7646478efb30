// Scaling values in one pass: the scale is guessed from a few, and a second kernel redoes the rare miss.
//
// A scope is what has one scale. A block's Share of it knows its `scope` and its `block`, and has these methods:
//   probe(place)       the peak of a few values, `place` / 2^32 of the way through the scope
//   load_round()       loads its first values
//   finish(exponent)   stores those and all later ones, and returns the thread's finite peak
#pragma once
#include "common/peak.cuh"
#include "common/scaling.cuh"

// The struct mirrors nodes/launch/guessed_scale.py.
struct Scales {
  int *guesses, *exponents;
  float* peaks;
  int parts, scope_samples;
};

// One in each of PROBES equal runs, at an irregular place, so that the probes meet different channels.
inline unsigned probed_place(unsigned probe) {
  constexpr unsigned RUN = (1ull << 32) / PROBES, GOLDEN_RATIO = 0x9e3779b9u;
  return probe * RUN + (probe + 1) * (probe + 1) * GOLDEN_RATIO / PROBES;
}

// Every block of a scope probes the same values, so they agree without waiting for each other.
template <class Share> inline void store_at_guessed_scale(const Scales& scales, Share& share) {
  share.load_round();  // in flight beside the probes
  const float probed = block_row_peak(threadIdx.x < PROBES ? share.probe(probed_place(threadIdx.x)) : 0.0f);
  __syncthreads();  // the reduction's shared memory is used again
  const int guess = scale_exponent((__float_as_int(probed) >> 23) - 126 + HEADROOM_BITS);
  const float peak = block_row_peak(share.finish(guess));
  if (threadIdx.x == 0) scales.peaks[int64(share.scope) * scales.parts + share.block] = peak;
  if (threadIdx.x == 0 && share.block == 0) scales.guesses[share.scope] = guess;
}

// No guess is too low by more than the headroom, since the values that it came from are among the scope's.
template <class Share> inline void repair_guessed_scale(const Scales& scales, Share& share) {
  const int guess = scales.guesses[share.scope];
  const float* peaks = scales.peaks + int64(share.scope) * scales.parts;
  float peak = 0.0f;
  // In whole batches, since this kernel's time is that of the loads which wait for each other.
  constexpr int BATCH = 18;
#pragma unroll 1
  for (int first = threadIdx.x; first < scales.parts; first += BATCH * blockDim.x)
#pragma unroll
    for (int index = 0; index < BATCH; ++index)
      peak = fmaxf(peak, peaks[min(first + index * int(blockDim.x), scales.parts - 1)]);
  const int exponent = min(guess, exponent_for_peak(block_row_peak(peak)));

  if (share.block == 0)
    for (int sample = threadIdx.x; sample < scales.scope_samples; sample += blockDim.x)
      scales.exponents[share.scope + sample] = exponent;
  if (exponent == guess) return;
  share.load_round();
  share.finish(exponent);
}
