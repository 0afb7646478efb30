// Settles each sample's scale, and transforms the sample again if winograd_rows_input.cu guessed too high.
#include "common/early_start.cuh"
#include "winograd/winograd_rows_input.cuh"

extern "C" __global__ void __launch_bounds__(THREAD_LIMIT, RESIDENT_BLOCKS)
    winograd_rows_repair(const __grid_constant__ Arguments args) {
  await_previous_kernel();
  Share share(args);
  repair_guessed_scale(args.scales, share);
}
