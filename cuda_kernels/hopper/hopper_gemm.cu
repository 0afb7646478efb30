// A stack of GEMMs on Hopper's tensor cores, whose left operand the copy engine may gather from windows.
// As implicit GEMM the stack runs over groups, rows are points, and terms (tap, channel). As Winograd's batched
// GEMM it runs over positions, rows are tiles, and there are taps only along an axis that is folded into the sum.
#include "hopper/hopper_phases.cuh"
#include "hopper/hopper_planar_rows.cuh"
#include "hopper/hopper_stream_k.cuh"

static_assert(HAS_HALO + SPLIT + IS_PLANAR <= 1 && (ROW_SHARERS == 1 || !(IS_PLANAR || PHASED)));

// Where an operand's next GEMM and its low halves lie, in the coordinates of its map.
struct OperandSteps {
  int gemm_outer, gemm_term, low_term;
};

struct Arguments {
  TensorMap left, right;
  Destination destination;
  Planes planes;
  Shares shares;
  int64 gemm_stride;  // of the result, beyond what its channels step
  OperandSteps left_steps, right_steps;
  Divider points[3], column_blocks, row_blocks;
  Phases phases;
  int taps[3], padding[3], dilation[3], stride[3];
  int tap_pitch, gemm_channels;
  int left_bytes, width;  // of one copy, and of the result
  unsigned rows, columns, tiles;
};

// Call visit(tap, shift) on each of the phase's taps along an axis. Even loops of one turn delay a small stage.
template <class Visit> inline void for_each_tap(const Arguments& args, const Phase& phase, int axis, Visit visit) {
  if (axis < FIRST_AXIS || !(GATHERS || PHASED)) return visit(0, 0);
  int shift = phase.first_shift(axis, args.dilation[axis]);
#pragma unroll 1
  for (int tap = phase.first_tap(axis); tap < args.taps[axis];
       tap += phase.tap_step(axis), shift += args.dilation[axis])
    visit(tap, shift);
}

// With a halo, the taps along the width that lie HALO_STRIDE apart have a stage in common. Those from `first` on:
inline int stage_taps(const Arguments& args, const Phase& phase, int first) {
  return ceil_div(phase.tap_count(2, args.taps[2]) - first, HALO_STRIDE);
}

// The copy engine fills a missing row with zeros far more slowly than it copies one. So the last tile starts early,
// and leaves the rows that it repeats unstored.
inline unsigned first_copied_row(const Arguments& args, const Tile& tile) {
  return min(tile.first_row, max(args.rows, unsigned(BLOCK_ROWS)) - BLOCK_ROWS);
}

// The channels run slowest, so that the taps find in L2 what the first one brought.
inline void copy_windows(const Arguments& args, const Piece& piece, Stages& stages) {
  Tile tile(args, piece.tile);
  const Phase phase(args.phases, tile);
  const int skipped = others_rows(args);
  // A block past the last row still fetches its share for the cluster.
  const unsigned first_row = min(first_copied_row(args, tile) + skipped, args.rows - 1);
  const Point point(first_row, args.points);
  const int outer = tile.gemm * args.left_steps.gemm_outer + (GATHERS ? point.sample : first_row);
  const int column = tile.gemm * args.right_steps.gemm_outer + tile.first_column;
  const bool is_read_once = args.row_blocks.divisor == 1;
  int corner[3];
  find_corner(args, point, corner);
  // The first use of an argument misses the cache too, so all this is best done before the wait.
  asm volatile("" ::"r"(outer), "r"(column), "r"(corner[1]), "r"(corner[2]), "r"(args.taps[2]), "r"(args.tap_pitch));
  await_previous_kernel();

  const auto copy_tap = [&](const short (&shift)[3], int tap, int term) {
    const Slot slot = stages.fill(HALVES * (ROW_BYTES + COPIED_COLUMN_BYTES));
#pragma unroll
    for (int half = 0; half < HALVES; ++half) {
      const unsigned target = slot.address + half * HALF_BYTES;
      const int left_term = tile.gemm * args.left_steps.gemm_term + half * args.left_steps.low_term + term;
      if constexpr (GATHERS)
        args.left.gather<RANK>(target + skipped * LINE_BYTES, slot.landed, left_term, outer, corner, shift);
      else
        args.left.copy(target + skipped * LINE_BYTES, slot.landed, left_term, outer);
      copy_columns(args.right, target + ROW_BYTES, slot.landed,
                   tap * args.tap_pitch + half * args.right_steps.low_term + term, column, is_read_once);
    }
  };
  const auto copy_taps_with_halo = [&](short d_shift, short h_shift, int first_tap, int term) {
#pragma unroll 1
    for (short first = 0; first < HALO_STRIDE; ++first) {
      const Slot slot =
          stages.fill(ROW_SHARERS * args.left_bytes + stage_taps(args, phase, first) * COPIED_COLUMN_BYTES);
      args.left.gather<RANK>(slot.address + skipped * LINE_BYTES, slot.landed,
                             tile.gemm * args.left_steps.gemm_term + term, outer, corner, {d_shift, h_shift, first});
      unsigned target = slot.address + ROW_BYTES;
#pragma unroll 1
      for (int w = phase.first_tap(2) + first; w < args.taps[2];
           w += phase.tap_step(2) * HALO_STRIDE, target += COLUMN_BYTES)
        copy_columns(args.right, target, slot.landed, (first_tap + w) * args.tap_pitch + term, column, is_read_once);
    }
  };
#pragma unroll 1
  for (int term = piece.first_stage * STAGE_TERMS; term < piece.end_stage * STAGE_TERMS; term += STAGE_TERMS)
    for_each_tap(args, phase, 0, [&](int d, short d_shift) {
      for_each_tap(args, phase, 1, [&](int h, short h_shift) {
        const int first_tap = (d * args.taps[1] + h) * args.taps[2];
        if constexpr (HAS_HALO)
          copy_taps_with_halo(d_shift, h_shift, first_tap, term);
        else
          for_each_tap(args, phase, 2,
                       [&](int w, short w_shift) { copy_tap({d_shift, h_shift, w_shift}, first_tap + w, term); });
      });
    });
}

