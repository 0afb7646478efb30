// F(2, 3) down the rows of an image, direct along its other axes, with V and M never leaving the registers.
//
// A tile is two outputs, one above the other. A block takes up to 128 tiles, and copies the patch of x under them
// once for all the taps along the width. Warps load rows d0..d3 of their tiles from it, and form wgmma's left operands:
//
//   V0 = d2 - d0    V1 = d2 + d1    V2 = d2 - d1    V3 = d3 - d1
//   y0 = M0 + 2 (M1 + M2)           y1 = M3 + 2 (M1 - M2)
//
// Four products do the work of six. With two PASSES, M1 and M2 are finished first, and become the start of y0 and y1,
// to which M0 and M3 are then added. That needs no more registers than a direct sum, and so allows twice the columns.
#include "common/borders.cuh"
#include "hopper/hopper_moments.cuh"
#include "hopper/hopper_prologue.cuh"
#include "common/tensor_cores.cuh"

// x is seen as one tall image of all its samples' and planes' rows. So is the grid of tiles, which is cut into
// segments, those into strips, and those into blocks. The structs mirror nodes/hopper/winograd_fused.py.
struct Arguments {
  TensorMap x, front, back, u;  // the first and the last planes of x may lie in tensors of their own
  Destination destination;
  Prologue prologue;
  unsigned char* overflows;  // for each block of tiles, and each quad of threads
  Divider column_blocks, groups, width_blocks, segment_blocks, block_width, tile_rows, planes, interleaved_segments;
  Divider patch_width;
  int x_size[3], y_size[2], padding[3];    // (D, H, W), (H, W) of y, and (D, H, W)
  int taps[2], dilation[2], tap_pitch[2];  // (D, W)
  int block_tiles, patch_lines, segment_rows, segments;
  int front_planes, back_planes;
  int group_terms, columns, padded_columns;
  unsigned tiles;
};

constexpr int POSITIONS = 4 / PASSES;
constexpr int position_at(int pass, int index) {
  const int order = pass * POSITIONS + index;
  return order < 2 ? order + 1 : order == 2 ? 0 : 3;
}

using Patches = Ring<PATCHES, PATCH_BYTES, 1>;
using Filters = Ring<STAGES, POSITIONS * COLUMN_BYTES, CLUSTER>;

// Lanes whose row is padding read zeros, at the place in the swizzle that keeps them on their own banks.
constexpr int ZEROS = Patches::BYTES + Filters::BYTES, BARRIERS = ZEROS + SWIZZLE_PERIOD;
constexpr int OVERFLOW_FLAG = BARRIERS + Patches::BARRIER_BYTES + Filters::BARRIER_BYTES;
static_assert(OVERFLOW_FLAG + 4 <= SHARED_BYTES && ZEROS % SWIZZLE_PERIOD == 0 && STEPS % 2 == 0);

struct Rings {
  Patches patches{shared_start(), shared_start() + BARRIERS};
  Filters filters{shared_start() + Patches::BYTES, shared_start() + BARRIERS + Patches::BARRIER_BYTES};
};

// A row of tiles, from its number in the whole grid.
struct TileRow {
  unsigned sample;
  int top, plane;  // of its outputs

  TileRow(const Arguments& args, unsigned number)
      : sample(number), top(2 * args.tile_rows.take(sample)), plane(args.planes.take(sample)) {}

  // Where d0 lies in the tall image, for the first tap along the depth.
  int x_row(const Arguments& args) const {
    return (int(sample) * args.x_size[0] + plane - args.padding[0]) * args.x_size[1] + top - args.padding[1];
  }
};

struct Block {
  int first_column, group, left, first_row;
  int skipped, tiles;  // of its first row, and its own

