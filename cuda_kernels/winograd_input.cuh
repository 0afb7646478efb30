// What the two input transforms share: all but the way a tile gets into registers.
#pragma once
#include "peak.cuh"
#include "winograd.cuh"

struct Arguments {
  const Source* x;
  Operand* v;
  int* tile_exponents;
  const float* sample_peaks;
  TensorStrides x_strides;
  DomainLayout layout;
  TileGrid grid;
  Pieces pieces;
  int peaks_per_sample, peaks_stride, chunk_rows, samples;
};
static_assert(sizeof(Arguments) == ARGUMENT_BYTES, "differs from nodes/winograd_input.py");

static_assert(SCANNED || !SCALED || !(PIECED || CHUNKED), "what one sum runs over must share a scale");

using InputWindow = Window<MatrixD::COLUMNS, MatrixH::COLUMNS, MatrixW::COLUMNS>;
using InputTile = Pack<Source, LANES>[SOURCE];

// A block takes a few tiles, one piece and `block_columns` columns. Pieces run fastest: they read much the same x.
struct Place {
  int row, piece, block_column;

  Place(const Arguments& args, unsigned block_rows, unsigned column_blocks, unsigned block_columns) {
    const unsigned block = blockIdx.x / args.pieces.total();
    piece = blockIdx.x % args.pieces.total();
    row = block / column_blocks * block_rows + threadIdx.y;
    block_column = block % column_blocks * block_columns;
  }
};

// Rows past the end repeat the last tile, as they must still reach the barriers.
inline InputWindow window_at(const Arguments& args, const Place& place) {
  InputWindow window(args.grid, min(place.row, args.grid.tile_count - 1));
#pragma unroll
  for (int axis = FIRST_AXIS; axis < 3; ++axis) window.move(axis, args.pieces.first_tap(place.piece, axis));
  if (CHUNKED && window.sample >= args.samples) window.move_outside();
  return window;
}

// A lane's share of the sample's peaks.
inline float sample_peak(const Arguments& args, int sample) {
  const float* peaks = args.sample_peaks + int64(sample) * args.peaks_stride;
  float peak = 0.0f;
#pragma unroll
  for (int first = 0; first < MOST_PEAKS; first += WARP)
    peak = fmaxf(peak, peaks[min(first + int(threadIdx.x % WARP), args.peaks_per_sample - 1)]);
  return peak;
}

// Write LANES columns of one row of V. The thread with the row's first column records its scale.
inline void transform_into_v(const Arguments& args, const InputTile& tile, int exponent, const Place& place,
                             int column) {
  float values[LANES][TARGET];
  transform_lanes(tile, SCALED ? power_of_two(exponent) : 1.0f, values);
  Operand* address = args.v + args.layout.offset(place.row, column) + place.piece * args.layout.padded_channels;
  // Each earlier chunk has two more parts.
  if constexpr (CHUNKED && SPLIT) address += unsigned(place.row) / args.chunk_rows * 2 * args.layout.part_stride;
  store_operand<LOW_PART>(address, args.layout, values);
  if (SCALED && column == 0 && place.piece == 0) args.tile_exponents[place.row] = exponent;
}
