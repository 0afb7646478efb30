// What the two input transforms share: all but the way a tile gets into registers.
#pragma once
#include "common/borders.cuh"
#include "common/fused.cuh"
#include "common/peak.cuh"
#include "winograd/winograd.cuh"

// What is done to x as it is loaded. Its operands are the same throughout a sample's channel. Padding stays zero.
using Prologue = Fused<PrologueExpression>;

// The first or the last planes of x, where they lie in a tensor of their own.
struct End {
  const Source* data;
  int64 sample_stride, planes;
};

// The scales of the V that these tiles are multiplied with. `rows` of them share an exponent, one every `stride`.
struct Counterpart {
  const int *exponents, *least;
  unsigned rows, stride;

  // It gives all tiles' products the same scale. Those that it takes to zero are too small to count.
  float factor(unsigned row) const {
    const int exponent = *least - exponents[row / rows * stride];
    return exponent < -LARGEST_EXPONENT ? 0.0f : power_of_two(exponent);
  }
};

struct Arguments {
  const Source* x;
  Operand* v;
  int* tile_exponents;
  const float* sample_peaks;
  Counterpart counterpart;
  Prologue prologue;
  int doublings[3];                     // x is upsampled by these powers of two
  int border_before[3], inner_size[3];  // and then lies within its border
  End front, back;
  TensorStrides x_strides;
  DomainLayout layout;
  TileGrid grid;
  Pieces pieces;
  int peaks_per_sample, peaks_stride, chunk_rows, samples;
};

static_assert(SCANNED || !SCALED || !(PIECED || CHUNKED), "what one sum runs over must share a scale");

using InputWindow = Window<MatrixD::COLUMNS, MatrixH::COLUMNS, MatrixW::COLUMNS>;
using InputTile = Pack<Source, VEC_SIZE>[SOURCE];

// A block takes a few tiles, one piece and `block_columns` columns. Pieces run fastest: they read much the same x.
struct TileAssignment {
  int row, piece, block_column;

  TileAssignment(const Arguments& args, unsigned block_rows, unsigned column_blocks, unsigned block_columns) {
    const unsigned block = blockIdx.x / args.pieces.total();
    piece = blockIdx.x % args.pieces.total();
    row = block / column_blocks * block_rows + threadIdx.y;
    block_column = block % column_blocks * block_columns;
  }
};

// Rows past the end repeat the last tile, as they must still reach the barriers.
inline InputWindow window_at(const Arguments& args, const TileAssignment& assigned) {
  InputWindow window(args.grid, min(assigned.row, args.grid.tile_count - 1));
#pragma unroll
  for (int axis = FIRST_AXIS; axis < 3; ++axis) window.move(axis, args.pieces.first_tap(assigned.piece, axis));
  if (CHUNKED && window.sample >= args.samples) window.move_outside();
  return window;
}

// Of the first channel at a point of the tensor that the tiles cover.
inline const Source* address_of(const Arguments& args, Point point) {
#pragma unroll
  for (int axis = FIRST_AXIS; axis < 3; ++axis) {
    if (has_border(axis))
      point.at[axis] = beyond_border(axis, point.at[axis] - args.border_before[axis], args.inner_size[axis]);
    if (UPSAMPLES) point.at[axis] >>= args.doublings[axis];
  }
  const Source* first = args.x;
  TensorStrides strides = args.x_strides;
  const int first_back = args.inner_size[0] - args.back.planes;
  if (HAS_ENDS && point.at[0] < args.front.planes)
    first = args.front.data, strides.outer = args.front.sample_stride;
  else if (HAS_ENDS && point.at[0] >= first_back)
    first = args.back.data, strides.outer = args.back.sample_stride, point.at[0] -= first_back;
  return first + point.offset(strides);
}

// Values are rounded to x's type, as they would be on their way through memory. Unless holds(index), they are padding.
template <int COUNT, class Holds>
inline void apply_prologue(const Prologue& prologue, unsigned sample, int channel,
                           Pack<Source, VEC_SIZE> (&packs)[COUNT], Holds holds) {
  const auto by_sample = prologue.by_point<VEC_SIZE>(prologue.offsets_at(Point(sample, 0, 0, 0)), channel);
  const auto by_channel = prologue.by_channel<VEC_SIZE>(channel);
#pragma unroll
  for (int index = 0; index < COUNT; ++index) {
    float values[VEC_SIZE];
#pragma unroll
    for (int element = 0; element < VEC_SIZE; ++element) values[element] = packs[index][element];
    const auto results = prologue.apply<Source>(values, by_sample, by_channel);
#pragma unroll
    for (int word = 0; word < results.WORDS; ++word) packs[index].words[word] = holds(index) ? results.words[word] : 0;
  }
}

// `channel` points at the first element of sample 0, if it `exists`.
inline void load_window(const InputWindow& window, const Source* channel, const TensorStrides& strides, bool exists,
                        InputTile& tile) {
  window.for_each(channel, strides, [&](int position, const Source* address, bool inside) {
    tile[position] = {};
    if (inside & exists) tile[position] = Pack<Source, VEC_SIZE>::load(address);
  });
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

// Write VEC_SIZE columns of one row of V. The thread with the row's first column records its scale.
inline void transform_into_v(const Arguments& args, const InputTile& tile, int exponent, int row, int piece,
                             int column) {
  float values[VEC_SIZE][TARGET];
  float scale = SCALED ? power_of_two(exponent) : 1.0f;
  if constexpr (HAS_COUNTERPART) scale *= args.counterpart.factor(args.grid.first_tile + row);
  transform_vector(tile, scale, values);
  Operand* address = args.v + args.layout.offset(row, column) + piece * args.layout.padded_channels;
  // Each earlier chunk has two more parts.
  if constexpr (CHUNKED && SPLIT) address += unsigned(row) / args.chunk_rows * 2 * args.layout.part_stride;
  store_operand<LOW_PART>(address, args.layout, values);
  if (SCALED && column == 0 && piece == 0) args.tile_exponents[row] = exponent;
}
