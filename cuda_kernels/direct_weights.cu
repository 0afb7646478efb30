// The weight gradient, directly. A thread takes one tap and a few channels through a run of dy's points,
// and writes a partial result. `ways` threads interleave on each run, where points are neighbours in memory.
#include "direct.cuh"

struct Arguments {
  const Source* x;
  const Source* dy;
  Epilogue epilogue;
  TensorStrides x_strides, dy_strides, result_strides;
  int64 split_stride;
  Geometry geometry;
  Divider ways, out_packs, in_packs, group_out_channels;
  unsigned threads, points, run_length;
  int group_in_channels;
};
static_assert(sizeof(Arguments) == ARGUMENT_BYTES, "differs from nodes/direct.py");

using Sums = Sum[TERMS][LANES];

// Add the thread's points in the row of point `index`, up to `end`. Returns its first point after them.
inline unsigned add_row(const Arguments& args, const Source* x, const Source* dy, const Point& tap, unsigned index,
                        unsigned end, Sums& sums) {
  const Geometry& geometry = args.geometry;
  const unsigned step = args.ways.divisor;
  const Point point(index, geometry.points);
  Point source = point;
  bool row_inside = true;
#pragma unroll
  for (int axis = FIRST_AXIS; axis < 3; ++axis) {
    source.at[axis] =
        point.at[axis] * geometry.point_step[axis] + tap.at[axis] * geometry.dilation[axis] - geometry.padding[axis];
    row_inside &= axis == 2 || unsigned(source.at[axis]) < geometry.source_size[axis];
  }
  unsigned count = min(end - index, geometry.points[2].divisor - point.at[2]) + step - 1;
  args.ways.take(count);
  x += source.offset(args.x_strides);
  dy += point.offset(args.dy_strides);
  const int x_step = step * geometry.point_step[2];
#pragma unroll 1
  for (int first = 0; row_inside && first < count; first += POINTS) {
    // Several points at a time, so that their loads are in flight together.
    Pack<Source, SOURCE_LANES> values[POINTS] = {};
    Pack<Source, LANES> gradients[POINTS] = {};
#pragma unroll
    for (int next = 0; next < POINTS;
         ++next, x += x_step * args.x_strides.space[2], dy += step * args.dy_strides.space[2])
      if (first + next < count & unsigned(source.at[2] + (first + next) * x_step) < geometry.source_size[2]) {
        values[next] = Pack<Source, SOURCE_LANES>::load(x);
        gradients[next] = Pack<Source, LANES>::load(dy);
      }
#pragma unroll
    for (int next = 0; next < POINTS; ++next)
#pragma unroll
      for (int term = 0; term < TERMS; ++term)
#pragma unroll
        for (int lane = 0; lane < LANES; ++lane)
          sums[term][lane] += product(values[next][source_lane(lane, term)], gradients[next][lane]);
  }
  return index + count * step;
}

extern "C" __global__ void __launch_bounds__(THREADS) direct_weights(const __grid_constant__ Arguments args) {
  unsigned rest = blockIdx.x * THREADS + threadIdx.x;
  if (rest >= args.threads) return;
  const int way = args.ways.take(rest), filter = args.out_packs.take(rest) * LANES,
            channel = args.in_packs.take(rest) * TERMS;
  Point tap(rest, args.geometry.filter);
  const unsigned run = tap.sample;
  tap.sample = filter;
  unsigned group = filter;
  args.group_out_channels.take(group);
  const Source* x = args.x + (group * args.group_in_channels + channel) * args.x_strides.channel;
  const Source* dy = args.dy + filter * args.dy_strides.channel;

  Sums sums = {};
  const unsigned end = min(args.points, (run + 1) * args.run_length);
  for (unsigned index = run * args.run_length + way; index < end;) index = add_row(args, x, dy, tap, index, end, sums);

  const TensorStrides& strides = args.result_strides;
  const int64 first =
      (run * args.ways.divisor + way) * args.split_stride + tap.offset(strides) + channel * strides.channel;
#pragma unroll
  for (int term = 0; term < TERMS; ++term)
#pragma unroll
    for (int lane = 0; lane < LANES; lane += RESULT_LANES)
      args.epilogue.store(reinterpret_cast<const Sum(&)[RESULT_LANES]>(sums[term][lane]),
                          first + lane * strides.outer + term * strides.channel, 0);
}
