// One layer's output transform and the next one's input transform, for an image that fits in shared memory.
//
// A cluster takes a sample, and each of its blocks some channels of the whole image. They share their peaks,
// and so find the sample's scale. Each transform has a namespace, with the constants that its own kernel would get.
#include "common/fused.cuh"
#include "common/early_start.cuh"
#include "common/indexing.cuh"
#include "common/peak.cuh"
#include "winograd/peak_exchange.cuh"
#include "common/scaling.cuh"

namespace output {
#include "winograd/winograd_output.cuh"
}
namespace input {
#include "winograd/winograd_input.cuh"
}

struct Arguments {
  output::Arguments output;
  input::Arguments input;
  int block_channels, output_tiles, input_tiles;  // the tiles are a sample's
};

using Result = output::Result;

extern __shared__ __align__(16) Result image[];  // [point][block_channels]

inline TensorStrides image_strides(const Arguments& args) {
  const int (&size)[3] = args.output.grid.size;
  return {0, 1, {size[1] * size[2] * args.block_channels, size[2] * args.block_channels, args.block_channels}};
}

inline int first_channel(const Arguments& args) { return cluster_rank() * args.block_channels; }

// Call visit(row, column) on this thread's share: a warp takes one tile, and VEC_SIZE channels for each lane.
template <int VEC_SIZE, class Visit> inline void for_own_tiles(const Arguments& args, int tiles, Visit visit) {
  const int runs = args.block_channels / (WARP * VEC_SIZE), first_row = blockIdx.x / CLUSTER * tiles;
#pragma unroll 1
  for (int item = threadIdx.x / WARP; item < tiles * runs; item += blockDim.x / WARP)
    visit(first_row + item / runs, first_channel(args) + (item % runs * WARP + threadIdx.x % WARP) * VEC_SIZE);
}

// Returns this thread's peak.
inline float fill_image(const Arguments& args) {
  float peak = 0.0f;
  for_own_tiles<output::VEC_SIZE>(args, args.output_tiles, [&](int row, int column) {
    if (column >= args.output.layout.channels) return;
    const output::OutputWindow window(args.output.grid, row);
    output::finish_tile(args.output, row, column, [&](int position, Result* address, const auto& results) {
      if constexpr (WRITES_Y) results.store(address);
      results.store(image + int(window.offset(position, image_strides(args))) + column - first_channel(args));
      const Pack<Result, output::VEC_SIZE> packs[] = {results};
      peak = fmaxf(peak, finite_peak(packs));
    });
  });
  return peak;
}

inline void transform_image(const Arguments& args, int exponent) {
  for_own_tiles<input::VEC_SIZE>(args, args.input_tiles, [&](int row, int column) {
    if (column >= args.input.layout.columns()) return;
    input::InputTile tile;
    input::load_window(input::InputWindow(args.input.grid, row), image + column - first_channel(args),
                       image_strides(args), column < args.input.layout.channels, tile);
    input::transform_into_v(args.input, tile, exponent, row, 0, column);
  });
}

extern "C" __global__ void __launch_bounds__(THREAD_LIMIT, RESIDENT_BLOCKS)
#if __CUDA_ARCH__ >= 900
    __cluster_dims__(CLUSTER, 1, 1)
#endif
        winograd_between(const __grid_constant__ Arguments args) {
  const PeakExchange<1> peaks;
  await_previous_kernel();
  const float peak = block_row_peak(fill_image(args));
  __syncthreads();  // the image is whole
  transform_image(args, exponent_for_peak(peaks.largest(peak)));
}
