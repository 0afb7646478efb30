// Implicit GEMM at stride 1 for thin layers, whose whole filter stays in shared memory.
//
// Each consumer has a ring and tiles of its own, so that one stores while the others multiply. A tile's patch of x is
// copied once, and each tap along the height and the width starts at another of its lines.
//
// A consumer rolls along the depth, through a strip of planes. A plane of x belongs to PLANE_TAPS planes of y, so those
// taps' filters lie side by side as the columns of one product: with few output channels, narrower products would wait
// for their rows. After each plane the first of the sums is complete, and the others move down.
#include "common/borders.cuh"
#include "hopper/hopper_moments.cuh"
#include "hopper/hopper_turning.cuh"

// The host may tell an image's rows as planes, to roll down those. The struct mirrors nodes/hopper/resident.py.
struct Arguments {
  TensorMap x, front, back, w;  // the first and the last planes of x may lie in tensors of their own
  Destination destination;
  Prologue prologue;
  Divider column_blocks, width_tiles, height_tiles, strips, patch_width;
  int x_size[3], y_size[3], padding[3];
  int tile_size[2], run_step[2], part_step[2], dilation[2];  // (H, W); a tile has parts of 8 runs of 8 points
  int height_taps, patch_lines, strip_planes, front_planes, back_planes, terms, columns;
  unsigned tiles;
};

constexpr int HALVES = SPLIT ? 2 : 1, HALF_FILTER_BYTES = PLANE_TAPS * COLUMN_BYTES,
              TAP_BYTES = HALVES * HALF_FILTER_BYTES;
using Patches = Ring<STAGES, HALVES * PATCH_BYTES, 1, 1>;
using RollingSums = float[ROW_TILES][PRODUCT_COLUMNS / 2];

constexpr int FILTERS = CONSUMERS * Patches::BYTES, BARRIERS = SHARED_BYTES - SWIZZLE_PERIOD;
static_assert(PATCH_BYTES % SWIZZLE_PERIOD == 0 && CONSUMERS * Patches::BARRIER_BYTES < SWIZZLE_PERIOD && CLUSTER == 1);

inline Barrier filters_landed() { return {shared_start() + BARRIERS + CONSUMERS * Patches::BARRIER_BYTES}; }

inline Patches patches_of(int consumer) {
  return {shared_start() + consumer * Patches::BYTES, shared_start() + BARRIERS + consumer * Patches::BARRIER_BYTES};
}

// A block keeps to one block of columns.
struct Assignment {
  unsigned block, first_column;

  explicit Assignment(const Arguments& args)
      : block(blockIdx.x), first_column(args.column_blocks.take(block) * BLOCK_COLUMNS) {}
};

// One tile of several planes of y. Neighbours run at the same time, and so find their halos in L2.
struct Strip {
  unsigned sample;
  int left, top, first_plane, steps;

  Strip(const Arguments& args, unsigned index)
      : sample(index),
        left(args.width_tiles.take(sample) * args.tile_size[1]),
        top(args.height_tiles.take(sample) * args.tile_size[0]),
        first_plane(args.strips.take(sample) * args.strip_planes),
        steps(min(args.strip_planes, args.y_size[0] - first_plane) + PLANE_TAPS - 1) {}

  // It lies outside x where it is all zeros.
  int x_plane(const Arguments& args, int step) const {
    return beyond_border(0, first_plane + step - args.padding[0], args.x_size[0]);
  }
};

// A last round that is not full is spread over the blocks.
template <class Work> inline void for_each_strip(const Arguments& args, int consumer, Work work) {
  unsigned blocks = gridDim.x;
  args.column_blocks.take(blocks);
#pragma unroll 1
  for (unsigned index = consumer * blocks + Assignment(args).block; index < args.tiles; index += CONSUMERS * blocks)
    work(Strip(args, index));
}

