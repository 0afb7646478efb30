// From moments to the scale and the shift that normalise each channel. A block takes one group of one sample.
#include "common/early_start.cuh"
#include "common/indexing.cuh"
#include "common/pack.cuh"

struct Arguments {
  const Mean* means;
  const Variance* variances;
  const float* counts;
  const Weight* weight;
  const Bias* bias;
  const Offset* offset;
  float *scales, *shifts;
  int64 first, groups, group_channels, parts, points, part_points, offset_strides[2];
  double eps;
  Divider group_entries;  // of one part
};

// The kernel's time is that of its trips to memory, so this many entries of a thread travel together.
constexpr int LOADS_IN_FLIGHT = 8;

// Sums of distances from one of the means, which in 64 bits leave the variance its precision.
struct Distances {
  double sum = 0.0, squares = 0.0;

  void sum_over_warp() {
#pragma unroll
    for (int lanes = WARP / 2; lanes > 0; lanes /= 2)
      sum += __shfl_xor_sync(WHOLE_WARP, sum, lanes), squares += __shfl_xor_sync(WHOLE_WARP, squares, lanes);
  }

  // Every thread gets the same bits. Blocks are whole warps.
  void sum_over_block() {
    __shared__ double warp_sums[THREAD_LIMIT / WARP][2];
    const int lane = threadIdx.x % WARP;
    sum_over_warp();
    if (lane == 0) warp_sums[threadIdx.x / WARP][0] = sum, warp_sums[threadIdx.x / WARP][1] = squares;
    __syncthreads();
    *this = lane < blockDim.x / WARP ? Distances{warp_sums[lane][0], warp_sums[lane][1]} : Distances{};
    sum_over_warp();
  }
};

extern "C" __global__ void __launch_bounds__(THREAD_LIMIT) norm_coefficients(const __grid_constant__ Arguments args) {
  await_previous_kernel();
  const int64 unit = args.first + blockIdx.x, sample = unit / args.groups, channels = args.groups * args.group_channels;
  const int64 first_channel = (unit - sample * args.groups) * args.group_channels;
  const auto offset_of = [&](int64 channel) -> double {
    return HAS_OFFSET ? load_value(args.offset + sample * args.offset_strides[0] + channel * args.offset_strides[1])
                      : 0;
  };

  const int64 first_row = sample * args.parts * channels;
  const double pivot = load_value(args.means + first_row + first_channel) + offset_of(first_channel);
  const unsigned entries = args.parts * args.group_channels;
  Distances totals;
#pragma unroll 1
  for (unsigned first = threadIdx.x; first < entries; first += LOADS_IN_FLIGHT * blockDim.x) {
    float means[LOADS_IN_FLIGHT], variances[LOADS_IN_FLIGHT], offsets[LOADS_IN_FLIGHT];
    Either<HAS_COUNTS, float, int64> counts[LOADS_IN_FLIGHT];
#pragma unroll
    for (int load = 0; load < LOADS_IN_FLIGHT; ++load) {
      unsigned part = min(first + load * blockDim.x, entries - 1);
      const int64 channel = first_channel + args.group_entries.take(part), at = first_row + part * channels + channel;
      means[load] = load_value(args.means + at), variances[load] = load_value(args.variances + at);
      offsets[load] = offset_of(channel);
      if constexpr (HAS_COUNTS)
        counts[load] = args.counts[COUNTS_BY_CHANNEL ? at : sample * args.parts + part];
      else
        counts[load] = min(args.part_points, args.points - part * args.part_points);
    }
#pragma unroll
    for (int load = 0; load < LOADS_IN_FLIGHT; ++load) {
      if (first + load * blockDim.x >= entries) continue;
      const double distance = double(means[load]) + offsets[load] - pivot;
      totals.sum += counts[load] * distance;
      totals.squares += counts[load] * (variances[load] + distance * distance);
    }
  }
  totals.sum_over_block();
  const double share = 1.0 / (args.points * args.group_channels), distance = totals.sum * share;
  const double inverse_deviation = rsqrt(totals.squares * share - distance * distance + args.eps);

  for (int64 channel = first_channel + threadIdx.x; channel < first_channel + args.group_channels;
       channel += blockDim.x) {
    const float scale = inverse_deviation * (HAS_WEIGHT ? load_value(args.weight + channel) : 1.0f);
    const double bias = HAS_BIAS ? load_value(args.bias + channel) : 0.0f;
    args.scales[sample * channels + channel] = scale;
    args.shifts[sample * channels + channel] = bias + (offset_of(channel) - pivot - distance) * scale;
  }
}
