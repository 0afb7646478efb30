// A stack of GEMMs on Hopper's tensor cores, whose left operand the copy engine may gather from windows.
// As implicit GEMM the stack runs over groups, rows are points, and terms (tap, channel). As Winograd's batched
// GEMM it runs over positions, rows are tiles, and there are taps only along an axis that is folded into the sum.
#include "hopper_store.cuh"

// Where an operand's next GEMM and its low halves lie, in the coordinates of its map.
struct OperandSteps {
  int gemm_outer, gemm_term, low_term;
};

struct Arguments {
  TensorMap left, right;
  Destination destination;
  int64 gemm_stride;  // of the result, beyond what its channels step
  OperandSteps left_steps, right_steps;
  Divider points[3], column_blocks, row_blocks;
  int taps[3], padding[3], dilation[3], stride[3];
  int tap_terms, stage_count, tap_pitch, gemm_channels;
  unsigned rows, columns, tiles;
};
static_assert(sizeof(Arguments) == ARGUMENT_BYTES, "differs from nodes/hopper_gemm.py");

// A stage holds the left operand's lines and then the right's; split operands have both again for their low halves.
constexpr int ROW_TILES = BLOCK_ROWS / CONSUMERS / 64, ROW_BYTES = BLOCK_ROWS * LINE_BYTES;
constexpr int HALF_BYTES = ROW_BYTES + COLUMN_BYTES, HALVES = SPLIT ? 2 : 1;
using Stages = Ring<STAGES, HALVES * HALF_BYTES, CLUSTER>;
static_assert(Stages::BYTES + Stages::BARRIER_BYTES <= SHARED_BYTES);

struct Tile {
  unsigned gemm, first_column, first_row;

  Tile(const Arguments& args, unsigned index)
      : gemm(index),
        first_column(args.column_blocks.take(gemm) * BLOCK_COLUMNS),
        first_row((args.row_blocks.take(gemm) * CLUSTER + cluster_rank()) * BLOCK_ROWS) {}
};

inline void copy_tile(const Arguments& args, const Tile& tile, Stages& stages) {
  // A block past the last row still fetches its share of the columns for the cluster.
  const unsigned first_row = min(tile.first_row, args.rows - 1);
  const Point point(first_row, args.points);
  const int outer = tile.gemm * args.left_steps.gemm_outer + (GATHERS ? point.sample : first_row);
  const int column = tile.gemm * args.right_steps.gemm_outer + tile.first_column;
  int corner[3];
#pragma unroll
  for (int axis = 0; axis < 3; ++axis) corner[axis] = point.at[axis] * args.stride[axis] - args.padding[axis];

  const auto copy_tap = [&](const short (&shift)[3], int right_term) {
#pragma unroll 1
    for (int term = 0; term < args.tap_terms; term += STAGE_TERMS) {
      const Slot slot = stages.fill();
#pragma unroll
      for (int half = 0; half < HALVES; ++half) {
        const unsigned target = slot.address + half * HALF_BYTES;
        const int left_term = tile.gemm * args.left_steps.gemm_term + half * args.left_steps.low_term + term;
        if constexpr (GATHERS)
          args.left.gather<RANK>(target, slot.landed, left_term, outer, corner, shift);
        else
          args.left.copy(target, slot.landed, left_term, outer);
        copy_columns(args.right, target + ROW_BYTES, slot.landed, right_term + half * args.right_steps.low_term + term,
                     column);
      }
    }
  };
  int right_term = 0;
#pragma unroll 1
  for (int d = 0; d < args.taps[0]; ++d)
#pragma unroll 1
    for (int h = 0; h < args.taps[1]; ++h)
#pragma unroll 1
      for (int w = 0; w < args.taps[2]; ++w, right_term += args.tap_pitch)
        copy_tap({short(d * args.dilation[0]), short(h * args.dilation[1]), short(w * args.dilation[2])}, right_term);
}