// In the order in which they are used. The first sums are of the earliest plane of y, and so take the last tap.
inline void copy_filters(const Arguments& args) {
  const int plane_taps = args.height_taps * WIDTH_TAPS, first_column = Assignment(args).first_column;
  filters_landed().arrive_expecting(ceil_div(args.terms, STAGE_TERMS) * plane_taps * HALVES * PLANE_TAPS *
                                    COPIED_COLUMN_BYTES);
  unsigned target = shared_start() + FILTERS;
#pragma unroll 1
  for (int term = 0; term < args.terms; term += STAGE_TERMS)
#pragma unroll 1
    for (int tap = 0; tap < plane_taps; ++tap)
#pragma unroll
      for (int half = 0; half < HALVES; ++half)
#pragma unroll
        for (int d = PLANE_TAPS - 1; d >= 0; --d, target += COLUMN_BYTES)
          copy_columns(args.w, target, filters_landed(), ((d * plane_taps + tap) * HALVES + half) * args.terms + term,
                       first_column);
}

inline void copy_strip(const Arguments& args, const Strip& strip, Patches& patches) {
#pragma unroll 1
  for (int step = 0; step < strip.steps; ++step) {
    int plane = strip.x_plane(args, step);
    if (unsigned(plane) >= args.x_size[0]) continue;
    const TensorMap* map = &args.x;
    if (HAS_ENDS && plane < args.front_planes)
      map = &args.front;
    else if (HAS_ENDS && plane >= args.x_size[0] - args.back_planes)
      map = &args.back, plane -= args.x_size[0] - args.back_planes;
#pragma unroll 1
    for (int term = 0; term < args.terms; term += STAGE_TERMS) {
      const Slot slot = patches.fill(TURNS_PATCHES ? LANDED_BYTES : HALVES * args.patch_lines * LINE_BYTES);
      const int left = strip.left - args.padding[2], top = strip.top - args.padding[1];
      if constexpr (TURNS_PATCHES)  // the copy must start at an aligned column
        map->copy(slot.address, slot.landed, left - PATCH_LEAD, term, top, plane, strip.sample);
      else
#pragma unroll
        for (int half = 0; half < HALVES; ++half)
          map->copy(slot.address + half * PATCH_BYTES, slot.landed, half * args.terms + term, left, top, plane,
                    strip.sample);
    }
  }
}

// What a consumer does to a patch before it multiplies it: turning it, the prologue, and then the border.
class Preparation {
 public:
  Preparation(const Arguments& args, const Strip& strip, int consumer)
      : corner_{strip.top - args.padding[1], strip.left - args.padding[2]}, sample_(strip.sample), consumer_(consumer) {
    if constexpr (HAS_PROLOGUE)
      lines_.mark(args.patch_lines, args.patch_width, [&](int row, int column) {
        return unsigned(corner_[0] + row) < args.x_size[1] & unsigned(corner_[1] + column) < args.x_size[2];
      });
  }

  void apply(const Arguments& args, unsigned patch, int term) const {
    if constexpr (TURNS_PATCHES) Turning::turn(patch, consumer_);
    if constexpr (HAS_PROLOGUE) {
      lines_.apply(args.prologue, patch, sample_, term, args.terms - term);
      lines_.publish(consumer_);
    }
    if constexpr (has_border(1) || has_border(2))
      if (meets_border(args)) {
        fill_border(args, patch);
        lines_.publish(consumer_);
      }
  }

 private:
  bool meets_border(const Arguments& args) const {
    unsigned rows = args.patch_lines;
    args.patch_width.take(rows);
    return (has_border(1) & (corner_[0]<0 | corner_[0] + int(rows)> args.x_size[1])) |
           (has_border(2) & (corner_[1]<0 | corner_[1] + int(args.patch_width.divisor)> args.x_size[2]));
  }

