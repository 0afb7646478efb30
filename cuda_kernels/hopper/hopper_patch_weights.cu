// The weight gradient at stride 1 for few channels and many points, from patches of x and dy that are copied once.
//
// A job sums all the taps of BLOCK_COLUMNS input and as many output channels, over a share of the tiles. So few
// channels would not fill a product, so taps fill it up. Its rows are x at one or two taps within a plane, and its
// columns dy in each of the planes that the taps along the depth pair with that one. Terms are a tile's points.
// With groups, only the jobs on the diagonal exist, and each keeps the sums that lie within a group.
#include "common/guarded.cuh"
#include "hopper/hopper_store.cuh"

// The host may tell an image's rows as planes. The struct mirrors nodes/hopper/patch_gradient.py.
struct Arguments {
  TensorMap x, dy;
  Destination destination;
  int64 split_stride;
  Divider channel_blocks, filter_blocks, width_tiles, height_tiles, depth_tiles, width_taps;
  int tile_size[3], padding[3], dilation[2];  // (D, H, W), and (H, W)
  int patch_width, patch_lines, run_lines;    // of one plane of x; a run is 8 points along the width
  int copied_bytes, channels, filters, splits, summed_tiles;
  unsigned tiles;
};
static_assert(TERMS_APART && CLUSTER == 1 && STAGE_TERMS == BLOCK_COLUMNS && X_BYTES % SWIZZLE_PERIOD == 0);

constexpr int BLOCK_TAPS = 64 / BLOCK_COLUMNS, ROW_BLOCKS = ceil_div(TAPS_IN_PLANE, BLOCK_TAPS), STEP_POINTS = 16;
static_assert((GROUP_SIZE & GROUP_SIZE - 1) == 0 && GROUP_SIZE <= BLOCK_COLUMNS, "a power of two, or 0 for one group");
constexpr int PLANE_TAPS = PRODUCT_COLUMNS / BLOCK_COLUMNS;
using Stages = Ring<STAGES, STAGE_BYTES, 1>;
static_assert(Stages::BYTES + Stages::BARRIER_BYTES <= SHARED_BYTES && ROW_BLOCKS >= CONSUMERS);

// Jobs that run at the same time take neighbouring tiles, and so share them in L2.
struct Job {
  unsigned split;
  int first_channel, first_filter;

  Job(const Arguments& args, unsigned index)
      : split(index),
        first_channel(args.channel_blocks.take(split) * BLOCK_COLUMNS),
        first_filter(GROUP_SIZE ? first_channel : args.filter_blocks.take(split) * BLOCK_COLUMNS) {}
};

// Tiles cut the planes of x, and the rows and columns of dy.
inline void copy_job(const Arguments& args, const Job& job, Stages& stages) {
#pragma unroll 1
  for (int tile = job.split; tile < args.summed_tiles; tile += args.splits) {
    unsigned sample = tile;
    const int left = args.width_tiles.take(sample) * args.tile_size[2];
    const int top = args.height_tiles.take(sample) * args.tile_size[1];
    const int plane = args.depth_tiles.take(sample) * args.tile_size[0];
    const Slot slot = stages.fill(args.copied_bytes);
    args.x.copy(slot.address, slot.landed, job.first_channel, left - args.padding[2], top - args.padding[1], plane,
                sample);
    args.dy.copy(slot.address + X_BYTES, slot.landed, job.first_filter, left, top,
                 plane + args.padding[0] - (PLANE_TAPS - 1), sample);
  }
}

// Where a tap's lines begin in a plane of the patch. A block's spare tap repeats the last.
inline int first_line(const Arguments& args, unsigned tap) {
  tap = min(tap, TAPS_IN_PLANE - 1);
  const int column = args.width_taps.take(tap);
  return tap * args.dilation[0] * args.patch_width + column * args.dilation[1];
}

inline int first_tap(int consumer, int block) { return (consumer + block * CONSUMERS) * BLOCK_TAPS; }

