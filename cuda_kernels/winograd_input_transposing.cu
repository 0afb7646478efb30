// V = Bᵀ x B for a channels-first x.
//
// A block takes a few tiles and one word of channels for each lane of a warp. It reads with lanes along
// the image's rows, turns the data in shared memory, and writes with a warp per tile and lanes along channels.
#include "winograd_input.cuh"

constexpr int BLOCK_TILES = THREAD_LIMIT / WARP;
constexpr int SLOTS = BLOCK_TILES * SOURCE;
constexpr int SLOT_ROUNDS = ceil_div(SLOTS, WARP);
constexpr int WORDS_PER_WARP = WARP / BLOCK_TILES;
static_assert(sizeof(Pack<Source, LANES>) == 4, "a lane's channels fill one bank of shared memory");

// One spare word to a slot keeps both the writes down a column and the reads along a row free of conflicts.
using StagedTiles = unsigned[SLOTS][WARP + 1];

inline void stage_channels(const Arguments& args, const int64 (&offsets)[SLOTS], int block_column, StagedTiles& staged) {
  const int lane = threadIdx.x, first_word = threadIdx.y * WORDS_PER_WARP;
  // Padding channels read channel 0 and are masked afterwards, which costs less than a test at each load.
  const Source* channels[WORDS_PER_WARP][LANES];
  unsigned masks[WORDS_PER_WARP] = {};
#pragma unroll
  for (int word = 0; word < WORDS_PER_WARP; ++word)
#pragma unroll
    for (int half = 0; half < LANES; ++half) {
      const int channel = args.layout.channel_of(block_column + (first_word + word) * LANES + half);
      channels[word][half] = args.x + max(channel, 0) * args.x_strides.channel;
      if (channel >= 0) masks[word] |= LANES == 1 ? ~0u : 0xffffu << 16 * half;
    }

  // All loads come before the first store, so that they are in flight together.
  unsigned bits[SLOT_ROUNDS][WORDS_PER_WARP][LANES] = {};
#pragma unroll
  for (int round = 0; round < SLOT_ROUNDS; ++round) {
    const int slot = round * WARP + lane;
    const int64 offset = SLOTS % WARP == 0 || slot < SLOTS ? offsets[slot] : NOWHERE;
#pragma unroll
    for (int word = 0; word < WORDS_PER_WARP; ++word)
#pragma unroll
      for (int half = 0; half < LANES; ++half)
        if (offset != NOWHERE) bits[round][word][half] = Pack<Source, 1>::load(channels[word][half] + offset).words[0];
  }
#pragma unroll
  for (int round = 0; round < SLOT_ROUNDS; ++round) {
    const int slot = round * WARP + lane;
    if (SLOTS % WARP != 0 && slot >= SLOTS) break;
#pragma unroll
    for (int word = 0; word < WORDS_PER_WARP; ++word) {
      const unsigned(&halves)[LANES] = bits[round][word];
      staged[slot][first_word + word] = masks[word] & (LANES == 1 ? halves[0] : __byte_perm(halves[0], halves[LANES - 1], 0x5410));
    }
  }
}

inline float sample_peak(const Arguments& args, int sample) {
  const float* peaks = args.sample_peaks + int64(sample) * args.peaks_per_sample;
  float peak = 0.0f;
#pragma unroll
  for (int first = 0; first < MOST_PEAKS; first += WARP)
    peak = fmaxf(peak, peaks[min(first + int(threadIdx.x), args.peaks_per_sample - 1)]);
  return peak;
}

extern "C" __global__ void __launch_bounds__(THREAD_LIMIT)
    winograd_input_transposing(const __grid_constant__ Arguments args) {
  __shared__ int64 offsets[SLOTS];
  __shared__ StagedTiles staged;
  const unsigned column_blocks = ceil_div(args.layout.columns(), WARP * LANES);
  const int lane = threadIdx.x, row = blockIdx.x / column_blocks * BLOCK_TILES + threadIdx.y;
  const int block_column = blockIdx.x % column_blocks * WARP * LANES;

  const InputWindow window(args.grid, min(row, args.grid.tile_count - 1));
  const float peak = SCALED ? sample_peak(args, window.sample) : 0.0f;
  for (int position = lane; position < SOURCE; position += WARP)
    offsets[InputWindow::slot<BLOCK_TILES>(threadIdx.y, position)] =
        window.holds(position) ? window.offset(position, args.x_strides) : NOWHERE;
  __syncthreads();
  stage_channels(args, offsets, block_column, staged);
  __syncthreads();

  const int exponent = SCALED ? exponent_for_peak(warp_peak(peak)) : 0;
  const int column = block_column + lane * LANES;
  if (row >= args.grid.tile_count || column >= args.layout.columns()) return;
  InputTile tile;
#pragma unroll
  for (int position = 0; position < SOURCE; ++position)
    tile[position].words[0] = staged[InputWindow::slot<BLOCK_TILES>(threadIdx.y, position)][lane];
  transform_into_v(args, tile, exponent, row, column);
}
