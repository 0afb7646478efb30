// What the Winograd transforms share: where tiles lie, how the matrices apply, and how V and U are stored.
// The constants declare a matrix for each axis: its shape, and apply(), which multiplies by all but its GAIN.
// The structs mirror those in nodes/winograd/stage.py.
// It has no include guard, as winograd_between.cu takes it once for each of its transforms.
#include "common/indexing.cuh"
#include "common/pack.cuh"
#include "common/scaling.cuh"

// A tile goes into the transform with SOURCE values, and comes out with TARGET.
constexpr int SOURCE = MatrixD::COLUMNS * MatrixH::COLUMNS * MatrixW::COLUMNS;
constexpr int TARGET = MatrixD::ROWS * MatrixH::ROWS * MatrixW::ROWS;

// V, U or M. A column counts over the groups' padded channels, and offset() finds it in the first piece.
struct DomainLayout {
  int64 position_stride, group_stride, row_stride, part_stride;
  int groups, channels, padded_channels;

  int columns() const { return groups * padded_channels; }

  int group_of(int column) const { return GROUPED ? unsigned(column) / padded_channels : 0; }

  // The tensor's channel, or -1 for padding and past the end.
  int channel_of(int column) const {
    const int group = group_of(column), within = column - group * padded_channels;
    return group < groups && within < channels ? group * channels + within : -1;
  }

  int64 offset(int row, int column) const {
    const int group = group_of(column);
    return group * group_stride + row * row_stride + (column - group * padded_channels);
  }
};

// The tiles of one launch, laid over x (shifted by the padding) or over y.
struct TileGrid {
  int first_tile, tile_count, tiles[3], dilation[3], shift[3], size[3];

  int step(int axis) const { return DILATED ? dilation[axis] : 1; }
};

// The pieces that a filter is cut into, each of the matrices' TAPS. They count from the filter's end.
// Along the width, all but the last end in PIECE_OVERLAP zeros, where the next one starts.
struct Pieces {
  int counts[3], steps[3], filter_size[3];

  unsigned total() const { return PIECED ? counts[0] * counts[1] * counts[2] : 1; }

  int first_tap(unsigned piece, int axis) const {
    if (!PIECED || axis < FIRST_AXIS) return 0;
    const int taps = axis == 2 ? MatrixW::TAPS - PIECE_OVERLAP : axis == 1 ? MatrixH::TAPS : MatrixD::TAPS;
    return (counts[axis] - 1 - piece / steps[axis] % counts[axis]) * taps;
  }
};

// One piece of a filter in w or dw. Its taps count row-major.
class FilterPiece {
 public:
  FilterPiece(const Pieces& pieces, unsigned piece)
      : pieces_(pieces), first_{pieces.first_tap(piece, 0), pieces.first_tap(piece, 1), pieces.first_tap(piece, 2)} {}

  // The last piece along an axis may reach past the filter.
  bool holds(int tap) const {
    const bool is_own =
        tap % MatrixW::TAPS < MatrixW::TAPS - PIECE_OVERLAP || first_[2] + MatrixW::TAPS >= pieces_.filter_size[2];
    return !PIECED || is_own & inside(tap, 0) & inside(tap, 1) & inside(tap, 2);
  }

  int64 offset(int tap, const TensorStrides& strides) const {
    int64 sum = 0;
#pragma unroll
    for (int axis = FIRST_AXIS; axis < 3; ++axis) sum += coordinate(tap, axis) * strides.space[axis];
    return sum;
  }

 private:
  int coordinate(int tap, int axis) const {
    constexpr int H = MatrixH::TAPS, W = MatrixW::TAPS;
    return first_[axis] + (axis == 2 ? tap % W : axis == 1 ? tap / W % H : tap / (W * H));
  }

  bool inside(int tap, int axis) const { return coordinate(tap, axis) < pieces_.filter_size[axis]; }

  const Pieces& pieces_;
  int first_[3];
};