template <int BLOCKS>
inline void sum_job(const Arguments& args, const Job& job, int consumer, Stages& stages,
                    float (&sums)[BLOCKS][PRODUCT_COLUMNS / 2]) {
  constexpr int LINE = LINE_BYTES / 16;  // as wgmma counts addresses
  int64 rows[BLOCKS];
#pragma unroll
  for (int block = 0; block < BLOCKS; ++block) {
    const int tap = first_tap(consumer, block), first = first_line(args, tap);
    rows[block] = lines_at(first * LINE_BYTES, args.run_lines, first_line(args, tap + 1) - first);
  }
  // Were there a way round these loops, the assembler would wait for each product.
  int tile = job.split;
#pragma unroll 1
  do {
    const unsigned stage = stages.take();
    int plane = 0;
#pragma unroll 1
    do {
      const int x_plane = (stage & 0x3ffff) / 16 + plane * args.patch_lines * LINE;
      const int64 columns = lines_at(stage + X_BYTES + plane * PLANE_POINTS * LINE_BYTES, 8, PLANE_POINTS);
      open_products();
#pragma unroll
      for (int step = 0; step < PLANE_POINTS / STEP_POINTS; ++step)
#pragma unroll
        for (int block = 0; block < BLOCKS; ++block)
          Wgmma::multiply(sums[block], rows[block] + (x_plane + step * 2 * args.run_lines * LINE),
                          columns + step * STEP_POINTS * LINE, true);
      close_products();
      wait_for_products<1>();
      stages.release(tile > job.split & plane == 0);
    } while (++plane < args.tile_size[0]);
  } while ((tile += args.splits) < args.summed_tiles);
  wait_for_sums(sums);
  stages.release();
}

// The first columns are of dy's earliest plane, which belongs to the last tap along the depth.
inline void store_block(const Arguments& args, const Job& job, int tap, const float (&sums)[PRODUCT_COLUMNS / 2]) {
  const Destination& destination = args.destination;
  const int dy_exponent = SCALED_SAMPLES ? __ldg(destination.sample_exponents) : 0;
  const int x_exponent = SCALED_CHANNELS ? __ldg(destination.channel_exponents) : 0;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = own_first_row() + 8 * half, channel = job.first_channel + row % BLOCK_COLUMNS;
    unsigned tap_row = tap + row / BLOCK_COLUMNS;
    if (tap_row >= TAPS_IN_PLANE | channel >= args.channels) continue;
    const int tap_column = args.width_taps.take(tap_row);
    Result* first = destination.writer.result + job.split * args.split_stride +
                    (channel & GROUP_SIZE - 1) * destination.strides.channel;
#pragma unroll
    for (int own = 0; own < PRODUCT_COLUMNS / 4; ++own) {
      const int column = own / 2 * 8 + own % 2,
                filter = job.first_filter + column % BLOCK_COLUMNS + lane_index() % 4 * 2;
      const Point weight(filter, PLANE_TAPS - 1 - column / BLOCK_COLUMNS, tap_row, tap_column);
      const float sum = unscaled(sums[sum_index(half, own)], dy_exponent, x_exponent);
      const bool shares_group = !GROUP_SIZE || (filter ^ channel) < GROUP_SIZE;
      store_if(filter < args.filters & shares_group, first + weight.offset(destination.strides), sum);
    }
  }
}

template <int BLOCKS> inline void compute_jobs(const Arguments& args, int consumer, Stages& stages) {
  for_each_tile(args.tiles, [&](unsigned index) {
    const Job job(args, index);
    float sums[BLOCKS][PRODUCT_COLUMNS / 2] = {};
    sum_job(args, job, consumer, stages, sums);
#pragma unroll
    for (int block = 0; block < BLOCKS; ++block) store_block(args, job, first_tap(consumer, block), sums[block]);
  });
}

HOPPER_KERNEL hopper_patch_weights(const __grid_constant__ Arguments args) {
  Stages stages(shared_start(), shared_start() + Stages::BYTES);
  if (threadIdx.x == 0) {
    args.x.prefetch();
    args.dy.prefetch();
    stages.initialise();
  }
  run_roles(
      [&] {
        if (is_elected()) for_each_tile(args.tiles, [&](unsigned index) { copy_job(args, Job(args, index), stages); });
      },
      [&](int consumer) {
        if (consumer < ROW_BLOCKS % CONSUMERS)
          compute_jobs<ceil_div(ROW_BLOCKS, CONSUMERS)>(args, consumer, stages);
        else
          compute_jobs<ROW_BLOCKS / CONSUMERS>(args, consumer, stages);
      });
}
