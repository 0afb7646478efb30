// The weight gradient as a GEMM whose left operand, x, is gathered as it is copied. The right one is dy.
// Rows are (tap, input channel), columns a group's output channels, and terms the points of dy.
#include "common/early_start.cuh"
#include "gemm/implicit_gemm.cuh"

constexpr int STAGE_POINTS = SPLIT ? PANEL / 2 : PANEL;
constexpr int POINT_PASSES = STAGE_POINTS / LINES_PER_PASS;
constexpr int LEFT_PANELS = BLOCK_ROWS / PANEL, RIGHT_PANELS = ceil_div(BLOCK_COLUMNS, PANEL);
static_assert(BLOCK_ROWS % PANEL == 0 && STAGE_POINTS % LINES_PER_PASS == 0);

// The tap, and the chunk within it, of a row. Past the last tap, `sample` is not zero.
struct FilterChunk {
  int chunk;
  Point tap;

  FilterChunk(const Arguments& args, unsigned index)
      : chunk(args.left_chunks.take(index)), tap(index, args.geometry.filter) {}
};

// A thread keeps one chunk of each panel, and so one tap, and follows it through the points.
class Loader {
 public:
  Loader(const Arguments& args, const BlockAssignment& assigned)
      : args_(args), point_(assigned.split * args.stages_per_split * STAGE_POINTS + copied_line()) {
#pragma unroll
    for (int panel = 0; panel < LEFT_PANELS; ++panel) {
      // Rows past the last tap wrap to the first, columns past the end repeat the last, and neither is stored.
      const FilterChunk row(args, assigned.first_row / 8 + panel * LINE_CHUNKS + copied_chunk());
      left_offsets_[panel] = assigned.group * args.left.group + row.chunk;
#pragma unroll
      for (int axis = FIRST_AXIS; axis < 3; ++axis) {
        shifts_[panel][axis] = row.tap.at[axis] * args.geometry.dilation[axis] - args.geometry.padding[axis];
        left_offsets_[panel] += shifts_[panel][axis] * args.left.space[axis];
      }
    }
#pragma unroll
    for (int panel = 0; panel < RIGHT_PANELS; ++panel) {
      const unsigned chunk = assigned.first_column / 8 + panel * LINE_CHUNKS + copied_chunk();
      right_offsets_[panel] = assigned.group * args.right.group + min(chunk, args.right.chunks - 1);
    }
  }

  void copy_next(unsigned target) {
#pragma unroll
    for (int pass = 0; pass < POINT_PASSES; ++pass, point_ += LINES_PER_PASS, target += LINES_PER_PASS * LINE_BYTES) {
      const bool in_sum = point_ < args_.points;
      copy_left(target, in_sum);
#pragma unroll
      for (int panel = 0; panel < RIGHT_PANELS; ++panel)
        if (BLOCK_COLUMNS >= PANEL || copied_chunk() < BLOCK_COLUMNS / 8)
          copy_halves<false>(target + LEFT_BYTES + panel * PANEL * LINE_BYTES, args_.right,
                             point_ * args_.right.space[2] + right_offsets_[panel], in_sum);
    }
  }

 private:
  void copy_left(unsigned target, bool in_sum) const {
    const Geometry& geometry = args_.geometry;
    Point point(point_, geometry.points);
    unsigned offset = GATHERS ? point.sample * args_.left.outer : point_ * args_.left.space[2];
#pragma unroll
    for (int axis = FIRST_AXIS; GATHERS && axis < 3; ++axis) {
      point.at[axis] *= geometry.point_step[axis];
      offset += point.at[axis] * args_.left.space[axis];
    }
#pragma unroll
    for (int panel = 0; panel < LEFT_PANELS; ++panel) {
      bool wanted = in_sum;
#pragma unroll
      for (int axis = FIRST_AXIS; GATHERS && axis < 3; ++axis)
        wanted &= unsigned(point.at[axis] + shifts_[panel][axis]) < geometry.source_size[axis];
      copy_halves<THROUGH_L1>(target + panel * PANEL * LINE_BYTES, args_.left, offset + left_offsets_[panel], wanted);
    }
  }

  template <bool CACHED>
  static void copy_halves(unsigned target, const PackedOperand& operand, unsigned offset, bool wanted) {
    copy_async<CACHED>(target, operand.data + offset, wanted);
    if constexpr (SPLIT)
      copy_async<CACHED>(target + STAGE_POINTS * LINE_BYTES, operand.data + (offset + operand.chunks), wanted);
  }

  const Arguments& args_;
  unsigned point_, left_offsets_[LEFT_PANELS], right_offsets_[RIGHT_PANELS];
  int shifts_[LEFT_PANELS][3];
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    implicit_gemm_weights(const __grid_constant__ Arguments args) {
  await_previous_kernel();
  const BlockAssignment assigned(args);
  Loader loader(args, assigned);
  WarpTile<Sum> totals = {};
  run_main_loop(loader, assigned.stage_count(args, ceil_div(args.points, STAGE_POINTS)), totals);

  const auto describe_row = [&](int row) {
    const FilterChunk chunk(args, (assigned.first_row + row) / 8);
    const int channel = chunk.chunk * 8 + row % 8;
    if (chunk.tap.sample != 0 || channel >= args.left_channels) return Line{};
    return Line{assigned.split * args.split_stride + chunk.tap.offset(args.result_strides) +
                    channel * args.result_strides.channel,
                SCALED ? args.left.exponents[0] : 0};
  };
  const auto describe_column = [&](int column) {
    if (assigned.first_column + column >= args.columns) return Line{};
    const int filter = assigned.group * args.columns + assigned.first_column + column;
    return Line{filter * args.result_strides.outer, SCALED ? args.right.exponents[0] : 0};
  };
  store_block(totals, args.writer, describe_row, describe_column);
}
