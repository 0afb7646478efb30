// V = Bᵀ x down the rows of an image, with one scale for each sample. The struct mirrors nodes/winograd/row_input.py.
//
// A thread takes a run of RUN_TILES tiles, one above the other, so that it loads and prepares their common rows once.
#pragma once
#include "common/borders.cuh"
#include "common/fused.cuh"
#include "common/guarded.cuh"
#include "common/guessed_scale.cuh"

namespace input {
#include "winograd/winograd_input.cuh"
}

struct Arguments {
  input::Arguments input;
  Scales scales;
  // A sample's runs are numbered (slow place, slow chunk, fast place, fast chunk), and places (plane, run, column).
  Divider scope_blocks, fast_chunks, fast_places, slow_chunks, columns, plane_runs, phases;
  unsigned sample_runs, block_runs;
};

constexpr int TILE_ROWS = input::SOURCE, TILE_STEP = input::MatrixH::TILE_STEP * input::MatrixW::TILE_STEP;
constexpr int RUN_ROWS = (RUN_TILES - 1) * TILE_STEP + TILE_ROWS;
using Chunk = Pack<Source, VEC_SIZE>;

// Zeros unless it is `wanted`, and beyond x's last channel.
inline Chunk load_chunk(const input::Arguments& args, const Point& point, int channel, bool wanted) {
  const Source* address = input::address_of(args, point) + channel * args.x_strides.channel;
  Chunk chunk = {};
  if constexpr (LOADS_CHUNKS) {
    if (wanted & channel < args.layout.channels) chunk = Chunk::load(address);
  } else {
    constexpr int PER_WORD = 4 / sizeof(Source);
#pragma unroll
    for (int element = 0; element < VEC_SIZE; ++element, address += args.x_strides.channel)
      chunk.words[element / PER_WORD] |= load_bits_if(wanted & channel + element < args.layout.channels, address)
                                         << 16 * (element % PER_WORD);
  }
  return chunk;
}

// Bit i of `present` is set where chunk i is not padding.
template <int COUNT>
inline void prepare(const input::Arguments& args, unsigned sample, int channel, unsigned present,
                    Chunk (&chunks)[COUNT]) {
  if constexpr (HAS_PROLOGUE)
    if (channel < args.layout.channels)
      input::apply_prologue(args.prologue, sample, channel, chunks, [&](int index) { return present >> index & 1; });
}

// Where a run lies, in x and in V.
struct RunPlace {
  Point top;
  int channel, first_tile, row;
  unsigned present = 0;  // a bit for each of its rows that is not padding

  RunPlace() = default;

  RunPlace(const Arguments& args, unsigned sample, unsigned number) {
    const input::TileGrid& grid = args.input.grid;
    const int fast_chunk = args.fast_chunks.take(number), fast_place = args.fast_places.take(number);
    channel = (args.slow_chunks.take(number) * args.fast_chunks.divisor + fast_chunk) * VEC_SIZE;
    number = number * args.fast_places.divisor + fast_place;
    const int column = args.columns.take(number);
    unsigned round = args.plane_runs.take(number);
    // With a dilation, the tiles of as many phases alternate.
    const int step = args.phases.divisor, phase = args.phases.take(round);
    const bool exists = number < grid.tiles[0];
    first_tile = exists ? round * RUN_TILES * step + phase : grid.tiles[DOWN];
    row = ((sample * grid.tiles[0] + number) * grid.tiles[DOWN] + first_tile) * grid.tiles[ACROSS] + column;
    top = Point(sample, number, 0, 0);
    top.at[DOWN] = round * RUN_TILES * TILE_STEP * step + phase - grid.shift[DOWN];
    top.at[ACROSS] = column - grid.shift[ACROSS];
    const bool has_column = exists & unsigned(top.at[ACROSS]) < grid.size[ACROSS];
#pragma unroll
    for (int index = 0; index < RUN_ROWS; ++index)
      present |= (has_column & unsigned(top.at[DOWN] + index * step) < grid.size[DOWN]) << index;
  }
};

// Of a channels-first x each warp loads one chunk at 32 places, as narrower loads cannot keep memory busy. The threads
// then exchange runs, so that four neighbours store four neighbouring chunks.
class Exchange {
 public:
  static unsigned loaded_run() { return threadIdx.x % WARP * WARPS + threadIdx.x / WARP; }

