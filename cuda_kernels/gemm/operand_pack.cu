// Packs an operand in one pass. A scale is guessed from a few values, and operand_repair.cu checks the guess.
#include "common/early_start.cuh"
#include "gemm/operand_pack.cuh"

extern "C" __global__ void __launch_bounds__(THREAD_LIMIT) operand_pack(const __grid_constant__ Arguments args) {
  await_previous_kernel();
  Share share(args);
  if constexpr (SCALED) {
    store_at_guessed_scale(args.scales, share);
  } else {
    share.load_round();
    share.finish(0);
  }
}
