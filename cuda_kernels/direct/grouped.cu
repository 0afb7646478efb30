// A convolution of small groups on the tensor cores, for images in either memory order.
//
// A block copies a patch, a tile of x with its halo, for 8 output channels to each warp. A warp keeps those channels'
// filters in registers; groups of fewer channels are merged, with zeros between their weights. It passes down the
// patch, and each row that it loads serves all the filter's rows. The sums leave through shared memory, to fill whole
// sectors.
#include "common/early_start.cuh"
#include "direct/runs.cuh"
#include "direct/words.cuh"

struct Arguments {
  const Source* x;
  const Source* w;  // dense and channels-last
  Writer writer;
  TensorStrides x_strides, y_strides;
  Divider slabs, sample_tiles[3];
  int x_size[2], y_size[2], padding[2], channels;
};

constexpr int THREADS = WARPS * WARP, SLAB = 8 * WARPS, POINTS = TILE_H * TILE_W;
// A warp's input channels are a bundle. A filter's row is a run of chunks, of which a product takes two.
constexpr int BUNDLE = GROUP > 8 ? GROUP : 8, PER_CHUNK = 4 * PER_WORD, TAP_CHUNKS = BUNDLE / PER_CHUNK;
constexpr int ROW_CHUNKS = TAPS_W * TAP_CHUNKS, SLAB_CHUNKS = SLAB / PER_CHUNK;
// A product takes 16 points of a row, or 8 of two rows that lie ROWS apart.
constexpr int STRIPS = ceil_div(TILE_W, 16), ROWS = TILE_W == 8 ? TILE_H / 2 : TILE_H;
constexpr int SECOND_ROW = TILE_W == 8 ? ROWS : 0, SECOND_COLUMN = TILE_W == 8 ? 0 : 8;
// A channels-first x is loaded RUN points at a time, and so from SKEW points before the patch.
constexpr int PATCH_H = (TILE_H - 1) * STRIDE_H + TAPS_H;
constexpr int PATCH_W = ceil_div(SKEW + (TILE_W - 1) * STRIDE_W + TAPS_W, RUN) * RUN;

// Points a stride apart are loaded together, and so lie an odd number of chunks apart, in different banks.
constexpr int SPARE_CHUNKS = 1 - STRIDE_W * SLAB_CHUNKS % 2;
constexpr int column_chunk(unsigned column) { return column * SLAB_CHUNKS + column / STRIDE_W * SPARE_CHUNKS; }

// The lengths keep a warp's accesses in different banks.
union Shared {
  Chunk patch[PATCH_H][column_chunk(PATCH_W)];
  alignas(16) float by_point[POINTS][SLAB / 16 * 16 + 8];
  alignas(16) float by_channel[SLAB][POINTS + 4];

  Chunk* at(unsigned point) { return &patch[point / PATCH_W][column_chunk(point % PATCH_W)]; }
  float& sum(int point, int channel) { return RESULT_BY_POINT ? by_point[point][channel] : by_channel[channel][point]; }
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

using Filter = Words<ROW_CHUNKS>[TAPS_H];
using Sums = float[STRIPS][ROWS][4];

inline int warp_channel() { return threadIdx.x / WARP * 8; }

struct Tile {
  Point first;
  int channel;

  explicit Tile(const Arguments& args) {
    unsigned rest = blockIdx.x;
    // Blocks that run together take neighbouring bytes.
    if constexpr (SOURCE_BY_POINT) channel = args.slabs.take(rest) * SLAB;
    first = Point(rest, args.sample_tiles);
    if constexpr (!SOURCE_BY_POINT) channel = args.slabs.take(first.sample) * SLAB;
    first.at[1] *= TILE_H, first.at[2] *= TILE_W;
  }

