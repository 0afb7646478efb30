// F(4, 3) down the rows of an image: the GEMMs of all six positions, with the output transform in the registers.
//
// V's rows are tiles, and its padding is stored. So the taps along the width and the depth are shifts of the rows, and
// those along the width share one copy. Each position's M is summed whole, two at a time:
//
//   M1 and M2, at the points ±a, are parked.   M3 and M4, at ±b, join them in all four outputs.
//   y1 and y2 are then complete, and parked.   M0 and M5 are added to y0 and y3, the only outputs that they reach.
#include "hopper/hopper_main_loop.cuh"

// A segment is a sample, or all of them where the depth has no taps. The struct mirrors nodes/hopper/winograd_rows.py.
struct Arguments {
  TensorMap left, right;
  Destination destination;
  Divider column_blocks, row_blocks, width, tile_rows, planes, phases;
  float weights[4][2];  // of the near and the far pair in each output, with the scales of what is parked
  int y_size[2];        // (H, W)
  int depth_taps, first_depth_shift, depth_shift, width_shift;  // shifts count rows of V
  int segments, terms, columns, left_bytes;
  int skipped_rows;  // of V, after each `width` of the GEMM's: its padding, where no consumer's rows would span that
  unsigned rows, tiles;
};
static_assert(ROW_TILES == 1 && CLUSTER == 1);

constexpr int position_at(int order) { return order < 4 ? order + 1 : order == 4 ? 0 : 5; }

inline int row_in_v(const Arguments& args, unsigned row) {
  unsigned image_rows = row;
  args.width.take(image_rows);
  return row + image_rows * args.skipped_rows;
}

inline void copy_tile(const Arguments& args, Tile tile, Stages& stages) {
  const int low_term = args.depth_taps * STAGE_TAPS * args.terms;
  const int first_row = row_in_v(args, tile.first_row) + args.first_depth_shift;
#pragma unroll 1
  for (int order = 0; order < 6; ++order)
#pragma unroll 1
    for (int d = 0; d < args.depth_taps; ++d)
#pragma unroll 1
      for (int term = 0; term < args.terms; term += STAGE_TERMS) {
        const Slot slot = stages.fill(HALVES * (args.left_bytes + STAGE_TAPS * COPIED_COLUMN_BYTES));
#pragma unroll
        for (int half = 0; half < HALVES; ++half) {
          const unsigned target = slot.address + half * HALF_BYTES;
          args.left.copy(target, slot.landed, half * args.terms + term, first_row + d * args.depth_shift,
                         position_at(order) * args.segments + tile.gemm);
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

// M1 ± M2, which the even and the odd outputs take.
inline void park_near_pair(const Sums& first, const Sums& second, Parked (&near)[2]) {
  constexpr float SCALE = 1.0f / (1 << NEAR_BITS);
#pragma unroll
  for (int pair = 0; pair < BLOCK_COLUMNS / 4; ++pair) {
    const float m1[] = {first[2 * pair] * SCALE, first[2 * pair + 1] * SCALE}, *m2 = second + 2 * pair;
    near[0].put(pair, {m1[0] + m2[0] * SCALE, m1[1] + m2[1] * SCALE});
    near[1].put(pair, {m1[0] - m2[0] * SCALE, m1[1] - m2[1] * SCALE});
  }
}

// From M3 and M4 to the starts of y0 and y3. What is parked becomes y1 and y2.
inline void join_far_pair(const Arguments& args, Sums& first, Sums& second, Parked (&parked)[2]) {
#pragma unroll
  for (int pair = 0; pair < BLOCK_COLUMNS / 4; ++pair) {
    float y[4][2];
#pragma unroll
    for (int element = 0; element < 2; ++element) {
      const int index = 2 * pair + element;
      const float far[] = {first[index] + second[index], first[index] - second[index]};
#pragma unroll
      for (int output = 0; output < 4; ++output)
        y[output][element] =
            args.weights[output][0] * parked[output % 2][index] + args.weights[output][1] * far[output % 2];
      first[index] = y[0][element], second[index] = y[3][element];
    }
    parked[0].put(pair, y[1]);
    parked[1].put(pair, y[2]);
  }
}

// One of this thread's two tiles.
struct TilePlace {
  Point top;
  bool exists;

  TilePlace(const Arguments& args, const Tile& tile, int row) {
    unsigned rest = tile.first_row + row;
    exists = rest < args.rows;
    top.at[2] = args.width.take(rest);
    unsigned round = args.tile_rows.take(rest);
    const int phase = args.phases.take(round);
    top.at[1] = 4 * round * args.phases.divisor + phase;
    top.at[0] = args.planes.take(rest);
    top.sample = rest + tile.gemm;
    exists &= top.at[2] < args.y_size[1];
  }
};

inline void find_outputs(const Arguments& args, const Tile& tile, int consumer, int output, Row (&rows)[2]) {
#pragma unroll
  for (int index = 0; index < 2; ++index) {
    TilePlace place(args, tile, 64 * consumer + own_first_row() + 8 * index);
    place.top.at[1] += output * args.phases.divisor;
    if (place.exists & place.top.at[1] < args.y_size[0]) rows[index] = Row(args.destination, place.top);
  }
}

template <int UPPER, int LOWER, class Indexed>
inline void store_outputs(const Arguments& args, const Tile& tile, int consumer, const Indexed& upper,
                          const Indexed& lower, int later_sets, float gain, WarpMoments& moments) {
  const int columns = args.columns - tile.first_column;
  Stored results[2];
  unsigned samples[4];
#pragma unroll
  for (int index = 0; index < 2; ++index) {
    Row rows[2];
    find_outputs(args, tile, consumer, index ? LOWER : UPPER, rows);
    results[index] = store_sums(args.destination, index ? lower : upper, later_sets + (index == 0 | GATHERS_MOMENTS),
                                rows, tile.first_column, columns, gain);
    samples[2 * index] = rows[0].sample, samples[2 * index + 1] = rows[1].sample;
  }
  moments.add(results, samples, tile.first_column, columns);
}

inline void compute_tile(const Arguments& args, Tile tile, int consumer, Stages& stages, WarpMoments& moments) {
  const int own_line = row_in_v(args, tile.first_row + 64 * consumer) - row_in_v(args, tile.first_row);
  Sums first[1] = {}, second[1] = {};
  Parked parked[2];
  sum_pair(args, stages, own_line, false, first, second);
  park_near_pair(first[0], second[0], parked);
  sum_pair(args, stages, own_line, false, first, second);
  join_far_pair(args, first[0], second[0], parked);
  if constexpr (Epilogue::POINT_OPERANDS > 0)
#pragma unroll 1
    for (int output = 0; output < 4; ++output) {
      Row rows[2];
      find_outputs(args, tile, consumer, output, rows);
      prefetch_operands(args.destination, rows, tile.first_column, args.columns - tile.first_column);
    }
  sum_pair(args, stages, own_line, true, first, second);

  store_outputs<0, 3>(args, tile, consumer, first[0], second[0], SPLIT ? 2 : 1, 1.0f, moments);
  store_outputs<1, 2>(args, tile, consumer, parked[0], parked[1], 0, 1 << MIDDLE_BITS, moments);
}

HOPPER_KERNEL winograd_rows(const __grid_constant__ Arguments args) { run_gemm(args); }