  static void hand_over(Chunk (&rows)[RUN_ROWS]) {
    __shared__ Chunk runs[RUN_ROWS][THREAD_LIMIT];
    __syncthreads();  // the last round's have been read
#pragma unroll
    for (int index = 0; index < RUN_ROWS; ++index) runs[index][slot(loaded_run())] = rows[index];
    __syncthreads();
#pragma unroll
    for (int index = 0; index < RUN_ROWS; ++index) rows[index] = runs[index][slot(threadIdx.x)];
  }

 private:
  static constexpr int WARPS = THREAD_LIMIT / WARP;
  static_assert(WARPS == 4);

  // Eight neighbouring threads reach all the banks, either way.
  static unsigned slot(unsigned run) { return run ^ run / 8 % 4; }
};

class Run {
 public:
  // The block's runs start at `first`.
  void load(const Arguments& args, unsigned sample, unsigned first) {
    place_ = RunPlace(args, sample, first + threadIdx.x);
    RunPlace loaded = EXCHANGES_RUNS ? RunPlace(args, sample, first + Exchange::loaded_run()) : place_;
#pragma unroll
    for (int index = 0; index < RUN_ROWS; ++index, loaded.top.at[DOWN] += args.phases.divisor)
      rows_[index] = load_chunk(args.input, loaded.top, loaded.channel, loaded.present >> index & 1);
  }

  // Returns the finite peak.
  float store(const Arguments& args, unsigned sample, int exponent) {
    const input::TileGrid& grid = args.input.grid;
    if constexpr (EXCHANGES_RUNS) Exchange::hand_over(rows_);
    prepare(args.input, sample, place_.channel, place_.present, rows_);
#pragma unroll
    for (int tile = 0; tile < RUN_TILES; ++tile) {
      const int later = tile * args.phases.divisor;
      if (place_.first_tile + later >= grid.tiles[DOWN]) break;
      input::InputTile window;
#pragma unroll
      for (int index = 0; index < TILE_ROWS; ++index) window[index] = rows_[tile * TILE_STEP + index];
      float values[VEC_SIZE][TILE_ROWS];
      input::transform_vector(window, power_of_two(exponent), values);
      const input::DomainLayout& layout = args.input.layout;
      input::store_operand<LOW_PART>(
          args.input.v + layout.offset(place_.row + later * grid.tiles[ACROSS], place_.channel), layout, values);
    }
    return finite_peak(rows_);
  }

 private:
  Chunk rows_[RUN_ROWS];
  RunPlace place_;
};

// Blocks run from the end to the start. The end of x is likeliest to be in L2, and the start of V is read first.
// Of a channels-first x they take rounds in turn, so that those which run together read long pieces of each row.
class Share {
 public:
  unsigned scope = gridDim.x - 1 - blockIdx.x;
  const unsigned block;

  explicit Share(const Arguments& args)
      : block(args.scope_blocks.take(scope)),
        args_(args),
        first_(block * (EXCHANGES_RUNS ? THREAD_LIMIT : args.block_runs)) {}

  float probe(unsigned place) const {
    const input::Arguments& input = args_.input;
    const unsigned chunks = ceil_div(input.layout.channels, VEC_SIZE), width = input.grid.size[2];
    unsigned number = __umulhi(place, chunks * width * input.grid.size[1] * input.grid.size[0]);
    const int channel = number % chunks * VEC_SIZE, column = (number /= chunks) % width;
    number /= width;
    const Point point(scope, number / input.grid.size[1], number % input.grid.size[1], column);
    Chunk probed[] = {load_chunk(input, point, channel, true)};
    prepare(input, scope, channel, 1, probed);
    return finite_peak(probed);
  }

  void load_round() { run_.load(args_, scope, first_); }

  float finish(int exponent) {
    const unsigned end = EXCHANGES_RUNS ? args_.sample_runs : min((block + 1) * args_.block_runs, args_.sample_runs);
    float peak = 0.0f;
    while (true) {
      peak = fmaxf(peak, run_.store(args_, scope, exponent));
      if ((first_ += THREAD_LIMIT * (EXCHANGES_RUNS ? args_.scope_blocks.divisor : 1)) >= end) return peak;
      load_round();
    }
  }

 private:
  const Arguments& args_;
  unsigned first_;
  Run run_;
};
