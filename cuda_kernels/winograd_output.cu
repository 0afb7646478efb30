// y = Aᵀ M A and the epilogue, for a y of any strides, at its best channels-last.
#include "winograd_output.cuh"

extern "C" __global__ void __launch_bounds__(WARP* BLOCK_TILES)
    winograd_output(const __grid_constant__ Arguments args) {
  const Place place(args);
  const int channel = args.layout.channel_of(place.column);
  if (place.row >= args.grid.tile_count || channel < 0) return;
  const OutputWindow window(args.grid, place.row);

  // Read first: the compiler may not move these loads above stores to y, which could alias them.
  Pack<Result, LANES> residuals[TARGET] = {};
  if constexpr (HAS_RESIDUAL)
    window.for_each(args.residual + channel * args.residual_strides.channel, args.residual_strides,
                    [&](int position, const Result* address, bool inside) {
                      if (inside) residuals[position] = Pack<Result, LANES>::load(address);
                    });

  float values[LANES][TARGET];
  transform_from_m(args, place, values);

  window.for_each(args.y + channel * args.y_strides.channel, args.y_strides,
                  [&](int position, Result* address, bool inside) {
                    float lanes[LANES];
#pragma unroll
                    for (int lane = 0; lane < LANES; ++lane)
                      lanes[lane] = finish(args, values[lane][position], residuals[position][lane]);
                    const auto result = Pack<Result, LANES>::rounded(lanes);
                    if (inside) result.store(address);
                  });
}
