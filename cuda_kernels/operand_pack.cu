// A tensor of any strides and type as an operand of implicit GEMM: channels-last, each group padded to whole
// chunks of 8 channels, in a 16-bit type; scaled, and split into high and low halves, where the constants say.
#include "indexing.cuh"
#include "peak.cuh"
#include "scaling.cuh"

constexpr int CHUNK = 8;

struct Arguments {
  const Source* source;
  Operand* packed;
  int* exponents;
  const float* peaks;
  TensorStrides strides;
  Divider extents[3];
  // A sample's chunks are numbered (slow chunk, point, fast chunk): reads and writes both fill their sectors.
  Divider sample_blocks, fast_chunks, points, group_chunks;
  int channels, groups, peaks_per_sample, peak_stride;
};
static_assert(sizeof(Arguments) == ARGUMENT_BYTES, "differs from nodes/operand_pack.py");

inline int sample_exponent(const Arguments& args, unsigned sample) {
  float peak = 0.0f;
  for (int part = threadIdx.x % WARP; part < args.peaks_per_sample; part += WARP)
    peak = fmaxf(peak, args.peaks[int64(sample) * args.peak_stride + part]);
  return exponent_for_peak(warp_peak(peak));
}

extern "C" __global__ void __launch_bounds__(THREAD_LIMIT) operand_pack(const __grid_constant__ Arguments args) {
  unsigned sample = blockIdx.x;
  const unsigned first = args.sample_blocks.take(sample) * CHUNKS_PER_THREAD * blockDim.x + threadIdx.x;
  const int group_length = args.group_chunks.divisor * CHUNK * (SPLIT ? 2 : 1);

  Pack<Source, LANES> values[CHUNKS_PER_THREAD][CHUNK / LANES] = {};
  int64 targets[CHUNKS_PER_THREAD];
#pragma unroll
  for (int index = 0; index < CHUNKS_PER_THREAD; ++index) {
    unsigned rest = first + index * blockDim.x;
    const int fast_chunk = args.fast_chunks.take(rest), point = args.points.take(rest);
    unsigned group = rest * args.fast_chunks.divisor + fast_chunk;
    const int channel = args.group_chunks.take(group) * CHUNK;
    const bool exists = group < args.groups;
    targets[index] =
        exists ? ((int64(sample) * args.points.divisor + point) * args.groups + group) * group_length + channel
               : NOWHERE;
    const Source* source = args.source + sample * args.strides.outer + Point(point, args.extents).offset(args.strides) +
                           (group * args.channels + channel) * args.strides.channel;
#pragma unroll
    for (int part = 0; part < CHUNK / LANES; ++part, source += LANES * args.strides.channel)
      if (exists & channel + part * LANES < args.channels) values[index][part] = Pack<Source, LANES>::load(source);
  }

  const int exponent = SCALED ? sample_exponent(args, sample) : 0;
  if (SCALED && first == 0) args.exponents[sample] = exponent;
#pragma unroll
  for (int index = 0; index < CHUNKS_PER_THREAD; ++index) {
    if (targets[index] == NOWHERE) continue;
    float chunk[CHUNK];
#pragma unroll
    for (int lane = 0; lane < CHUNK; ++lane)
      chunk[lane] = values[index][lane / LANES][lane % LANES] * power_of_two(exponent);
    const auto high = Pack<Operand, CHUNK>::rounded(chunk);
    high.store(args.packed + targets[index]);
    if constexpr (SPLIT) {
#pragma unroll
      for (int lane = 0; lane < CHUNK; ++lane) chunk[lane] -= high[lane];
      Pack<Operand, CHUNK>::rounded(chunk).store(args.packed + targets[index] + group_length / 2);
    }
  }
}
