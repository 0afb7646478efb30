// The least of the tiles' exponents, which is that of the tile with the largest values. One block takes them all.
#include "common/early_start.cuh"
#include "common/pack.cuh"

struct Arguments {
  const int* exponents;
  int* least;
  int count;
};

extern "C" __global__ void __launch_bounds__(WARP* WARP) least_exponent(const __grid_constant__ Arguments args) {
  await_previous_kernel();
  __shared__ int of_warps[WARP];
  int least = LARGEST_EXPONENT;
#pragma unroll 4
  for (int index = threadIdx.x; index < args.count; index += WARP * WARP) least = min(least, args.exponents[index]);
  least = __reduce_min_sync(WHOLE_WARP, least);
  if (threadIdx.x % WARP == 0) of_warps[threadIdx.x / WARP] = least;
  __syncthreads();
  least = __reduce_min_sync(WHOLE_WARP, of_warps[threadIdx.x % WARP]);
  if (threadIdx.x == 0) *args.least = least;
}
