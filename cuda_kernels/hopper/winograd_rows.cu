// F(m, r) down the rows of an image: the GEMMs of all its positions, with the output transform in the registers.
//
// V's rows are tiles, and its padding is stored. So the taps along the width and the depth are shifts of the rows, and
// those along the width share one copy. So do the pieces of a 1-D filter. Each position's M is summed whole, two at
// a time, and then mixed into the OUTPUTS sets of sums: see graphconv/numerics/winograd/mixing.py. The constants
// declare each step as a Mix, and the output_gain() of each set.
#include "hopper/hopper_main_loop.cuh"

// A segment is a sample, or all of them where the depth has no taps. The struct mirrors nodes/hopper/winograd_rows.py.
struct Arguments {
  TensorMap left, right;
  Destination destination;
  Divider column_blocks, row_blocks, width, tile_rows, planes, phases;
  int y_size[2];                                                // down and across
  int depth_taps, first_depth_shift, depth_shift, width_shift;  // shifts count rows of V
  int segments, terms, columns, left_bytes;
  int skipped_rows;  // of V, after each `width` of the GEMM's: its padding, where no consumer's rows would span that
  unsigned rows, tiles;
};
static_assert(ROW_TILES == 1 && COLUMN_SHARERS == 1);

// The positions are at 0 if their number is even, at pairs of points, and at ∞. The pairs are summed first.
constexpr int PAIRS = (POSITIONS - 1) / 2, LAST = OUTPUTS - 1;
constexpr bool HAS_ZERO = POSITIONS % 2 == 0;
constexpr int position_at(int order) {
  return order < 2 * PAIRS ? order + HAS_ZERO : order == POSITIONS - 1 ? order : 0;
}

inline int row_in_v(const Arguments& args, unsigned row) {
  unsigned image_rows = row;
  args.width.take(image_rows);
  return row + image_rows * args.skipped_rows;
}

inline void copy_tile(const Arguments& args, Tile tile, Stages& stages) {
  const int low_term = args.depth_taps * STAGE_TAPS * args.terms;
  const int skipped = others_rows(args);
  const int first_row = row_in_v(args, tile.first_row) + args.first_depth_shift + skipped;
#pragma unroll 1
  for (int order = 0; order < POSITIONS; ++order)
#pragma unroll 1
    for (int d = 0; d < args.depth_taps; ++d)
#pragma unroll 1
      for (int term = 0; term < args.terms; term += STAGE_TERMS) {
        const Slot slot = stages.fill(HALVES * (ROW_SHARERS * args.left_bytes + STAGE_TAPS * COPIED_COLUMN_BYTES));
#pragma unroll
        for (int half = 0; half < HALVES; ++half) {
          const unsigned target = slot.address + half * HALF_BYTES;
          args.left.copy(target + skipped * LINE_BYTES, slot.landed, half * args.terms + term,
                         first_row + d * args.depth_shift, position_at(order) * args.segments + tile.gemm);
#pragma unroll
          for (int w = 0; w < STAGE_TAPS; ++w) {
            const int tap = (STAGE_TAPS - w) * args.depth_taps - 1 - d;  // U's taps count from the filter's end
            copy_columns(args.right, target + ROW_BYTES + w * COLUMN_BYTES, slot.landed,
                         half * low_term + tap * args.terms + term,
                         position_at(order) * args.columns + tile.first_column);
          }
        }
      }
}

// Of split operands the small products go first.
inline void multiply_tap(Sums (&sums)[1], unsigned rows, unsigned columns, bool adds) {
  if constexpr (SPLIT) {
    multiply(sums, rows + HALF_BYTES, columns, adds);
    multiply(sums, rows, columns + HALF_BYTES, true);
  }
  multiply(sums, rows, columns, SPLIT | adds);
}

// It leaves its last stage held, and its last products in flight.
inline void sum_position(const Arguments& args, Stages& stages, int own_line, bool adds, bool holds, Sums (&sums)[1]) {
  // Were there a way round this loop, the assembler would wait for each product.
  int left = args.depth_taps * args.terms;
#pragma unroll 1
  do {
    const unsigned stage = stages.take(), rows = stage + own_line * LINE_BYTES;
#pragma unroll
    for (int w = 0; w < STAGE_TAPS; ++w) {
      open_products();
      multiply_tap(sums, rows + w * args.width_shift * LINE_BYTES, stage + ROW_BYTES + w * COLUMN_BYTES, adds | w > 0);
      close_products();
      if (w == 0) wait_for_products<1>(), stages.release(holds);
    }
    adds = holds = true;
  } while ((left -= STAGE_TERMS) > 0);
}

inline void sum_pair(const Arguments& args, Stages& stages, int own_line, bool adds, Sums (&first)[1],
                     Sums (&second)[1]) {
  sum_position(args, stages, own_line, adds, false, first);
  sum_position(args, stages, own_line, adds, true, second);
  wait_for_sums(first);
  wait_for_sums(second);
  stages.release();
}

// Sums that wait while others are summed. In fp16 they leave room for twice the columns.
class Parked {
 public:
  void put(int pair, const float (&sums)[2]) {
    pairs_[pair] = Pair::rounded(sums);
    // Else the compiler could keep the sums themselves until they are read.
    for (unsigned& word : pairs_[pair].words) asm volatile("" : "+r"(word));
  }

  float operator[](int index) const { return pairs_[index / 2][index % 2]; }

 private:
  using Pair = Pack<Either<SPLIT, float32, float16>, 2>;

