// The main loop of a stack of GEMMs on Hopper, with both operands in shared memory.
#pragma once
#include "hopper/hopper_moments.cuh"

// A stage holds the left operand's lines and then the right's; split operands have both again for their low halves.
// With a halo, the left lines run on past the tile's, and serve several taps along the width, each with its columns.
constexpr int ROW_TILES = BLOCK_ROWS / CONSUMERS / 64, ROW_BYTES = (BLOCK_ROWS + HALO_ROWS) * LINE_BYTES;
constexpr int HALF_BYTES = ROW_BYTES + STAGE_TAPS * COLUMN_BYTES, HALVES = SPLIT ? 2 : 1;
constexpr bool HAS_HALO = HALO_ROWS > 0, IS_PLANAR = COPIED_POINTS > 0;
static_assert(ROW_BYTES % SWIZZLE_PERIOD == 0);
using Stages = Ring<STAGES, HALVES * HALF_BYTES, CLUSTER>;
static_assert(Stages::BYTES + Stages::BARRIER_BYTES <= SHARED_BYTES);

struct Tile {
  unsigned gemm, first_column, first_row;

  template <class Arguments>
  Tile(const Arguments& args, unsigned index)
      : gemm(index),
        first_column((args.column_blocks.take(gemm) * ROW_SHARERS + cluster_rank() % ROW_SHARERS) * BLOCK_COLUMNS),
        first_row((args.row_blocks.take(gemm) * COLUMN_SHARERS + cluster_rank() % COLUMN_SHARERS) * BLOCK_ROWS) {}
};

// Of a stage's rows, each block that shares them copies `left_bytes`. Those that this one skips:
template <class Arguments> inline int others_rows(const Arguments& args) {
  return cluster_rank() % ROW_SHARERS * (args.left_bytes / LINE_BYTES);
}

// Of the window of x that belongs to a point of y.
template <class Arguments> inline void find_corner(const Arguments& args, const Point& point, int (&corner)[3]) {
#pragma unroll
  for (int axis = 0; axis < 3; ++axis) corner[axis] = point.at[axis] * args.stride[axis] - args.padding[axis];
}

// This thread's two among the 64 rows from `first_row` on. `locate(row)` gives a row's point in the result.
template <class Arguments, class Locate>
inline void find_rows(const Arguments& args, unsigned first_row, int64 offset, Row (&rows)[2], Locate locate) {
#pragma unroll
  for (int index = 0; index < 2; ++index) {
    const unsigned row = first_row + own_first_row() + 8 * index;
    if (row >= args.rows) continue;
    const Point point = locate(row);
    if (point.sample == NO_SAMPLE) continue;
    rows[index] = Row(args.destination, point);
    rows[index].offset += offset;
  }
}

inline void multiply(Sums (&sums)[ROW_TILES], unsigned rows, unsigned columns, bool adds) {
  constexpr int STEP = (TERMS_APART ? 16 * LINE_BYTES : STEP_BYTES) / 16, TILE = PANEL_BYTES / 16;
#pragma unroll
  for (int step = 0; step < STEPS; ++step)
#pragma unroll
    for (int tile = 0; tile < ROW_TILES; ++tile)
      Wgmma::multiply(sums[tile], lines_at(rows) + tile * TILE + step * STEP, lines_at(columns) + step * STEP,
                      adds || step > 0);
}

// `own_rows` is the offset of this warpgroup's lines in a stage.
inline void sum_whole_tile(Stages& stages, int stage_count, unsigned own_rows, Sums (&totals)[ROW_TILES]) {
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
  stages.release(stage_count > 0);
}

// Each of a stage's `taps_of(count)` taps reads the lines `line_step` on from those of the last.
template <class CountTaps>
inline void sum_halo_tile(Stages& stages, int stage_count, int first_line, int line_step, Sums (&totals)[ROW_TILES],
                          CountTaps taps_of) {
#pragma unroll 1
  for (int count = 0; count < stage_count; ++count) {
    const unsigned stage = stages.take();
    const int taps = taps_of(count);
    unsigned rows = stage + first_line * LINE_BYTES, columns = stage + ROW_BYTES;
#pragma unroll 1
    for (int tap = 0; tap < taps; ++tap, rows += line_step * LINE_BYTES, columns += COLUMN_BYTES) {
      open_products();
      multiply(totals, rows, columns, count > 0 | tap > 0);
      close_products();
      wait_for_products<1>();
      stages.release(count > 0 & tap == 0);
    }
  }
  wait_for_sums(totals);
  stages.release(stage_count > 0);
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

// `first_row` is this warpgroup's, within the tile.
inline void sum_tile(Stages& stages, int stage_count, int first_row, Sums (&totals)[ROW_TILES]) {
  (SPLIT ? sum_split_tile : sum_whole_tile)(stages, stage_count, first_row * LINE_BYTES, totals);
}

// A kernel gives its Arguments, and copy_tile and compute_tile for them. `for_each(work)` calls work on each of
// the block's tiles, with whatever else those two take.
template <bool COPY_AWAITS, class Arguments, class ForEach>
inline void run_gemm(const Arguments& args, ForEach for_each) {
  Stages stages(shared_start(), shared_start() + Stages::BYTES);
  if (threadIdx.x == 0) {
    if constexpr (!IS_PLANAR) args.left.prefetch();
    args.right.prefetch();
    stages.initialise(IS_PLANAR ? WARPGROUP : 0);
  }
  run_roles<COPY_AWAITS>(
      [&] {
        if (!(IS_PLANAR || is_elected())) return;
        for_each([&](const auto& work) { copy_tile(args, work, stages); });
        if constexpr (IS_PLANAR) asm volatile("cp.async.wait_all;" ::: "memory");
        stages.drain();
      },
      [&](int consumer) {
        WarpMoments moments(args.destination);
        for_each([&](const auto& work) { compute_tile(args, work, consumer, stages, moments); });
        moments.finish();
      });
}

template <class Arguments> inline void run_gemm(const Arguments& args) {
  run_gemm<false>(args,
                  [&](auto work) { for_each_tile(args.tiles, [&](unsigned index) { work(Tile(args, index)); }); });
}