  // The host sees to it that the patch has whatever a result needs. Other lines may stay as they are.
  void fill_border(const Arguments& args, unsigned patch) const {
#pragma unroll
    for (int turn = 0; turn < lines_.TURNS; ++turn) {
      const int line = lines_.line(turn), width = args.patch_width.divisor;
      unsigned row = line;
      const int column = args.patch_width.take(row);
      const int source_row = beyond_border(1, corner_[0] + row, args.x_size[1]),
                source_column = beyond_border(2, corner_[1] + column, args.x_size[2]);
      const int source = (source_row - corner_[0]) * width + source_column - corner_[1];
      const bool wanted = line < args.patch_lines & source != line & source_row >= max(corner_[0], 0) &
                          source_column >= max(corner_[1], 0) & source_column - corner_[1] < width &
                          source < args.patch_lines;
      store_chunk_if(wanted, lines_.address(patch, line), load_chunk_if(wanted, lines_.address(patch, source)));
    }
  }

  int corner_[2];
  unsigned sample_, consumer_;
  PatchShare<WARPGROUP> lines_;
};

// Of split operands the small products go first.
inline void multiply_tap(RollingSums& sums, int64 rows, int tile_step, int64 columns) {
#pragma unroll
  for (int product = SPLIT ? 0 : 2; product < 3; ++product)
#pragma unroll
    for (int step = 0; step < STEPS; ++step)
#pragma unroll
      for (int tile = 0; tile < ROW_TILES; ++tile)
        Wgmma::multiply(sums[tile], rows + tile * tile_step + ((product == 0) * PATCH_BYTES + step * STEP_BYTES) / 16,
                        columns + ((product == 1) * HALF_FILTER_BYTES + step * STEP_BYTES) / 16, true);
}

inline void add_plane(const Arguments& args, const Preparation& preparation, Patches& patches, RollingSums& sums) {
  constexpr int LINE = LINE_BYTES / 16;  // as wgmma counts addresses
  const int width = args.patch_width.divisor, run_lines = args.run_step[0] * width + args.run_step[1];
  const int part_lines = args.part_step[0] * width + args.part_step[1];
  int64 filters = lines_at(shared_start() + FILTERS);
  // Were there a way round these loops, the assembler would wait for each product.
  int term = 0;
#pragma unroll 1
  do {
    const unsigned patch = patches.take();
    preparation.apply(args, patch, term);
    int64 rows = lines_at(patch + PATCH_LEAD * LINE_BYTES, run_lines);
    int h = 0;
#pragma unroll 1
    do {
      open_products();
#pragma unroll
      for (int w = 0; w < WIDTH_TAPS; ++w, filters += TAP_BYTES / 16)
        multiply_tap(sums, rows + w * args.dilation[1] * LINE, part_lines * LINE, filters);
      close_products();
      wait_for_products<1>();
      patches.release(term > 0 & h == 0);
      rows += args.dilation[0] * width * LINE;
    } while (++h < args.height_taps);
  } while ((term += STAGE_TERMS) < args.terms);
  wait_for_sums(sums);
  patches.release();
}

// A thread stores its rows in pairs: the two of one part. Where the parts lie SIDE_BY_SIDE a pair has one row of each,
// so that a warp's store takes 16 neighbouring points.
struct PairedRow {
  int part, half;

  constexpr PairedRow(int pair, int index) : part(SIDE_BY_SIDE ? index : pair), half(SIDE_BY_SIDE ? pair : index) {}
};

inline void find_rows(const Arguments& args, const Strip& strip, int plane, int pair, Row (&rows)[2]) {
#pragma unroll
  for (int index = 0; index < 2; ++index) {
    const auto [part, half] = PairedRow(pair, index);
    const int run = own_first_row() / 8 + half;
    const Point point(strip.sample, plane, strip.top + part * args.part_step[0] + run * args.run_step[0],
                      strip.left + part * args.part_step[1] + run * args.run_step[1] + own_first_row() % 8);
    if (point.at[1] < args.y_size[1] & point.at[2] < args.y_size[2]) rows[index] = Row(args.destination, point);
  }
}