  // Of a point of the patch, at the first channel. Returns whether x has that point.
  bool find(const Arguments& args, unsigned point, const Source*& source) const {
    const Point at(first.sample, 0, first.at[1] * STRIDE_H - args.padding[0] + point / PATCH_W,
                   first.at[2] * STRIDE_W - args.padding[1] - SKEW + point % PATCH_W);
    source = args.x + at.offset(args.x_strides);
    return unsigned(at.at[1]) < args.x_size[0] & unsigned(at.at[2]) < args.x_size[1];
  }
};

inline void copy_patch(const Arguments& args, const Tile& tile, Shared& shared) {
  const int chunk = threadIdx.x % SLAB_CHUNKS, channel = tile.channel + chunk * PER_CHUNK;
#pragma unroll
  for (int first = 0; first < PATCH_H * PATCH_W; first += THREADS / SLAB_CHUNKS) {
    const int point = first + threadIdx.x / SLAB_CHUNKS;
    if (first + THREADS / SLAB_CHUNKS > PATCH_H * PATCH_W && point >= PATCH_H * PATCH_W) break;
    const Source* source;
    const bool inside = tile.find(args, point, source) & channel < args.channels;
    copy_async<false>(__cvta_generic_to_shared(shared.at(point) + chunk),
                      reinterpret_cast<const Chunk*>(source + channel), inside);
  }
  close_copy_group();
}

// Each warp loads its own 8 channels, with lanes along the rows.
inline void gather_patch(const Arguments& args, const Tile& tile, Shared& shared) {
  constexpr int ROUNDS = ceil_div(PATCH_H * PATCH_W, WARP * RUN),
                BATCH = ceil_div(ROUNDS, ceil_div(ROUNDS, MOST_ROUNDS));
  const int channel = tile.channel + warp_channel();
#pragma unroll 1
  for (int first = lane() * RUN; first < PATCH_H * PATCH_W; first += BATCH * WARP * RUN) {
    Pack<Source, RUN> runs[BATCH][8];
#pragma unroll
    for (int round = 0; round < BATCH; ++round) {
      const int point = first + round * WARP * RUN;
      const Source* source;
      const bool inside = tile.find(args, point, source) & point < PATCH_H * PATCH_W & channel < args.channels;
      source += channel * args.x_strides.channel;
#pragma unroll
      for (auto& run : runs[round]) run = load_pack_if<RUN>(inside, source), source += args.x_strides.channel;
    }
#pragma unroll
    for (int index = 0; index < BATCH * RUN * 8 / PER_CHUNK; ++index) {
      const int part = index % (8 / PER_CHUNK), along = index / (8 / PER_CHUNK) % RUN,
                round = index / (8 / PER_CHUNK) / RUN;
      Chunk chunk;
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const auto* own = runs[round] + part * PER_CHUNK + word * PER_WORD;
        const unsigned low = own[0].words[along / PER_WORD], high = own[PER_WORD - 1].words[along / PER_WORD];
        chunk.words[word] = PER_WORD == 1 ? low : __byte_perm(low, high, along % 2 ? 0x7632 : 0x5410);
      }
      if (const int point = first + round * WARP * RUN; point < PATCH_H * PATCH_W)
        shared.at(point + along)[warp_channel() / PER_CHUNK + part] = chunk;
    }
  }
}

// A lane has one output channel's weights for one word of each chunk.
inline void load_filter(const Arguments& args, int first_channel, Filter& filter) {
  const int output = lane() / 4, channel = first_channel + output;
#pragma unroll
  for (int part = 0; part < TAP_CHUNKS; ++part) {
    const int input = part * PER_CHUNK + lane() % 4 * PER_WORD;
    const bool exists = (GROUP >= 8 || input / GROUP == output / GROUP) & channel < args.channels;
    const Source* w = args.w + int64(channel) * TAPS_H * TAPS_W * GROUP + input % GROUP;
#pragma unroll
    for (int tap = 0; tap < TAPS_H * TAPS_W; ++tap)
      filter[tap / TAPS_W].set(tap % TAPS_W * TAP_CHUNKS + part,
                               rounded_word(load_pack_if<PER_WORD>(exists, w + tap * GROUP).words[0]));
  }
}

inline void multiply(const Shared& shared, const Filter& filter, Sums& sums) {
  const auto offset_of = [](int chunk) {
    return (column_chunk(SKEW + chunk / TAP_CHUNKS) + chunk % TAP_CHUNKS) * int(sizeof(Chunk));
  };
  const int second = lane() / 8 % 2, column = (second * SECOND_COLUMN + lane() % 8) * STRIDE_W;
  const unsigned own = __cvta_generic_to_shared(
      &shared.patch[second * SECOND_ROW * STRIDE_H][column_chunk(column) + warp_channel() / BUNDLE * TAP_CHUNKS]);
#pragma unroll
  for (int row = 0; row < (ROWS - 1) * STRIDE_H + TAPS_H; ++row)
#pragma unroll
    for (int step = 0; step < STRIPS * ceil_div(ROW_CHUNKS, 2); ++step) {
      const int strip = step % STRIPS, chunk = step / STRIPS * 2;
      const bool is_whole = chunk + 1 < ROW_CHUNKS;
      const unsigned address = own + lane() / 16 * (offset_of(chunk + 1) - offset_of(chunk)) + offset_of(chunk) +
                               row * sizeof(shared.patch[0]) + column_chunk(strip * 16 * STRIDE_W) * sizeof(Chunk);
      unsigned loaded[4] = {};
      if (is_whole)
        load_matrices<false>(loaded, address);
      else
        asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                     : "=r"(loaded[0]), "=r"(loaded[1])
                     : "r"(address));
      Words<4> left;
#pragma unroll
      for (int word = 0; word < 4; ++word) left.set(word, rounded_word(loaded[word]));
      for_each_part([&](int left_half, int right_half) {
#pragma unroll
        for (int tap = 0; tap < TAPS_H; ++tap) {
          const int taken = taker(row, tap, STRIDE_H, ROWS);
          const unsigned* right = filter[tap].halves[right_half] + chunk;
          if (taken >= 0 && is_whole) add_product(sums[strip][taken], left.halves[left_half], right);
          if (taken >= 0 && !is_whole) add_half_product(sums[strip][taken], left.halves[left_half], *right);
        }
      });
    }
}

