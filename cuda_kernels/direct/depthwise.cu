// Depthwise convolution, channels-last. A thread keeps POINTS neighbouring results along W for VEC_SIZE
// channels, and slides the filter's row over them, so it loads and converts each value once for that row.
#include "common/early_start.cuh"
#include "common/epilogue.cuh"
#include "common/indexing.cuh"

struct Arguments {
  const Source* source;
  const Source* weights;  // at the first tap. A data gradient mirrors the filter by a negative `tap_stride`.
  Writer writer;
  TensorStrides source_strides, result_strides;
  // Threads are numbered (sample, slab of channels, D, run along W, H, pack in the slab). Neighbouring rows
  // read nearly the same values, which they then find in L1.
  Divider slab_packs, height, runs, depth, slabs;
  unsigned threads;
  int source_size[3], padding[3], taps[2], dilation[2], stride[2], result_width, tap_stride;
};

using Sums = float[POINTS][VEC_SIZE];

// `source` is at column `first` of a row, which may lie in the padding. A row of padding has no `width`.
inline void add_filter_row(const Arguments& args, const Source* source, int first, int width, const Source* weights,
                           Sums& sums) {
  constexpr int WINDOW = (POINTS - 1) * STRIDE + TAPS;
  float filter[TAPS][VEC_SIZE];
#pragma unroll
  for (int tap = 0; tap < TAPS; ++tap, weights += args.tap_stride) {
    const auto pack = Pack<Source, VEC_SIZE>::load(weights);
#pragma unroll
    for (int element = 0; element < VEC_SIZE; ++element) filter[tap][element] = pack[element];
  }
  Pack<Source, VEC_SIZE> window[WINDOW] = {};
#pragma unroll
  for (int column = 0; column < WINDOW; ++column, source += args.source_strides.space[2])
    if (unsigned(first + column) < width) window[column] = Pack<Source, VEC_SIZE>::load(source);
#pragma unroll
  for (int column = 0; column < WINDOW; ++column)
#pragma unroll
    for (int element = 0; element < VEC_SIZE; ++element) {
      const float value = window[column][element];
#pragma unroll
      for (int tap = 0; tap < TAPS; ++tap)
        if (column >= tap && (column - tap) % STRIDE == 0 && (column - tap) / STRIDE < POINTS)
          sums[(column - tap) / STRIDE][element] += value * filter[tap][element];
    }
}

inline void store_run(const Arguments& args, Point point, int channel, const Sums& sums) {
  Epilogue::ByChannel<RESULT_VEC_SIZE> by_channel[VEC_SIZE / RESULT_VEC_SIZE];
  args.writer.load_by_channel<RESULT_VEC_SIZE>(channel, by_channel);
#pragma unroll
  for (int index = 0; index < POINTS; ++index, ++point.at[2]) {
    if (point.at[2] >= args.result_width) break;
    args.writer.store_point<RESULT_VEC_SIZE>(sums[index], point, channel, args.result_strides, by_channel);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    depthwise(const __grid_constant__ Arguments args) {
  await_previous_kernel();
  unsigned rest = blockIdx.x * THREADS + threadIdx.x;
  if (rest >= args.threads) return;
  const int pack = args.slab_packs.take(rest), h = args.height.take(rest), w = args.runs.take(rest) * POINTS;
  const int d = args.depth.take(rest), channel = (args.slabs.take(rest) * args.slab_packs.divisor + pack) * VEC_SIZE;

  Sums sums = {};
  const Source* weights = args.weights + channel;
#pragma unroll 1
  for (int tap_d = 0; tap_d < (RANK > 2 ? args.taps[0] : 1); ++tap_d)
#pragma unroll(UNROLLED_ROWS ? UNROLLED_ROWS : 1)
    for (int tap_h = 0; tap_h < (UNROLLED_ROWS ? UNROLLED_ROWS : args.taps[1]);
         ++tap_h, weights += TAPS * args.tap_stride) {
      const Point first(rest, d * args.stride[0] + tap_d * args.dilation[0] - args.padding[0],
                        h * args.stride[1] + tap_h * args.dilation[1] - args.padding[1], w * STRIDE - args.padding[2]);
      const bool has_row = unsigned(first.at[0]) < args.source_size[0] & unsigned(first.at[1]) < args.source_size[1];
      // With no branch between them, a short filter's rows are loaded together.
      if (!UNROLLED_ROWS && !has_row) continue;
      const Source* source = args.source + first.offset(args.source_strides) + channel * args.source_strides.channel;
      add_filter_row(args, source, first.at[2], has_row ? args.source_size[2] : 0, weights, sums);
    }
  store_run(args, Point(rest, d, h, w), channel, sums);
}