inline void store_plane(const Arguments& args, const Strip& strip, int plane, const RollingSums& sums,
                        WarpMoments& moments) {
  const int first_column = Assignment(args).first_column, columns = args.columns - first_column;
  Stored results[ROW_TILES];
  unsigned samples[2 * ROW_TILES];
#pragma unroll
  for (int pair = 0; pair < ROW_TILES; ++pair) {
    Row rows[2];
    find_rows(args, strip, plane, pair, rows);
    Sums complete;
#pragma unroll
    for (int index = 0; index < BLOCK_COLUMNS / 2; ++index) {
      const auto [part, half] = PairedRow(pair, index % 2);
      complete[sum_index(index % 2, index / 2)] = sums[part][sum_index(half, index / 2)];
    }
    results[pair] =
        store_sums(args.destination, complete, PLANE_TAPS * ROW_TILES - 1 - pair, rows, first_column, columns);
    samples[2 * pair] = rows[0].sample, samples[2 * pair + 1] = rows[1].sample;
  }
  moments.add(results, samples, first_column, columns);
}

inline void prefetch_plane(const Arguments& args, const Strip& strip, int plane) {
  const int first_column = Assignment(args).first_column;
#pragma unroll
  for (int pair = 0; pair < ROW_TILES; ++pair) {
    Row rows[2];
    find_rows(args, strip, plane, pair, rows);
    prefetch_operands(args.destination, rows, first_column, args.columns - first_column);
  }
}

inline void move_down(RollingSums& sums) {
  constexpr int PLANE_SUMS = BLOCK_COLUMNS / 2, ALL_SUMS = PRODUCT_COLUMNS / 2;
#pragma unroll
  for (auto& tile : sums)
#pragma unroll
    for (int index = 0; index < ALL_SUMS; ++index)
      tile[index] = index + PLANE_SUMS < ALL_SUMS ? tile[(index + PLANE_SUMS) % ALL_SUMS] : 0.0f;
}

inline void compute_strip(const Arguments& args, const Strip& strip, int consumer, Patches& patches,
                          WarpMoments& moments) {
  const Preparation preparation(args, strip, consumer);
  RollingSums sums = {};
#pragma unroll 1
  for (int step = 0; step < strip.steps; ++step) {
    const int plane = strip.first_plane + step - (PLANE_TAPS - 1);
    const bool completes = plane >= strip.first_plane;
    if (Epilogue::POINT_OPERANDS > 0 && completes) prefetch_plane(args, strip, plane);
    if (unsigned(strip.x_plane(args, step)) < args.x_size[0]) add_plane(args, preparation, patches, sums);
    if (completes) store_plane(args, strip, plane, sums, moments);
    move_down(sums);
  }
}

HOPPER_KERNEL hopper_resident(const __grid_constant__ Arguments args) {
  if (threadIdx.x == 0) {
    args.x.prefetch();
    args.w.prefetch();
    filters_landed().initialise(1);
    for (int consumer = 0; consumer < CONSUMERS; ++consumer) patches_of(consumer).initialise();
  }
  run_roles(
      [&] {
        const int consumer = warp_in_warpgroup();  // each has a warp of the producer
        if (consumer >= CONSUMERS || !is_elected_lane()) return;
        if (consumer == 0) copy_filters(args);
        Patches patches = patches_of(consumer);
        for_each_strip(args, consumer, [&](const Strip& strip) { copy_strip(args, strip, patches); });
      },
      [&](int consumer) {
        Patches patches = patches_of(consumer);
        WarpMoments moments(args.destination);
        filters_landed().wait(0);
        for_each_strip(args, consumer,
                       [&](const Strip& strip) { compute_strip(args, strip, consumer, patches, moments); });
        moments.finish();
      });
}