inline void copy_planes(const Arguments& args, const Piece& piece, Stages& stages) {
  const Tile tile(args, piece.tile);
  PlanarCopier copier(args.planes, first_copied_row(args, tile), args.rows, piece.first_stage * STAGE_TERMS);
  await_previous_kernel();
#pragma unroll 1
  for (int term = piece.first_stage * STAGE_TERMS; term < piece.end_stage * STAGE_TERMS; term += STAGE_TERMS) {
    const Slot slot = stages.claim();
    if (is_elected()) {
      slot.landed.arrive_expecting(COPIED_COLUMN_BYTES);
      copy_columns(args.right, slot.address + ROW_BYTES, slot.landed, term, tile.first_column);
    }
    copier.copy_next(slot);
  }
}

inline void copy_tile(const Arguments& args, const Piece& piece, Stages& stages) {
  (IS_PLANAR ? copy_planes : copy_windows)(args, piece, stages);
}

// With a halo the GEMM has a row for each point of the padded width, and the last few in each have no result.
inline Point point_of(const Arguments& args, const Phase& phase, unsigned row) {
  Point point = phase.in_result(Point(row, args.points));
  if (HAS_HALO && point.at[2] >= args.width) point.sample = NO_SAMPLE;
  return point;
}

// A thread's two among the tile's 64 rows from `first_row` on.
inline void find_part(const Arguments& args, const Tile& tile, const Phase& phase, int first_row, Row (&rows)[2]) {
  rows[0] = rows[1] = {};
  find_rows(args, first_copied_row(args, tile) + first_row, tile.gemm * args.gemm_stride, rows, [&](unsigned row) {
    Point point = point_of(args, phase, row);
    if (row < tile.first_row) point.sample = NO_SAMPLE;
    return point;
  });
}

// Where the sums leave registers for them, the rows are found while the first stage is on its way.
constexpr int SUM_REGISTERS = HALVES * ROW_TILES * BLOCK_COLUMNS / 2 + IS_PLANAR * ROW_TILES * STEPS * 4;
constexpr bool KEEPS_ROWS = SUM_REGISTERS + 64 <= CONSUMER_REGISTERS;

inline void compute_tile(const Arguments& args, const Piece& piece, int consumer, Stages& stages,
                         WarpMoments& moments) {
  Tile tile(args, piece.tile);
  const Phase phase(args.phases, tile);
  const int first_row = consumer * ROW_TILES * 64;
  const bool stores = !STREAM_K || piece.end_stage == args.shares.stages.divisor;
  const int first_channel = tile.gemm * args.gemm_channels + tile.first_column,
            columns = args.columns - tile.first_column;
  Row rows[ROW_TILES][2];
#pragma unroll
  for (int part = 0; part < ROW_TILES; ++part) {
    find_part(args, tile, phase, first_row + 64 * part, rows[part]);
    if (Epilogue::POINT_OPERANDS > 0 && stores) prefetch_operands(args.destination, rows[part], first_channel, columns);
  }
  Sums totals[ROW_TILES] = {};
  const int stage_count =
      phase.tap_count(0, args.taps[0]) * phase.tap_count(1, args.taps[1]) * (piece.end_stage - piece.first_stage);
  if constexpr (HAS_HALO)
    sum_halo_tile(stages, stage_count * HALO_STRIDE, first_row + phase.first_shift(2, args.dilation[2]),
                  args.dilation[2], totals,
                  [&](unsigned stage) { return stage_taps(args, phase, stage % HALO_STRIDE); });
  else
    (IS_PLANAR ? sum_planar_tile : sum_tile)(stages, stage_count * phase.tap_count(2, args.taps[2]), first_row, totals);
  if constexpr (STREAM_K) {
    if (!stores) return Handover::give(args.shares, totals);
    Handover::take(args.shares, piece, totals);
  }
  Stored results[ROW_TILES];
  unsigned samples[2 * ROW_TILES];
#pragma unroll
  for (int part = 0; part < ROW_TILES; ++part) {
    auto& own = rows[part];
    if constexpr (!KEEPS_ROWS) find_part(args, tile, phase, first_row + 64 * part, own);
    results[part] = store_sums(args.destination, totals[part], ROW_TILES - 1 - part, own, first_channel, columns);
    samples[2 * part] = own[0].sample, samples[2 * part + 1] = own[1].sample;
  }
  moments.add(results, samples, first_channel, columns);
}

HOPPER_KERNEL hopper_gemm(const __grid_constant__ Arguments args) {
  run_gemm<true>(args, [&](auto work) { for_each_piece(args.shares, args.tiles, work); });
}