inline void stage_sums(const Sums& sums, Shared& shared) {
#pragma unroll
  for (int index = 0; index < STRIPS * ROWS * 2; ++index) {
    const int second = index % 2, row = index / 2 % ROWS, strip = index / 2 / ROWS;
    const int point = (row + second * SECOND_ROW) * TILE_W + strip * 16 + second * SECOND_COLUMN + lane() / 4;
    const int channel = warp_channel() + lane() % 4 * 2;
    const float* pair = sums[strip][row] + 2 * second;
    if constexpr (RESULT_BY_POINT)
      Pack<float32, 2>::rounded({pair[0], pair[1]}).store(&shared.sum(point, channel));
    else
      shared.sum(point, channel) = pair[0], shared.sum(point, channel + 1) = pair[1];
  }
}

// Lanes lie along y's fastest axis. A batch's operands are all loaded before its stores, which loads cannot pass.
inline void store_sums(const Arguments& args, const Tile& tile, Shared& shared) {
  constexpr int VECTORS = SLAB / RESULT_VEC_SIZE, STEP = RESULT_BY_POINT ? THREADS / VECTORS : WARP * RESULT_RUN;
  constexpr int TURNS = RESULT_BY_POINT ? 1 : 8, STORES = ceil_div(POINTS, STEP) * TURNS, BATCH = 8;
  const int own_point = RESULT_BY_POINT ? threadIdx.x / VECTORS : lane() * RESULT_RUN;
  const int own_channel = RESULT_BY_POINT ? threadIdx.x % VECTORS * RESULT_VEC_SIZE : warp_channel();
  const int channel = tile.channel + own_channel;
  if (channel >= args.channels) return;
  Epilogue::ByChannel<RESULT_VEC_SIZE> by_channel[TURNS];
  args.writer.load_by_channel<RESULT_VEC_SIZE>(channel, by_channel);
#pragma unroll
  for (int first = 0; first < STORES; first += BATCH) {
    ResultRun results[BATCH];
    Point points[BATCH];
    bool inside[BATCH];
#pragma unroll
    for (int index = 0; index < BATCH && first + index < STORES; ++index) {
      const int turn = (first + index) % TURNS, start = (first + index) / TURNS * STEP;
      const bool exists = start + STEP <= POINTS || start + own_point < POINTS;
      const unsigned point = exists ? start + own_point : 0;
      const int h = tile.first.at[1] + point / TILE_W, w = tile.first.at[2] + point % TILE_W;
      inside[index] = exists & h < args.y_size[0] & w < args.y_size[1];
      points[index] = Point(tile.first.sample, 0, h, w);
      const auto sums = Pack<float32, RESULT_RUN * RESULT_VEC_SIZE>::load(&shared.sum(point, own_channel + turn));
      results[index] = finished_run(args.writer.epilogue, inside[index] ? points[index] : tile.first, channel + turn,
                                    by_channel[turn], [&](int along, int across) { return sums[along + across]; });
    }
#pragma unroll
    for (int index = 0; index < BATCH && first + index < STORES; ++index) {
      const int64 offset =
          points[index].offset(args.y_strides) + (channel + (first + index) % TURNS) * args.y_strides.channel;
      store_words_if(inside[index], args.writer.result + offset, results[index].words);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) grouped(const __grid_constant__ Arguments args) {
  await_previous_kernel();
  extern __shared__ Chunk memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Tile tile(args);
  if constexpr (COPIES_CHUNKS)
    copy_patch(args, tile, shared);
  else
    gather_patch(args, tile, shared);
  Filter filter;
  load_filter(args, tile.channel + warp_channel(), filter);
  wait_for_copy_groups<0>();
  __syncthreads();
  Sums sums = {};
  multiply(shared, filter, sums);
  __syncthreads();
  stage_sums(sums, shared);
  __syncthreads();
  store_sums(args, tile, shared);
}