  Block(const Arguments& args, unsigned index) {
    first_column = args.column_blocks.take(index) * BLOCK_COLUMNS;
    group = args.groups.take(index);
    index = index * CLUSTER + cluster_rank();
    const unsigned turn = args.interleaved_segments.take(index);
    left = args.width_blocks.take(index) * args.block_width.divisor;
    unsigned in_segment = args.segment_blocks.take(index) * args.block_tiles;
    const int remaining = args.segment_rows * args.block_width.divisor - in_segment;
    skipped = args.block_width.take(in_segment);
    index = index * args.interleaved_segments.divisor + turn;
    // A block past the last still fetches its share of the filters for the cluster.
    const bool exists = index < args.segments;
    tiles = exists ? min(args.block_tiles, remaining) : 0;
    first_row = exists ? index * args.segment_rows + in_segment : 0;
  }
};

// One of a block's 128 tiles. Those that do not exist stand at the start of its first row.
struct Tile {
  unsigned row;
  int column;
  bool exists;

  Tile(const Arguments& args, const Block& block, int number)
      : row(block.skipped + number), column(args.block_width.take(row)) {
    exists = number < block.tiles & block.left + column < args.y_size[1];
    if (!exists) row = column = 0;
  }
};

// Where a block's patch begins for one tap along the depth. With ends or a border there, a block keeps to one plane.
struct PatchSource {
  const TensorMap* map;
  int row;

  PatchSource(const Arguments& args, const TileRow& first, int d)
      : map(&args.x), row(first.x_row(args) + d * args.dilation[0] * args.x_size[1]) {
    const int plane = first.plane - args.padding[0] + d * args.dilation[0], sample = first.sample;
    row += (beyond_border(0, plane, args.x_size[0]) - plane) * args.x_size[1];
    if constexpr (HAS_ENDS) {
      if (plane < args.front_planes)
        map = &args.front, row -= sample * (args.x_size[0] - args.front_planes) * args.x_size[1];
      else if (plane >= args.x_size[0] - args.back_planes)
        map = &args.back, row -= (sample + 1) * (args.x_size[0] - args.back_planes) * args.x_size[1];
    }
  }
};

inline void copy_block(const Arguments& args, const Block& block, Rings& rings) {
  const TileRow first(args, block.first_row);
#pragma unroll 1
  for (int pass = 0; pass < PASSES; ++pass)
#pragma unroll 1
    for (int d = 0; d < args.taps[0]; ++d)
#pragma unroll 1
      for (int term = 0; term < args.group_terms; term += STAGE_TERMS) {
        const Slot patch = rings.patches.fill(args.patch_lines * LINE_BYTES);
        const PatchSource source(args, first, d);
        source.map->copy(patch.address, patch.landed, block.group * args.group_terms + term,
                         block.left - args.padding[2], source.row);
#pragma unroll 1
        for (int w = 0; w < args.taps[1]; ++w) {
          // U's taps count from the filter's end.
          const int tap = (args.taps[0] - 1 - d) * args.tap_pitch[0] + (args.taps[1] - 1 - w) * args.tap_pitch[1];
          const Slot slot = rings.filters.fill(POSITIONS * COPIED_COLUMN_BYTES);
#pragma unroll
          for (int index = 0; index < POSITIONS; ++index) {
            const int matrix = position_at(pass, index) * args.groups.divisor + block.group;
            copy_columns(args.u, slot.address + index * COLUMN_BYTES, slot.landed, tap + term,
                         matrix * args.padded_columns + block.first_column);
          }
        }
      }
}

// The consumers apply the prologue together, to each patch that lands. Rows outside the image are never read, so only
// columns need telling apart. With operands that vary by sample, a block keeps to one plane.
class Preparation {
 public:
  Preparation(const Arguments& args, const Block& block)
      : sample_(TileRow(args, block.first_row).sample), first_channel_(block.group * args.group_terms) {
    if constexpr (HAS_PROLOGUE)
      lines_.mark(args.patch_lines, args.patch_width,
                  [&](int, int column) { return unsigned(block.left - args.padding[2] + column) < args.x_size[2]; });
  }

