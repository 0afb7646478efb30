// What the two output transforms share: all but the way a tile leaves the registers.
// A block takes BLOCK_TILES tiles, a warp to each, and LANES channels for each lane of a warp.
#pragma once
#include "activation.cuh"
#include "winograd.cuh"

struct Arguments {
  const Product* m;
  Result* y;
  const Bias* bias;
  const Result* residual;
  const int* tile_exponents;
  const int* channel_exponents;
  float *means, *variances, *counts, *peaks;
  TensorStrides y_strides, residual_strides;
  DomainLayout layout;
  TileGrid grid;
  ActivationParameters after_bias, after_residual;
  unsigned tiles_per_sample, exponents_per_sample;
};
static_assert(sizeof(Arguments) == ARGUMENT_BYTES, "differs from nodes/winograd_output.py");

using OutputWindow = Window<MatrixD::ROWS, MatrixH::ROWS, MatrixW::ROWS>;

struct Place {
  unsigned column_blocks, part;
  int row, block_column, column;

  explicit Place(const Arguments& args) {
    // Columns run fastest, so that blocks which run together read whole rows of M.
    column_blocks = ceil_div(args.layout.columns(), WARP * LANES);
    part = blockIdx.x / column_blocks;
    row = part * BLOCK_TILES + threadIdx.y;
    block_column = blockIdx.x % column_blocks * WARP * LANES;
    column = block_column + threadIdx.x * LANES;
    if constexpr (GATHERS_MOMENTS) {  // a block then keeps to one sample
      const unsigned parts = ceil_div(args.tiles_per_sample, BLOCK_TILES),
                     tile = part % parts * BLOCK_TILES + threadIdx.y;
      row = tile < args.tiles_per_sample ? part / parts * args.tiles_per_sample + tile : args.grid.tile_count;
    }
  }
};

// Aᵀ M A for LANES columns of one row, at its true scale, with the bias and the activation after it.
inline void transform_from_m(const Arguments& args, int row, int column, float (&values)[LANES][TARGET]) {
  Pack<Product, LANES> tile[SOURCE];
  const Product* address = args.m + args.layout.offset(row, column);
#pragma unroll
  for (int position = 0; position < SOURCE; ++position, address += args.layout.position_stride)
    tile[position] = Pack<Product, LANES>::load(address);

  const int scale_row = SCALED_BY_SAMPLE ? row / args.tiles_per_sample * args.exponents_per_sample : row;
  int exponents[LANES] = {};
  float biases[LANES] = {};
#pragma unroll
  for (int lane = 0; lane < LANES; ++lane) {
    if constexpr (SCALED)
      exponents[lane] = RANGE_BITS - args.tile_exponents[scale_row] - args.channel_exponents[column + lane];
    if constexpr (HAS_BIAS) biases[lane] = load_value(args.bias + max(args.layout.channel_of(column + lane), 0));
  }

  transform_lanes(tile, 1.0f, values);
#pragma unroll
  for (int lane = 0; lane < LANES; ++lane) {
    // Two factors, since the whole one may lie outside float's range when the result does not.
    const float first = power_of_two(exponents[lane] / 2), second = power_of_two(exponents[lane] - exponents[lane] / 2);
#pragma unroll
    for (float& value : values[lane])
      value = activate<AFTER_BIAS>(fmaf(value * first, second, biases[lane]), args.after_bias);
  }
}

inline float finish(const Arguments& args, float value, float residual) {
  return activate<AFTER_RESIDUAL>(HAS_RESIDUAL ? value + residual : value, args.after_residual);
}

// Call visit(position, address in y, results) on each position of a tile that exists, for LANES columns that do.
template <class Visit> inline void finish_tile(const Arguments& args, int row, int column, Visit visit) {
  const int channel = args.layout.channel_of(column);
  const OutputWindow window(args.grid, row);

  // Read first: the compiler may not move these loads above stores to y, which could alias them.
  Pack<Result, LANES> residuals[TARGET] = {};
  if constexpr (HAS_RESIDUAL)
    window.for_each(args.residual + channel * args.residual_strides.channel, args.residual_strides,
                    [&](int position, const Result* address, bool inside) {
                      if (inside) residuals[position] = Pack<Result, LANES>::load(address);
                    });

  float values[LANES][TARGET];
  transform_from_m(args, row, column, values);

  window.for_each(args.y + channel * args.y_strides.channel, args.y_strides,
                  [&](int position, Result* address, bool inside) {
                    float lanes[LANES];
#pragma unroll
                    for (int lane = 0; lane < LANES; ++lane)
                      lanes[lane] = finish(args, values[lane][position], residuals[position][lane]);
                    const auto results = Pack<Result, LANES>::rounded(lanes);
                    if (inside) visit(position, address, results);
                  });
}
