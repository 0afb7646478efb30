// Transforms x's rows in one pass. The scale is guessed, and winograd_rows_repair.cu checks the guess.
#include "common/early_start.cuh"
#include "winograd/winograd_rows_input.cuh"

extern "C" __global__ void __launch_bounds__(THREAD_LIMIT, RESIDENT_BLOCKS)
    winograd_rows_input(const __grid_constant__ Arguments args) {
  await_previous_kernel();
  Share share(args);
  store_at_guessed_scale(args.scales, share);
}
