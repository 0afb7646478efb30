// V = Bᵀ x B for an x of any strides, at its best channels-last.
//
// A row of the block takes one tile with all its channels, VEC_SIZE to a thread. So it finds the tile's
// scale from values already in registers, and range scaling needs no pass of its own over x,
// unless several windows must share a scale. Where such a block would fill its multiprocessor, a cluster shares the
// tile.
#include "common/early_start.cuh"
#include "winograd/peak_exchange.cuh"
#include "winograd/winograd_input.cuh"

constexpr bool IS_MAPPED = UPSAMPLES || HAS_ENDS || has_border(0) || has_border(1) || has_border(2);

inline void load_tile(const Arguments& args, const InputWindow& window, int column, InputTile& tile) {
  const int channel = args.layout.channel_of(column);
  const int64 offset = channel * args.x_strides.channel;
  if constexpr (IS_MAPPED) {
#pragma unroll
    for (int position = 0; position < SOURCE; ++position) {
      tile[position] = {};
      if (window.holds(position) & channel >= 0)
        tile[position] = Pack<Source, VEC_SIZE>::load(address_of(args, window.point(position)) + offset);
    }
  } else {
    load_window(window, args.x + offset, args.x_strides, channel >= 0, tile);
  }
  if constexpr (HAS_PROLOGUE)
    if (channel >= 0)
      apply_prologue(args.prologue, window.sample, channel, tile, [&](int position) { return window.holds(position); });
}

// The peak of the columns that other blocks take, where a tile has more than one block can hold.
inline float peak_of_other_columns(const Arguments& args, const InputWindow& window, int own_column) {
  const int block_columns = blockDim.x * VEC_SIZE;
  float peak = 0.0f;
#pragma unroll 1
  for (int column = own_column % block_columns; column < args.layout.columns(); column += block_columns) {
    if (column == own_column) continue;
    InputTile tile;
    load_tile(args, window, column, tile);
    peak = fmaxf(peak, finite_peak(tile));
  }
  return peak;
}

extern "C" __global__ void __launch_bounds__(THREAD_LIMIT)
#if __CUDA_ARCH__ >= 900
    __cluster_dims__(CLUSTER, 1, 1)
#endif
        winograd_input(const __grid_constant__ Arguments args) {
  const PeakExchange<1> peaks;
  await_previous_kernel();
  const unsigned column_blocks = WHOLE_TILES ? CLUSTER : ceil_div(args.layout.columns(), blockDim.x * VEC_SIZE);
  const TileAssignment assigned(args, blockDim.y, column_blocks, blockDim.x * VEC_SIZE);
  const int column = assigned.block_column + threadIdx.x * VEC_SIZE;
  const InputWindow window = window_at(args, assigned);

  float peak = 0.0f;
  if constexpr (SCANNED)
    peak = sample_peak(args, window.sample);
  else if constexpr (SCALED && !WHOLE_TILES)
    peak = peak_of_other_columns(args, window, column);
  InputTile tile;
  load_tile(args, window, column, tile);
  if constexpr (SCALED)
    peak = SCANNED ? warp_peak(peak) : peaks.largest(block_row_peak(fmaxf(peak, finite_peak(tile))));
  if (assigned.row < args.grid.tile_count && column < args.layout.columns())
    transform_into_v(args, tile, exponent_for_peak(peak), assigned.row, assigned.piece, column);
}
