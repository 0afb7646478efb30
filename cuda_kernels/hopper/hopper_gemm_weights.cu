// The weight gradient as a GEMM on Hopper: rows are a group's output channels, columns (tap, input channel), and
// terms the points of dy. The copy engine gathers the columns from x, a panel of one tap's channels at a time.
// The stack runs over the groups, and over the parts into which the sum is split.
#include "hopper/hopper_main_loop.cuh"

struct Arguments {
  TensorMap left, right;
  Destination destination;
  int64 split_stride;
  Divider points[3], taps[3], tap_panels, groups, column_blocks, row_blocks;
  int padding[3], dilation[3], stride[3];
  int row_pitch;  // between the halves of a group of dy's channels
  int stages_per_split, stages;
  unsigned rows, columns, tiles;
};
static_assert(TERMS_APART && CLUSTER == 1 && STAGE_TERMS == PANEL && BLOCK_COLUMNS % PANEL == 0);

struct Part {
  unsigned split;
  int group, first_stage, stage_count;

  Part(const Arguments& args, const Tile& tile)
      : split(tile.gemm),
        group(args.groups.take(split)),
        first_stage(split * args.stages_per_split),
        stage_count(min(args.stages_per_split, args.stages - first_stage)) {}
};

// Where a panel of columns lies in x. Those past the end repeat the last.
struct Panel {
  int channel;
  short shift[3];

  void find(const Arguments& args, int group, unsigned column) {
    unsigned rest = min(column, args.columns - 1) / PANEL;
    channel = (group * HALVES * args.tap_panels.divisor + args.tap_panels.take(rest)) * PANEL;
    const Point tap(rest, args.taps);
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) shift[axis] = tap.at[axis] * args.dilation[axis];
  }
};

inline void copy_tile(const Arguments& args, const Tile& tile, Stages& stages) {
  const Part part(args, tile);
  Panel panels[BLOCK_COLUMNS / PANEL];
#pragma unroll
  for (int index = 0; index < BLOCK_COLUMNS / PANEL; ++index)
    panels[index].find(args, part.group, tile.first_column + index * PANEL);
#pragma unroll 1
  for (int stage = part.first_stage; stage < part.first_stage + part.stage_count; ++stage) {
    const Point point(stage * STAGE_TERMS, args.points);
    int corner[3];
    find_corner(args, point, corner);
    const Slot slot = stages.fill();
#pragma unroll
    for (int half = 0; half < HALVES; ++half) {
      unsigned target = slot.address + half * HALF_BYTES;
#pragma unroll
      for (int row = 0; row < BLOCK_ROWS; row += PANEL, target += PANEL_BYTES)
        args.left.copy(target, slot.landed, (part.group * HALVES + half) * args.row_pitch + tile.first_row + row,
                       stage * STAGE_TERMS);
#pragma unroll
      for (const Panel& panel : panels) {
        const int channel = panel.channel + half * args.tap_panels.divisor * PANEL;
        if constexpr (GATHERS)
          args.right.gather<RANK>(target, slot.landed, channel, point.sample, corner, panel.shift);
        else
          args.right.copy(target, slot.landed, channel, stage * STAGE_TERMS);
        target += PANEL_BYTES;
      }
    }
  }
}

// The threads of a quad have two columns each of every eight. They trade words, until each has 16 neighbouring bytes.
inline void trade_words(unsigned (&words)[4]) {
#pragma unroll
  for (int lanes = 1, apart = sizeof(Result) / 2; apart < 4; lanes *= 2, apart *= 2) {
    const bool is_upper = lane_index() & lanes;
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if (low & apart) continue;
      const unsigned traded = __shfl_xor_sync(WHOLE_WARP, is_upper ? words[low] : words[low + apart], lanes);
      words[low] = is_upper ? traded : words[low], words[low + apart] = is_upper ? words[low + apart] : traded;
    }
  }
}

// `columns` of the block's columns exist. A sum over samples has one scale for each operand.
inline void store_weights(const Destination& destination, const Sums& sums, const Row (&rows)[2], int first_column,
                          int columns) {
  constexpr int OWN = 16 / sizeof(Result);
  const int member = lane_index() % 4, own_column = OWN == 8 ? 8 * member : member % 2 * 8 + member / 2 * 4;
  const int x_exponent = SCALED_CHANNELS ? __ldg(destination.channel_exponents) : 0;
#pragma unroll
  for (int first = 0; first < BLOCK_COLUMNS; first += 4 * OWN)
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float values[OWN];
#pragma unroll
      for (int index = 0; index < OWN; ++index)
        values[index] = unscaled(sums[sum_index(row, first / 4 + index)], rows[row].exponent, x_exponent);
      auto pack = Pack<Result, OWN>::rounded(values);
      trade_words(pack.words);
      store_words_if(first < columns & rows[row].offset != NOWHERE,
                     destination.writer.result + rows[row].offset + first_column + first + own_column, pack.words);
    }
}

inline void compute_tile(const Arguments& args, const Tile& tile, int consumer, Stages& stages, WarpMoments&) {
  const Part part(args, tile);
  const int first_row = consumer * ROW_TILES * 64;
  Sums totals[ROW_TILES] = {};
  sum_tile(stages, part.stage_count, first_row, totals);
#pragma unroll
  for (int index = 0; index < ROW_TILES; ++index) {
    Row rows[2];
    find_rows(args, tile.first_row + first_row + 64 * index, part.split * args.split_stride, rows,
              [&](unsigned row) { return Point(0, 0, 0, part.group * args.rows + row); });
    store_weights(args.destination, totals[index], rows, tile.first_column, args.columns - tile.first_column);
  }
}

HOPPER_KERNEL hopper_gemm_weights(const __grid_constant__ Arguments args) { run_gemm(args); }