  void apply(const Arguments& args, unsigned patch, int term) const {
    if constexpr (HAS_PROLOGUE) {
      lines_.apply(args.prologue, patch, sample_, first_channel_ + term, args.group_terms - term);
      lines_.publish(0);
    }
  }

 private:
  PatchShare<CONSUMERS * WARPGROUP> lines_;
  unsigned sample_, first_channel_;
};

// The tile whose lines this lane points ldmatrix at.
class Reader {
 public:
  Reader(const Arguments& args, const Block& block, int consumer) {
    const Tile tile(args, block, 64 * consumer + threadIdx.x % WARPGROUP / WARP * 16 + lane_index() % 16);
    const TileRow row(args, block.first_row + tile.row);
    const int patch_row = row.x_row(args) - TileRow(args, block.first_row).x_row(args);
    offset_ = (patch_row * args.patch_width.divisor + tile.column) * LINE_BYTES + lane_index() / 16 * 16;
    plane_ = row.plane - args.padding[0];
    top_ = row.top - args.padding[1];
    left_ = block.left + tile.column - args.padding[2];
  }

  // Of d0..d3 at one tap, for the first 16 terms.
  void find_lines(const Arguments& args, unsigned patch, int d, int w, unsigned (&lines)[4]) const {
    const bool has_plane = has_border(0) | unsigned(plane_ + d * args.dilation[0]) < args.x_size[0];
    const int column = beyond_border(2, left_ + w * args.dilation[1], args.x_size[2]) - left_;
#pragma unroll
    for (int row = 0; row < 4; ++row) {
      // Only a last row that serves no result can fall before the patch.
      const int down = beyond_border(1, top_ + row, args.x_size[1]) - top_;
      const unsigned offset = swizzled(offset_ + (down * args.patch_width.divisor + column) * LINE_BYTES);
      const bool inside = has_plane & down >= 0 & unsigned(top_ + down) < args.x_size[1];
      lines[row] = inside ? patch + offset : shared_start() + ZEROS + offset % SWIZZLE_PERIOD;
    }
  }

 private:
  unsigned offset_;
  int plane_, top_, left_;
};

using Fragment = unsigned[4];

