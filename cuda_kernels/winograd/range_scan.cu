// The largest finite magnitude in each part of each sample. A block takes one part.
#include "common/early_start.cuh"
#include "common/peak.cuh"

// A sample may lie in several tensors, as a dense run in each.
struct Run {
  const Source* data;
  int64 sample_stride, first_pack;
};

struct Arguments {
  Run runs[3];
  float* peaks;
  int64 sample_packs, part_packs;
  int first_part, parts;
};

inline const Source* address_of(const Arguments& args, unsigned sample, int64 pack) {
  const Source* address = nullptr;
#pragma unroll
  for (int index = 0; index < RUNS; ++index) {
    const Run& run = args.runs[index];
    if (index == 0 || pack >= run.first_pack)
      address = run.data + sample * run.sample_stride + (pack - run.first_pack) * VEC_SIZE;
  }
  return address;
}

extern "C" __global__ void __launch_bounds__(THREAD_LIMIT) range_scan(const __grid_constant__ Arguments args) {
  await_previous_kernel();
  const unsigned part = args.first_part + blockIdx.x;
  const int64 start = part % args.parts * args.part_packs, end = min(start + args.part_packs, args.sample_packs);

  float peak = 0.0f;
  for (int64 first = start + threadIdx.x; first < end; first += LOADS_IN_FLIGHT * blockDim.x) {
    Pack<Source, VEC_SIZE> packs[LOADS_IN_FLIGHT] = {};
#pragma unroll
    for (int load = 0; load < LOADS_IN_FLIGHT; ++load) {
      const int64 index = first + load * blockDim.x;
      if (index < end) packs[load] = Pack<Source, VEC_SIZE>::load(address_of(args, part / args.parts, index));
    }
    peak = fmaxf(peak, finite_peak(packs));
  }
  peak = block_row_peak(peak);
  if (threadIdx.x == 0) args.peaks[part] = peak;
}
