// U = G w Gᵀ for weights of any strides. A block takes one output channel, so it can find that channel's scale.
#include "common/early_start.cuh"
#include "common/peak.cuh"
#include "winograd/winograd.cuh"

struct Arguments {
  const Source* w;
  Operand* u;
  int* channel_exponents;
  const float* peaks;
  TensorStrides w_strides;
  DomainLayout layout;
  Pieces pieces;
  int first_row, filters, padded_filters;
  int own_filters, own_channels;  // of one of w's groups, several of which may lie on the diagonal of one of U's
  int peak_count, sum_bits, exponent_count;
};

// One output channel's weights, which stand for U's channels from `first_channel` on. Padding has none.
struct Filter {
  const Source* w;
  int first_channel;
};

using Taps = Pack<float32, VEC_SIZE>[SOURCE];

// A row of U runs over the pieces and their padded channels.
inline int row_length(const Arguments& args) { return args.pieces.total() * args.layout.padded_channels; }

// Channels-first: the taps of a thread's channels are one run of memory, which it takes in whole packs.
inline void load_run(const Source* run, float (&values)[SOURCE][VEC_SIZE]) {
#pragma unroll
  for (int index = 0; index < SOURCE; ++index) {
    const auto pack = Pack<Source, VEC_SIZE>::load(run + index * VEC_SIZE);
#pragma unroll
    for (int element = 0; element < VEC_SIZE; ++element) {
      const int flat = index * VEC_SIZE + element;
      values[flat % SOURCE][flat / SOURCE] = pack[element];
    }
  }
}

// Any order: each tap in packs of SOURCE_VEC_SIZE channels.
inline void load_each_tap(const Arguments& args, const Source* first, int channels, const FilterPiece& piece,
                          float (&values)[SOURCE][VEC_SIZE]) {
  Pack<Source, SOURCE_VEC_SIZE> packs[SOURCE][VEC_SIZE / SOURCE_VEC_SIZE] = {};
#pragma unroll
  for (int tap = 0; tap < SOURCE; ++tap) {
    const Source* address = first + piece.offset(tap, args.w_strides);
#pragma unroll
    for (int element = 0; element < VEC_SIZE;
         element += SOURCE_VEC_SIZE, address += SOURCE_VEC_SIZE * args.w_strides.channel)
      if (piece.holds(tap) & (element == 0 | element < channels))
        packs[tap][element / SOURCE_VEC_SIZE] = Pack<Source, SOURCE_VEC_SIZE>::load(address);
  }
#pragma unroll
  for (int tap = 0; tap < SOURCE; ++tap)
#pragma unroll
    for (int element = 0; element < VEC_SIZE; ++element)
      values[tap][element] = packs[tap][element / SOURCE_VEC_SIZE][element % SOURCE_VEC_SIZE];
}

// VEC_SIZE input channels of one piece. Those that the filter lacks are zeros.
inline void load_taps(const Arguments& args, const Filter& filter, unsigned column, Taps& taps) {
  const FilterPiece piece(args.pieces, PIECED ? column / args.layout.padded_channels : 0);
  const int first_channel = (PIECED ? column % args.layout.padded_channels : column) - filter.first_channel;
  float values[SOURCE][VEC_SIZE] = {};
  if (filter.w != nullptr & unsigned(first_channel) < args.own_channels) {
    const Source* first = filter.w + first_channel * args.w_strides.channel;
    if constexpr (TAPS_TOGETHER)
      load_run(first, values);
    else
      load_each_tap(args, first, args.own_channels - first_channel, piece, values);
  }
#pragma unroll
  for (int tap = 0; tap < SOURCE; ++tap) taps[tap] = Pack<float32, VEC_SIZE>::rounded(values[tap]);
}

// In a fixed order, so that every run gives the same bits.
inline double block_sum(double value) {
  __shared__ double warp_sums[THREAD_LIMIT / WARP];
  for (int distance = WARP / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(WHOLE_WARP, value, distance);
  if (threadIdx.x % WARP == 0) warp_sums[threadIdx.x / WARP] = value;
  __syncthreads();
  double sum = 0.0;
  for (int warp = 0; warp < blockDim.x / WARP; ++warp) sum += warp_sums[warp];
  return sum;
}

// Σ_c max|w[c]| bounds Σ_c |U[c]| at every position. It is summed in double, which cannot overflow.
inline int filter_exponent(const Arguments& args, const Filter& filter) {
  double bound = 0.0;
  for (int column = threadIdx.x * VEC_SIZE; column < row_length(args); column += blockDim.x * VEC_SIZE) {
    Taps taps;
    load_taps(args, filter, column, taps);
#pragma unroll
    for (int element = 0; element < VEC_SIZE; ++element) {
      unsigned peak = 0;
#pragma unroll
      for (const auto& tap : taps) peak = wider_peak<float32>(peak, tap.words[element]);
      bound += __uint_as_float(peak);
    }
  }
  return scale_exponent((__double2hiint(block_sum(bound)) >> 20) - 1022);
}

// For ONE_SCALE. Each warp reads all the peaks.
inline int common_exponent(const Arguments& args) {
  float peak = 0.0f;
  for (int index = threadIdx.x % WARP; index < args.peak_count; index += WARP) peak = fmaxf(peak, args.peaks[index]);
  return scale_exponent((__float_as_int(warp_peak(peak)) >> 23) - 126 + args.sum_bits);
}

extern "C" __global__ void __launch_bounds__(THREAD_LIMIT) winograd_filter(const __grid_constant__ Arguments args) {
  await_previous_kernel();
  const int index = args.first_row + blockIdx.x;
  const int group = index / args.padded_filters, row = index % args.padded_filters;
  const Filter filter{row < args.filters ? args.w + (group * args.filters + row) * args.w_strides.outer : nullptr,
                      row / args.own_filters * args.own_channels};

  float scale = 1.0f;
  if constexpr (ONE_SCALE) {
    const int exponent = common_exponent(args);
    for (int at = blockIdx.x * blockDim.x + threadIdx.x; at < args.exponent_count; at += gridDim.x * blockDim.x)
      args.channel_exponents[at] = exponent;
    scale = power_of_two(exponent);
  } else if constexpr (SCALED) {
    const int exponent = filter_exponent(args, filter);
    if (threadIdx.x == 0) args.channel_exponents[index] = exponent;
    scale = power_of_two(exponent);
  }
  Operand* u = args.u + group * args.layout.group_stride + row * args.layout.row_stride;
  for (int column = threadIdx.x * VEC_SIZE; column < row_length(args); column += blockDim.x * VEC_SIZE) {
    Taps taps;
    float values[VEC_SIZE][TARGET];
    load_taps(args, filter, column, taps);
    transform_vector(taps, scale, values);
    store_operand<1>(u + column, args.layout, values);
  }
}
