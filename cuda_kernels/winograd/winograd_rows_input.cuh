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
  // A sample's runs are numbered (plane, run, slow column, slow chunk, fast column, fast chunk).
  Divider scope_blocks, fast_chunks, fast_columns, slow_chunks, slow_columns, plane_runs, phases;
  unsigned sample_runs, block_runs;
};

constexpr int TILE_ROWS = input::MatrixH::COLUMNS, TILE_STEP = input::MatrixH::TILE_STEP;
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

class Run {
 public:
  void load(const Arguments& args, unsigned sample, unsigned number) {
    const input::TileGrid& grid = args.input.grid;
    const int fast_chunk = args.fast_chunks.take(number), fast_column = args.fast_columns.take(number);
    channel_ = (args.slow_chunks.take(number) * args.fast_chunks.divisor + fast_chunk) * VEC_SIZE;
    const int column = args.slow_columns.take(number) * args.fast_columns.divisor + fast_column;
    unsigned round = args.plane_runs.take(number);
    // With a dilation, the tiles of as many phases alternate.
    const int step = args.phases.divisor, phase = args.phases.take(round);
    const bool exists = number < grid.tiles[0] & column < grid.tiles[2];
    first_tile_ = exists ? round * RUN_TILES * step + phase : grid.tiles[1];
    row_ = ((sample * grid.tiles[0] + number) * grid.tiles[1] + first_tile_) * grid.tiles[2] + column;

    Point point(sample, number, round * RUN_TILES * TILE_STEP * step + phase - grid.shift[1], column - grid.shift[2]);
    present_ = 0;
#pragma unroll
    for (int index = 0; index < RUN_ROWS; ++index, point.at[1] += step) {
      const bool inside = exists & unsigned(point.at[1]) < grid.size[1] & unsigned(point.at[2]) < grid.size[2];
      rows_[index] = load_chunk(args.input, point, channel_, inside);
      present_ |= inside << index;
    }
  }

  // Returns the finite peak.
  float store(const Arguments& args, unsigned sample, int exponent) {
    const input::TileGrid& grid = args.input.grid;
    prepare(args.input, sample, channel_, present_, rows_);
#pragma unroll
    for (int tile = 0; tile < RUN_TILES; ++tile) {
      const int later = tile * args.phases.divisor;
      if (first_tile_ + later >= grid.tiles[1]) break;
      input::InputTile window;
#pragma unroll
      for (int index = 0; index < TILE_ROWS; ++index) window[index] = rows_[tile * TILE_STEP + index];
      float values[VEC_SIZE][TILE_ROWS];
      input::transform_vector(window, power_of_two(exponent), values);
      const input::DomainLayout& layout = args.input.layout;
      input::store_operand<LOW_PART>(args.input.v + layout.offset(row_ + later * grid.tiles[2], channel_), layout,
                                     values);
    }
    return finite_peak(rows_);
  }

 private:
  Chunk rows_[RUN_ROWS];
  int channel_, first_tile_, row_;
  unsigned present_;
};

// Blocks run from the end to the start. The end of x is likeliest to be in L2, and the start of V is read first.
class Share {
 public:
  unsigned scope = gridDim.x - 1 - blockIdx.x;
  const unsigned block;

  explicit Share(const Arguments& args)
      : block(args.scope_blocks.take(scope)), args_(args), first_(block * args.block_runs) {}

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

  void load_round() { run_.load(args_, scope, first_ + threadIdx.x); }

  float finish(int exponent) {
    const unsigned end = min((block + 1) * args_.block_runs, args_.sample_runs);
    float peak = 0.0f;
    while (true) {
      peak = fmaxf(peak, run_.store(args_, scope, exponent));
      if ((first_ += THREAD_LIMIT) >= end) return peak;
      load_round();
    }
  }

 private:
  const Arguments& args_;
  unsigned first_;
  Run run_;
};