// first · factor + second, on pairs of 16-bit values, rounded once. The result has an operand of its own: with
// `second` updated in place, NVRTC 13.3 and later wait for each product that reads it.
inline unsigned pair_fma(unsigned first, unsigned factor, unsigned second) {
  unsigned result;
  if constexpr (IS_SAME<Operand, float16>)
    asm volatile("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(first), "r"(factor), "r"(second));
  else
    asm volatile("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(first), "r"(factor), "r"(second));
  return result;
}

// `gain` is a pair of ones, or of halves.
inline void transform(int position, const Fragment (&d)[4], unsigned gain, Fragment& v) {
  constexpr unsigned SIGNS = 0x80008000u;
#pragma unroll
  for (int word = 0; word < 4; ++word)
    v[word] = pair_fma(d[position == 0 ? 0 : 1][word], position == 1 ? gain : gain ^ SIGNS,
                       pair_fma(d[position == 3 ? 3 : 2][word], gain, SIGNS));
}

template <int PASS> inline void load_rows(const unsigned (&lines)[4], int step, Fragment (&d)[4]) {
#pragma unroll
  for (int row = 0; row < 4; ++row)
    if (PASS == PASSES - 1 || row == 1 || row == 2) load_matrices<false>(d[row], lines[row] ^ step * STEP_BYTES);
}

template <int PASS>
inline void sum_pass(const Arguments& args, const Preparation& preparation, const Reader& reader, unsigned gain,
                     Rings& rings, Sums (&sums)[POSITIONS]) {
  Fragment v[2][POSITIONS];  // the tensor cores read one set while the next is made
  bool holds_filters = false;
#pragma unroll 1
  for (int d = 0; d < args.taps[0]; ++d)
#pragma unroll 1
    for (int term = 0; term < args.group_terms; term += STAGE_TERMS) {
      const unsigned patch = rings.patches.take();
      preparation.apply(args, patch, term);
#pragma unroll 1
      for (int w = 0; w < args.taps[1]; ++w) {
        unsigned lines[4];
        Fragment rows[4];
        reader.find_lines(args, patch, d, w, lines);
        load_rows<PASS>(lines, 0, rows);
        const int64 filters = lines_at(rings.filters.take());
#pragma unroll
        for (int step = 0; step < STEPS; ++step) {
#pragma unroll
          for (int index = 0; index < POSITIONS; ++index)
            transform(position_at(PASS, index), rows, gain, v[step % 2][index]);
          open_products();
#pragma unroll
          for (int index = 0; index < POSITIONS; ++index)
            Wgmma::multiply(sums[index], v[step % 2][index], filters + (index * COLUMN_BYTES + step * STEP_BYTES) / 16);
          close_products();
          if (step + 1 < STEPS) load_rows<PASS>(lines, step + 1, rows);
          wait_for_products<1>();
          if (step == 0) rings.filters.release(holds_filters);
        }
        holds_filters = true;
      }
      rings.patches.release();
    }
  wait_for_sums(sums);
  rings.filters.release();
}

// Leaves y0 and y1, times `gain`, in the first two sums.
inline void sum_block(const Arguments& args, const Preparation& preparation, const Reader& reader, unsigned gain,
                      Rings& rings, Sums (&sums)[POSITIONS]) {
  sum_pass<0>(args, preparation, reader, gain, rings, sums);
#pragma unroll
  for (int index = 0; index < BLOCK_COLUMNS / 2; ++index) {
    const float even = sums[0][index] + sums[1][index], odd = sums[0][index] - sums[1][index];
    sums[0][index] = PASSES == 1 ? 2.0f * even + sums[POSITIONS - 2][index] : 2.0f * even;
    sums[1][index] = PASSES == 1 ? 2.0f * odd + sums[POSITIONS - 1][index] : 2.0f * odd;
  }
  if constexpr (PASSES == 2) sum_pass<1>(args, preparation, reader, gain, rings, sums);
}

inline void raise_overflow_flag() {
  for (int rank = 0; rank < CLUSTER; ++rank)
    asm volatile("st.shared::cluster.u32 [%0], 1;" ::"r"(address_in_block(shared_start() + OVERFLOW_FLAG, rank))
                 : "memory");
  asm volatile("fence.acq_rel.cluster;" ::: "memory");
}

// V overflows where x is above half its type's range, and halving x first would cost its smallest values a bit.
// So a cluster that met a sum which is not finite goes round again with x halved, and rewrites those rows alone.
template <int UNROLLED, class Round> inline void run_rounds(Round round) {
#pragma unroll UNROLLED
  for (int halved = 0; halved < 2; ++halved) {
    round(halved);
    synchronise_cluster();
    if (!*reinterpret_cast<volatile int*>(shared_memory + OVERFLOW_FLAG)) break;
  }
}

// The rows of y that a thread has sums of: the upper and the lower output of each of its two tiles.
// A set of them is a mask, with bit 2·tile + output for each.
struct Outputs {
  Row upper[2], lower[2];

  Outputs(const Arguments& args, const Block& block, int consumer, unsigned wanted) {
#pragma unroll
    for (int index = 0; index < 2; ++index) {
      const Tile tile(args, block, 64 * consumer + own_first_row() + 8 * index);
      const TileRow row(args, block.first_row + tile.row);
#pragma unroll
      for (int output = 0; output < 2; ++output)
        if (tile.exists & row.top + output < args.y_size[0] & wanted >> 2 * index + output)
          (output ? lower : upper)[index] =
              Row(args.destination, Point(row.sample, row.plane, row.top + output, block.left + tile.column));
    }
  }

  // A V that is not finite spoils all its columns, so each quad's first is enough to look at. A run of points that
  // is stored at once is also redone as one.
  unsigned not_finite(const Sums (&sums)[POSITIONS]) const {
    unsigned mask = 0;
#pragma unroll
    for (int bit = 0; bit < 4; ++bit)
      mask |= ((bit % 2 ? lower : upper)[bit / 2].offset != NOWHERE & !isfinite(sums[bit % 2][bit / 2 * 2])) << bit;
    mask = __shfl_sync(WHOLE_WARP, mask, 0, 4);
#pragma unroll
    for (int step = 1; step < RUN_POINTS; step *= 2) mask |= __shfl_xor_sync(WHOLE_WARP, mask, 4 * step);
    return mask;
  }
};

inline void compute_block(const Arguments& args, unsigned number, int consumer, bool halved, Rings& rings,
                          WarpMoments& moments) {
  const Block block(args, number);
  const int first_channel = block.group * args.columns + block.first_column,
            columns = args.columns - block.first_column;
  if constexpr (Epilogue::POINT_OPERANDS > 0) {
    const Outputs outputs(args, block, consumer, ~0u);
    prefetch_operands(args.destination, outputs.upper, first_channel, columns);
    prefetch_operands(args.destination, outputs.lower, first_channel, columns);
  }
  const float gain = halved ? 0.5f : 1.0f;
  Sums sums[POSITIONS] = {};
  sum_block(args, Preparation(args, block), Reader(args, block, consumer), round_pair<Operand>(gain, gain), rings,
            sums);

  unsigned char& overflows = args.overflows[(int64(number) * CLUSTER + cluster_rank()) * 64 + threadIdx.x / 4];
  const Outputs outputs(args, block, consumer, halved ? overflows : ~0u);
  const unsigned redone = halved ? 0 : outputs.not_finite(sums);
  if (halved) {
#pragma unroll
    for (int index = 0; index < BLOCK_COLUMNS; ++index) sums[index % 2][index / 2] *= 2.0f;
  } else if (threadIdx.x % 4 == 0) {
    overflows = redone;
    if (redone) raise_overflow_flag();
  }
  // Rows that will be written again give their moments then.
  unsigned samples[4];
#pragma unroll
  for (int bit = 0; bit < 4; ++bit)
    samples[bit % 2 * 2 + bit / 2] =
        redone >> bit & 1 ? NO_SAMPLE : (bit % 2 ? outputs.lower : outputs.upper)[bit / 2].sample;
  const Stored results[] = {store_sums(args.destination, sums[0], 1, outputs.upper, first_channel, columns),
                            store_sums(args.destination, sums[1], 0, outputs.lower, first_channel, columns)};
  moments.add(results, samples, first_channel, columns);
}

HOPPER_KERNEL winograd_fused(const __grid_constant__ Arguments args) {
  Rings rings;
  if (threadIdx.x == 0) {
    args.x.prefetch();
    args.u.prefetch();
    rings.patches.initialise();
    rings.filters.initialise();
    *reinterpret_cast<int*>(shared_memory + OVERFLOW_FLAG) = 0;
    if constexpr (CLUSTER > 1) asm volatile("fence.acq_rel.cluster;" ::: "memory");  // the other block may raise it
  }
  if (threadIdx.x < SWIZZLE_PERIOD / 4) reinterpret_cast<int*>(shared_memory + ZEROS)[threadIdx.x] = 0;
  run_roles(
      [&] {
        run_rounds<2>([&](bool) {  // unrolled, or the compiler loses sight of the elected lane
          if (is_elected())
            for_each_tile(args.tiles, [&](unsigned index) { copy_block(args, Block(args, index), rings); });
        });
        if (is_elected()) rings.filters.drain();
      },
      [&](int consumer) {
        WarpMoments moments(args.destination);
        run_rounds<1>([&](bool halved) {
          for_each_tile(args.tiles,
                        [&](unsigned index) { compute_block(args, index, consumer, halved, rings, moments); });
        });
        moments.finish();
      });
}
