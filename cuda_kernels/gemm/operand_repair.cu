// Settles each scope's scale from its true peak, and packs the scope again if operand_pack.cu guessed too high.
#include "common/early_start.cuh"
#include "gemm/operand_pack.cuh"

extern "C" __global__ void __launch_bounds__(THREAD_LIMIT) operand_repair(const __grid_constant__ Arguments args) {
  await_previous_kernel();
  Share share(args);
  repair_guessed_scale(args.scales, share);
}