inline void multiply(Sums (&sums)[ROW_TILES], unsigned rows, unsigned columns, bool adds) {
#pragma unroll
  for (int step = 0; step < STEPS; ++step)
#pragma unroll
    for (int tile = 0; tile < ROW_TILES; ++tile)
      Wgmma::multiply(sums[tile], lines_at(rows) + (tile * 64 * LINE_BYTES + step * STEP_BYTES) / 16,
                      lines_at(columns) + step * STEP_BYTES / 16, adds || step > 0);
}

// `own_rows` is the offset of this warpgroup's lines in a stage.
inline void sum_tile(Stages& stages, int stage_count, unsigned own_rows, Sums (&totals)[ROW_TILES]) {
#pragma unroll 1
  for (int count = 0; count < stage_count; ++count) {
    const unsigned stage = stages.take();
    open_products();
    multiply(totals, stage + own_rows, stage + ROW_BYTES, count > 0);
    close_products();
    wait_for_products<1>();
    stages.release(count > 0);
  }
  wait_for_sums(totals);
  stages.release();
}

// Tensor cores truncate as they add. So the small products go first, and each stage's sums move on to ordinary
// registers, while the other warpgroup has the tensor cores.
inline void sum_split_tile(Stages& stages, int stage_count, unsigned own_rows, Sums (&totals)[ROW_TILES]) {
#pragma unroll 1
  for (int count = 0; count < stage_count; ++count) {
    const unsigned stage = stages.take(), rows = stage + own_rows, columns = stage + ROW_BYTES;
    Sums sums[ROW_TILES];
    open_products();
    multiply(sums, rows + HALF_BYTES, columns, false);
    multiply(sums, rows, columns + HALF_BYTES, true);
    multiply(sums, rows, columns, true);
    close_products();
    wait_for_sums(sums);
    stages.release();
#pragma unroll
    for (int tile = 0; tile < ROW_TILES; ++tile)
#pragma unroll
      for (int index = 0; index < BLOCK_COLUMNS / 2; ++index) totals[tile][index] += sums[tile][index];
  }
}

// Call visit(part, rows, first_channel, columns) on each 64 of a consumer's rows.
template <class Visit> inline void for_each_part(const Arguments& args, const Tile& tile, int first_row, Visit visit) {
#pragma unroll
  for (int part = 0; part < ROW_TILES; ++part) {
    Row rows[2];
#pragma unroll
    for (int index = 0; index < 2; ++index) {
      const unsigned row = tile.first_row + first_row + 64 * part + own_first_row() + 8 * index;
      if (row >= args.rows) continue;
      rows[index] = Row(args.destination, Point(row, args.points));
      rows[index].offset += tile.gemm * args.gemm_stride;
    }
    visit(part, rows, tile.gemm * args.gemm_channels + tile.first_column, args.columns - tile.first_column);
  }
}

inline void compute_tile(const Arguments& args, const Tile& tile, int consumer, Stages& stages) {
  const int first_row = consumer * ROW_TILES * 64;
  if constexpr (HAS_RESIDUAL)
    for_each_part(args, tile, first_row,
                  [&](int, const auto&... place) { prefetch_residual(args.destination, place...); });
  Sums totals[ROW_TILES] = {};
  (SPLIT ? sum_split_tile : sum_tile)(stages, args.stage_count, first_row * LINE_BYTES, totals);
  for_each_part(args, tile, first_row,
                [&](int part, const auto&... place) { store_sums(args.destination, totals[part], place...); });
}

HOPPER_KERNEL hopper_gemm(const __grid_constant__ Arguments args) {
  Stages stages(shared_start(), shared_start() + Stages::BYTES);
  if (threadIdx.x == 0) {
    args.left.prefetch();
    args.right.prefetch();
    stages.initialise();
  }
  run_roles(
      [&](bool is_elected) {
        if (is_elected) for_each_tile(args.tiles, [&](unsigned index) { copy_tile(args, Tile(args, index), stages); });
        leave_together();
      },
      [&](int consumer) {
        for_each_tile(args.tiles, [&](unsigned index) { compute_tile(args, Tile(args, index), consumer, stages); });
        leave_together();
      });
}
