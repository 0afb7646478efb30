// V = Bᵀ x B for a channels-first x.
//
// A block takes a few tiles and VEC_SIZE channels for each lane of a warp. It reads with lanes along the image's rows,
// turns the data in shared memory, and writes with a warp per tile and lanes along channels. Unless x was scanned, a
// cluster holds all the channels of its tiles, and so finds their scales.
#include "common/early_start.cuh"
#include "common/guarded.cuh"
#include "common/tensor_cores.cuh"
#include "winograd/peak_exchange.cuh"
#include "winograd/winograd_input.cuh"

constexpr int BLOCK_TILES = THREAD_LIMIT / WARP, COLUMNS = WARP * VEC_SIZE;
constexpr int SLOTS = BLOCK_TILES * SOURCE;
constexpr int SLOT_ROUNDS = ceil_div(SLOTS, WARP);
constexpr int PER_WORD = 4 / sizeof(Source);
constexpr int LANE_WORDS = VEC_SIZE / PER_WORD;
constexpr int WORDS_PER_WARP = WARP * LANE_WORDS / BLOCK_TILES;
constexpr bool FINDS_SCALES = SCALED && !SCANNED;

// A lane's words lie a warp apart. One spare chunk to a slot keeps the writes free of bank conflicts.
constexpr int CHUNK_WORDS = 4, WORD_CHUNKS = WARP / CHUNK_WORDS;
using StagedTiles = Chunk[SLOTS][LANE_WORDS * WORD_CHUNKS + 1];

inline int slot_of(unsigned position) { return InputWindow::slot<BLOCK_TILES, NARROW>(threadIdx.y, position); }

// With CHANNEL_STEP, a warp's columns are neighbouring channels that far apart, or all padding. Its loads of one slot
// then share an address and a condition.
inline void stage_channels(const Arguments& args, const int64 (&offsets)[SLOTS], int block_column,
                           StagedTiles& staged) {
  constexpr int WARP_COLUMNS = WORDS_PER_WARP * PER_WORD;
  const unsigned lane = threadIdx.x, first_word = threadIdx.y * WORDS_PER_WARP;
  const Source* channels[WARP_COLUMNS];
  bool exists[WARP_COLUMNS];
#pragma unroll
  for (int column = 0; column < WARP_COLUMNS; ++column) {
    const int channel = args.layout.channel_of(block_column + first_word * PER_WORD + (CHANNEL_STEP ? 0 : column));
    channels[column] = args.x + channel * args.x_strides.channel;
    exists[column] = channel >= 0;
  }

  // All loads come before the first store, so that they are in flight together.
  unsigned bits[SLOT_ROUNDS][WARP_COLUMNS];
#pragma unroll
  for (int round = 0; round < SLOT_ROUNDS; ++round) {
    const int slot = round * WARP + lane;
    const int64 offset = SLOTS % WARP == 0 || slot < SLOTS ? offsets[slot] : NOWHERE;
#pragma unroll
    for (int column = 0; column < WARP_COLUMNS; ++column)
      bits[round][column] = load_bits_if(exists[column] & offset != NOWHERE,
                                         bytes_after(channels[column], offset) + int64(column) * CHANNEL_STEP);
  }
#pragma unroll
  for (int round = 0; round < SLOT_ROUNDS; ++round) {
    const int slot = round * WARP + lane;
    if (SLOTS % WARP != 0 && slot >= SLOTS) break;
#pragma unroll
    for (int index = 0; index < WORDS_PER_WARP / CHUNK_WORDS; ++index) {
      const int word = index % LANE_WORDS, first_lane = index / LANE_WORDS * CHUNK_WORDS;
      Chunk chunk;
#pragma unroll
      for (int each = 0; each < CHUNK_WORDS; ++each) {
        const unsigned* halves = bits[round] + ((first_lane + each) * LANE_WORDS + word) * PER_WORD;
        chunk.words[each] = PER_WORD == 1 ? halves[0] : __byte_perm(halves[0], halves[PER_WORD - 1], 0x5410);
      }
      staged[slot][word * WORD_CHUNKS + (first_word / LANE_WORDS + first_lane) / CHUNK_WORDS] = chunk;
    }
  }
}

// A matrix of 8 chunks in a row gives each lane its word, so one instruction reads four of a tile's.
inline void read_tile(const StagedTiles& staged, InputTile& tile) {
  constexpr int WORDS = SOURCE * LANE_WORDS;
#pragma unroll
  for (int first = 0; first < WORDS; first += 4) {
    const unsigned own = first + 4 <= WORDS ? first + threadIdx.x / 8 : min(first + threadIdx.x / 8, WORDS - 1u);
    const Chunk& chunk = staged[slot_of(own / LANE_WORDS)][own % LANE_WORDS * WORD_CHUNKS + threadIdx.x % 8];
    unsigned words[4];
    load_matrices<false>(words, __cvta_generic_to_shared(&chunk));
#pragma unroll
    for (int index = first; index < min(first + 4, WORDS); ++index)
      tile[index / LANE_WORDS].words[index % LANE_WORDS] = words[index - first];
  }
}

extern "C" __global__ void __launch_bounds__(THREAD_LIMIT, RESIDENT_BLOCKS)
#if __CUDA_ARCH__ >= 900
    __cluster_dims__(CLUSTER, 1, 1)
#endif
        winograd_input_transposing(const __grid_constant__ Arguments args) {
  const PeakExchange<BLOCK_TILES> peaks;
  await_previous_kernel();
  __shared__ int64 offsets[SLOTS];  // in bytes
  __shared__ StagedTiles staged;
  const TileAssignment assigned(args, BLOCK_TILES, FINDS_SCALES ? CLUSTER : ceil_div(args.layout.columns(), COLUMNS),
                                COLUMNS);

  const InputWindow window = window_at(args, assigned);
  float peak = SCALED && SCANNED ? sample_peak(args, window.sample) : 0.0f;
  for (int position = threadIdx.x; position < SOURCE; position += WARP)
    offsets[slot_of(position)] =
        window.holds(position) ? window.offset(position, args.x_strides) * int64(sizeof(Source)) : NOWHERE;
  __syncthreads();
  stage_channels(args, offsets, assigned.block_column, staged);
  __syncthreads();

  InputTile tile;
  read_tile(staged, tile);
  if constexpr (FINDS_SCALES) peak = finite_peak(tile);
  const int exponent = SCALED ? exponent_for_peak(peaks.largest(warp_peak(peak))) : 0;
  const int column = assigned.block_column + threadIdx.x * VEC_SIZE;
  if (assigned.row < args.grid.tile_count && column < args.layout.columns())
    transform_into_v(args, tile, exponent, assigned.row, assigned.piece, column);
}
