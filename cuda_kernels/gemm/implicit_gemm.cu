// The forward convolution and the data gradient as a GEMM whose left operand is gathered as it is copied.
// Rows are the points of one phase of the result, columns a group's output channels, and terms (tap, channel).
#include "common/early_start.cuh"
#include "gemm/implicit_gemm.cuh"

constexpr int STAGE_CHUNKS = SPLIT ? LINE_CHUNKS / 2 : LINE_CHUNKS;
constexpr int LEFT_PASSES = BLOCK_ROWS / LINES_PER_PASS, RIGHT_PASSES = ceil_div(BLOCK_COLUMNS, LINES_PER_PASS);

// A thread follows one chunk of every stage through the channels and the taps, for a few rows and columns.
class Loader {
 public:
  Loader(const Arguments& args, const BlockAssignment& assigned) : args_(args), phase_(assigned.phase) {
    const Geometry& geometry = args.geometry;
    const int half_offset = copied_chunk() / STAGE_CHUNKS * args.left.chunks;
#pragma unroll
    for (int pass = 0; pass < LEFT_PASSES; ++pass) {
      // Rows past the end repeat the last, and are never stored.
      const Point point(min(assigned.first_row + pass * LINES_PER_PASS + copied_line(), args.points - 1),
                        geometry.points);
      row_offsets_[pass] = point.sample * args.left.outer + assigned.group * args.left.group + half_offset;
#pragma unroll
      for (int axis = FIRST_AXIS; axis < 3; ++axis) {
        corners_[pass][axis] = phase_.origin[axis] + point.at[axis] * geometry.point_step[axis];
        row_offsets_[pass] += corners_[pass][axis] * args.left.space[axis];
      }
    }
#pragma unroll
    for (int pass = 0; pass < RIGHT_PASSES; ++pass) {
      // Columns past the end are not read: repeating the last would have every block queue for its cache lines.
      const unsigned column = assigned.first_column + pass * LINES_PER_PASS + copied_line();
      has_column_[pass] = column < args.columns;
      column_offsets_[pass] =
          (assigned.group * args.columns + min(column, args.columns - 1)) * args.right.outer + half_offset;
    }

    unsigned rest = assigned.split * args.stages_per_split * STAGE_CHUNKS + copied_chunk() % STAGE_CHUNKS;
    chunk_ = args.left_chunks.take(rest);
#pragma unroll
    for (int axis = 2; axis > FIRST_AXIS; --axis) {
      tap_[axis] = rest % max(phase_.taps[axis], 1);
      rest /= max(phase_.taps[axis], 1);
    }
    tap_[FIRST_AXIS] = rest;
  }

  void copy_next(unsigned target) {
    const Geometry& geometry = args_.geometry;
    const bool in_sum = tap_[FIRST_AXIS] < phase_.taps[FIRST_AXIS];
    unsigned left_offset = chunk_, right_offset = chunk_;
    int shift[3];
#pragma unroll
    for (int axis = FIRST_AXIS; GATHERS && axis < 3; ++axis) {
      shift[axis] = tap_[axis] * geometry.source_step[axis];
      left_offset += shift[axis] * args_.left.space[axis];
      right_offset += (phase_.first_tap[axis] + tap_[axis] * geometry.tap_step[axis]) * args_.right.space[axis];
    }
#pragma unroll
    for (int pass = 0; pass < LEFT_PASSES; ++pass) {
      bool wanted = in_sum;
#pragma unroll
      for (int axis = FIRST_AXIS; GATHERS && axis < 3; ++axis)
        wanted &= unsigned(corners_[pass][axis] + shift[axis]) < geometry.source_size[axis];
      copy_async<THROUGH_L1>(target + pass * LINES_PER_PASS * LINE_BYTES,
                             args_.left.data + (row_offsets_[pass] + left_offset), wanted);
    }
#pragma unroll
    for (int pass = 0; pass < RIGHT_PASSES; ++pass)
      if (BLOCK_COLUMNS >= LINES_PER_PASS || copied_line() < BLOCK_COLUMNS)
        copy_async<false>(target + LEFT_BYTES + pass * LINES_PER_PASS * LINE_BYTES,
                          args_.right.data + (column_offsets_[pass] + right_offset), in_sum & has_column_[pass]);
    advance();
  }

 private:
  void advance() {
#pragma unroll 1
    for (chunk_ += STAGE_CHUNKS; chunk_ >= args_.left.chunks; chunk_ -= args_.left.chunks) {
      ++tap_[2];
#pragma unroll
      for (int axis = 2; axis > FIRST_AXIS; --axis)
        if (tap_[axis] == phase_.taps[axis]) tap_[axis] = 0, ++tap_[axis - 1];
    }
  }

  const Arguments& args_;
  const Phase& phase_;
  unsigned row_offsets_[LEFT_PASSES], column_offsets_[RIGHT_PASSES], chunk_;
  int corners_[LEFT_PASSES][3], tap_[3];
  bool has_column_[RIGHT_PASSES];
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    implicit_gemm(const __grid_constant__ Arguments args) {
  await_previous_kernel();
  const BlockAssignment assigned(args);
  const int chunks = assigned.phase.taps[0] * assigned.phase.taps[1] * assigned.phase.taps[2] * args.left.chunks;
  Loader loader(args, assigned);
  WarpTile<Sum> totals = {};
  run_main_loop(loader, assigned.stage_count(args, ceil_div(chunks, STAGE_CHUNKS)), totals);

  const auto describe_row = [&](int row) {
    Point point(assigned.first_row + row, args.geometry.points);
    if (assigned.first_row + row >= args.points || !assigned.phase.place(args.geometry, point)) return Line{};
    return Line{assigned.split * args.split_stride + point.offset(args.result_strides),
                SCALED ? args.left.exponents[point.sample] : 0, 0, point};
  };
  const auto describe_column = [&](int column) {
    if (assigned.first_column + column >= args.columns) return Line{};
    const int channel = assigned.group * args.columns + assigned.first_column + column;
    return Line{channel * args.result_strides.channel, SCALED ? args.right.exponents[channel] : 0, channel};
  };
  store_block(totals, args.writer, describe_row, describe_column);
}