// One tile's window of D × H × W elements in x or y. Positions count row-major.
template <int D, int H, int W> class Window {
 public:
  int sample;

  Window(const TileGrid& grid, int row) : grid_(grid) {
    const int tile_step[3] = {MatrixD::TILE_STEP, MatrixH::TILE_STEP, MatrixW::TILE_STEP};
    unsigned rest = grid.first_tile + row;
#pragma unroll
    for (int axis = 2; axis >= FIRST_AXIS; --axis) {
      const unsigned tile = rest % grid.tiles[axis], step = grid.step(axis);
      rest /= grid.tiles[axis];
      origin_[axis] = tile / step * step * tile_step[axis] + tile % step - grid.shift[axis];
    }
    sample = rest;
  }

  void move(int axis, int steps) { origin_[axis] += steps * grid_.step(axis); }

  // Past the end of the width, so that it holds padding alone.
  void move_outside() { origin_[2] = grid_.size[2]; }

  // Call visit(position, cursor, inside) on each element, padding included. advance(cursor, axis, steps) moves a cursor
  // on from the first. Stepping takes far fewer instructions than indexing.
  template <class Cursor, class Advance, class Visit> void walk(Cursor plane, Advance advance, Visit visit) const {
#pragma unroll
    for (int d = 0; d < D; ++d, advance(plane, 0, grid_.step(0))) {
      Cursor row = plane;
#pragma unroll
      for (int h = 0; h < H; ++h, advance(row, 1, grid_.step(1))) {
        Cursor element = row;
#pragma unroll
        for (int w = 0; w < W; ++w, advance(element, 2, grid_.step(2)))
          visit((d * H + h) * W + w, element, inside(0, d) & inside(1, h) & inside(2, w));
      }
    }
  }

  // The same with addresses. `channel` points at the channel's first element in sample 0.
  template <class T, class Visit> void for_each(T* channel, const TensorStrides& strides, Visit visit) const {
    const auto advance = [&](T*& address, int axis, int steps) { address += steps * strides.space[axis]; };
    walk(channel + offset(0, strides), advance, visit);
  }

  Point point(int position) const {
    Point point(sample, 0, 0, 0);
#pragma unroll
    for (int axis = FIRST_AXIS; axis < 3; ++axis) point.at[axis] = coordinate(axis, index(position, axis));
    return point;
  }

  bool holds(int position) const {
    return inside(0, index(position, 0)) & inside(1, index(position, 1)) & inside(2, index(position, 2));
  }

  int64 offset(int position, const TensorStrides& strides) const { return point(position).offset(strides); }

  // Transposing kernels order a block's runs of elements as (row of the window, tile, run): neighbouring tiles' rows
  // are neighbours in a channels-first tensor, so a warp's accesses coalesce. In a NARROW image, so are whole tiles.
  template <int TILES, bool NARROW, int RUN = 1> static int slot(int tile, unsigned position) {
    constexpr int LINE = NARROW ? D * H * W : W;
    return (position / LINE * TILES + tile) * (LINE / RUN) + position % LINE / RUN;
  }

 private:
  static int index(int position, int axis) {
    return axis == 2 ? position % W : axis == 1 ? position / W % H : position / (W * H);
  }

  int coordinate(int axis, int index) const { return origin_[axis] + index * grid_.step(axis); }

  bool inside(int axis, int index) const {
    return axis < FIRST_AXIS || unsigned(coordinate(axis, index)) < grid_.size[axis];
  }

  const TileGrid& grid_;
  int origin_[3];
};

// Along the middle axis of in[OUTER][COLUMNS][INNER].
template <class Matrix, int OUTER, int INNER>
inline void apply_matrix(const float (&in)[OUTER * Matrix::COLUMNS * INNER],
                         float (&out)[OUTER * Matrix::ROWS * INNER]) {
#pragma unroll
  for (int line = 0; line < OUTER * INNER; ++line) {
    const int outer = line / INNER, inner = line % INNER;
    float source[Matrix::COLUMNS], target[Matrix::ROWS];
#pragma unroll
    for (int index = 0; index < Matrix::COLUMNS; ++index)
      source[index] = in[(outer * Matrix::COLUMNS + index) * INNER + inner];
    Matrix::apply(source, target);
#pragma unroll
    for (int index = 0; index < Matrix::ROWS; ++index)
      out[(outer * Matrix::ROWS + index) * INNER + inner] = target[index];
  }
}

inline void transform(const float (&source)[SOURCE], float (&target)[TARGET]) {
  float along_w[MatrixD::COLUMNS * MatrixH::COLUMNS * MatrixW::ROWS];
  float along_h[MatrixD::COLUMNS * MatrixH::ROWS * MatrixW::ROWS];
  apply_matrix<MatrixW, MatrixD::COLUMNS * MatrixH::COLUMNS, 1>(source, along_w);
  apply_matrix<MatrixH, MatrixD::COLUMNS, MatrixW::ROWS>(along_w, along_h);
  apply_matrix<MatrixD, 1, MatrixH::ROWS * MatrixW::ROWS>(along_h, target);
}

// Transform each channel of a tile, multiplied by `scale`.
template <class T>
inline void transform_vector(const Pack<T, VEC_SIZE> (&tile)[SOURCE], float scale, float (&target)[VEC_SIZE][TARGET]) {
  scale *= MatrixD::GAIN * MatrixH::GAIN * MatrixW::GAIN;
#pragma unroll
  for (int element = 0; element < VEC_SIZE; ++element) {
    float source[SOURCE];
#pragma unroll
    for (int position = 0; position < SOURCE; ++position) source[position] = tile[position][element] * scale;
    transform(source, target[element]);
  }
}

// Store a transformed tile in V or U. In the split domain part LOW takes the low halves.
template <int LOW, class Operand>
inline void store_operand(Operand* address, const DomainLayout& layout, const float (&values)[VEC_SIZE][TARGET]) {
#pragma unroll
  for (int position = 0; position < TARGET; ++position, address += layout.position_stride) {
    float lanes[VEC_SIZE];
#pragma unroll
    for (int element = 0; element < VEC_SIZE; ++element) lanes[element] = values[element][position];
    const auto high = Pack<Operand, VEC_SIZE>::rounded(lanes);
    if constexpr (SPLIT) {
#pragma unroll
      for (int element = 0; element < VEC_SIZE; ++element) lanes[element] -= high[element];
      const auto low = Pack<Operand, VEC_SIZE>::rounded(lanes);
#pragma unroll
      for (int part = 0; part < PARTS; ++part)
        store_words(address + part * layout.part_stride, (part == LOW ? low : high).words);
    } else {
      store_words(address, high.words);
    }
  }
}