  Pair pairs_[BLOCK_COLUMNS / 4];
};

// Its first and last are never used, and take no registers.
using ParkedSets = Parked[OUTPUTS];

template <int PAIR> inline void mix(Sums& first, Sums& last, ParkedSets& parked) {
#pragma unroll
  for (int pair = 0; pair < BLOCK_COLUMNS / 4; ++pair) {
    float after[2][OUTPUTS];
#pragma unroll
    for (int element = 0; element < 2; ++element) {
      const int index = 2 * pair + element;
      float before[OUTPUTS];
      before[0] = first[index] + last[index], before[LAST] = first[index] - last[index];
#pragma unroll
      for (int set = 1; set < LAST; ++set) before[set] = parked[set][index];
      Mix<PAIR>::apply(before, after[element]);
      if constexpr (Mix<PAIR>::CARRIES) first[index] = after[element][0], last[index] = after[element][LAST];
    }
#pragma unroll
    for (int set = 1; set < LAST; ++set)
      if (Mix<PAIR>::PARKS >> set & 1) parked[set].put(pair, {after[0][set], after[1][set]});
  }
}

template <int PAIR = 0>
inline void sum_pairs(const Arguments& args, Stages& stages, int own_line, bool adds, Sums (&first)[1], Sums (&last)[1],
                      ParkedSets& parked) {
  sum_pair(args, stages, own_line, adds, first, last);
  mix<PAIR>(first[0], last[0], parked);
  if constexpr (PAIR + 1 < PAIRS) sum_pairs<PAIR + 1>(args, stages, own_line, Mix<PAIR>::CARRIES, first, last, parked);
}

// One of this thread's two tiles.
struct TilePlace {
  Point top;
  bool exists;

  TilePlace(const Arguments& args, const Tile& tile, int row) {
    unsigned rest = tile.first_row + row;
    exists = rest < args.rows;
    top.at[ACROSS] = args.width.take(rest);
    unsigned round = args.tile_rows.take(rest);
    const int phase = args.phases.take(round);
    top.at[DOWN] = OUTPUTS * round * args.phases.divisor + phase;
    top.at[0] = args.planes.take(rest);
    top.sample = rest + tile.gemm;
    exists &= top.at[ACROSS] < args.y_size[1];
  }
};

inline void find_outputs(const Arguments& args, const Tile& tile, int consumer, int output, Row (&rows)[2]) {
#pragma unroll
  for (int index = 0; index < 2; ++index) {
    TilePlace place(args, tile, 64 * consumer + own_first_row() + 8 * index);
    place.top.at[DOWN] += output * args.phases.divisor;
    if (place.exists & place.top.at[DOWN] < args.y_size[0]) rows[index] = Row(args.destination, place.top);
  }
}

// Stores the outputs `upper` and `lower`, or one alone, and then the parked ones between them.
template <int UPPER, int LOWER, class Indexed>
inline void store_outputs(const Arguments& args, const Tile& tile, int consumer, const Indexed& upper,
                          const Indexed& lower, const ParkedSets& parked, WarpMoments& moments) {
  constexpr int SETS = UPPER == LOWER ? 1 : 2, BETWEEN = LOWER - UPPER + 1 - SETS;
  constexpr int LATER_SETS = SPLIT ? BETWEEN : ceil_div(BETWEEN, 2);  // in registers, as sets of float32
  const int columns = args.columns - tile.first_column;
  Stored results[SETS];
  unsigned samples[2 * SETS];
#pragma unroll
  for (int index = 0; index < SETS; ++index) {
    Row rows[2];
    find_outputs(args, tile, consumer, index ? LOWER : UPPER, rows);
    results[index] = store_sums(args.destination, index ? lower : upper, LATER_SETS + (index == 0 | GATHERS_MOMENTS),
                                rows, tile.first_column, columns, output_gain(index ? LOWER : UPPER));
    samples[2 * index] = rows[0].sample, samples[2 * index + 1] = rows[1].sample;
  }
  moments.add(results, samples, tile.first_column, columns);
  if constexpr (BETWEEN > 0)
    store_outputs<UPPER + 1, LOWER - 1>(args, tile, consumer, parked[UPPER + 1], parked[LOWER - 1], parked, moments);
}

inline void compute_tile(const Arguments& args, Tile tile, int consumer, Stages& stages, WarpMoments& moments) {
  const int own_line = row_in_v(args, tile.first_row + 64 * consumer) - row_in_v(args, tile.first_row);
  Sums first[1] = {}, last[1] = {};
  ParkedSets parked;
  sum_pairs(args, stages, own_line, false, first, last, parked);
  if constexpr (Epilogue::POINT_OPERANDS > 0)
#pragma unroll 1
    for (int output = 0; output < OUTPUTS; ++output) {
      Row rows[2];
      find_outputs(args, tile, consumer, output, rows);
      prefetch_operands(args.destination, rows, tile.first_column, args.columns - tile.first_column);
    }
  if constexpr (HAS_ZERO) {
    sum_pair(args, stages, own_line, true, first, last);
  } else {
    wait_for_sums(first);  // else the compiler would hold on to what they are made of
    sum_position(args, stages, own_line, true, false, last);
    wait_for_sums(last);
    stages.release();
  }
  store_outputs<0, LAST>(args, tile, consumer, first[0], last[0], parked, moments);
}

HOPPER_KERNEL winograd_rows(const __grid_constant__ Arguments args) { run_gemm(args); }
