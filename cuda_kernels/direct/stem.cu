// A convolution of very few channels on the tensor cores, in one pass over tensors of any strides.
//
// A persistent block keeps the whole filter in shared memory, and there too a patch: a tile of x with its halo. Its
// warps gather the products' rows from the patch, a word at a time. A word is a float32, or the 16-bit values of two
// neighbouring taps.
#include "common/early_start.cuh"
#include "direct/runs.cuh"
#include "direct/words.cuh"

struct Arguments {
  const Source* x;
  const Source* w;
  Writer writer;
  TensorStrides x_strides, w_strides, y_strides;
  Divider sample_tiles[3];
  int x_size[3], y_size[3], padding[3], depth_stride, columns;
  unsigned tiles;
};

constexpr int THREADS = TILE_H * TILE_W, WARPS = THREADS / WARP;
constexpr int ROW_WORDS = ceil_div(TAPS_W, PER_WORD), WORDS = CHANNELS * TAPS_D * TAPS_H * ROW_WORDS;
constexpr int STEP_WORDS = 8, STEPS = ceil_div(WORDS, STEP_WORDS);
constexpr int PATCH_H = (TILE_H - 1) * STRIDE_H + TAPS_H, PATCH_W = (TILE_W - 1) * STRIDE_W + TAPS_W;
// The threads fetch LINES rows of SPAN points at a time.
constexpr int ROW_ROUNDS = ceil_div(PATCH_H, LINES), COLUMN_ROUNDS = ceil_div(PATCH_W, SPAN),
              PLANES = CHANNELS * TAPS_D;
// A warp takes 32 points and COLUMNS output channels at a time. A thread has sums of 4 of those points.
constexpr int OWN_POINTS = 4, PRODUCTS = COLUMNS / 8;

// Where a word of the filter finds its values, from a window's corner, and which of their bits it takes.
struct Term {
  unsigned byte_offset, mask;
};

struct Shared {
  // Rows of an odd number of chunks keep ldmatrix free of conflicts.
  alignas(16) unsigned filter[HALVES][PASSES * COLUMNS][STEPS * STEP_WORDS + 4];
  alignas(16) Term terms[STEPS][4][2];
  unsigned patch[PLANES][PATCH_H][PITCH];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

using Fetched = unsigned[ROW_ROUNDS * COLUMN_ROUNDS][PLANES];
using Sums = float[2][PRODUCTS][4];

// The output channel of a thread's sum. Those of one store are neighbours.
constexpr int column_of(int quarter, int sum) {
  return (sum / RESULT_VEC_SIZE * 4 + quarter) * RESULT_VEC_SIZE + sum % RESULT_VEC_SIZE;
}

// A thread's points in the tile, likewise. The two parts share no bit, so their offsets add up.
inline int first_own_point() { return threadIdx.x / WARP * WARP + lane() / 4 * RESULT_RUN; }
constexpr int own_point(int index) { return index / RESULT_RUN * 8 * RESULT_RUN + index % RESULT_RUN; }
constexpr int corner_of(int point) { return point / TILE_W * STRIDE_H * PITCH + point % TILE_W * STRIDE_W; }

inline void stage_filter(const Arguments& args, Shared& shared) {
#pragma unroll(ceil_div(STEPS* STEP_WORDS, WARP) < 6 ? 6 : 2)
  for (int first = 0; first < STEPS * STEP_WORDS; first += WARP) {
    const unsigned word = first + lane(), line = word / ROW_WORDS;
    const int w = word % ROW_WORDS * PER_WORD, h = line % TAPS_H, plane = line / TAPS_H;
    const Source* taps =
        args.w + Point(0, plane % TAPS_D, h, w).offset(args.w_strides) + plane / TAPS_D * args.w_strides.channel;
    const bool exists = word < WORDS, has_second = exists & PER_WORD == 2 & w + 1 < TAPS_W;
    if (threadIdx.x < WARP & word < STEPS * STEP_WORDS)
      shared.terms[word / STEP_WORDS][word % 4][word / 4 % 2] = {exists * 4u * ((plane * PATCH_H + h) * PITCH + w),
                                                                 !exists                      ? 0
                                                                 : has_second | PER_WORD == 1 ? ~0u
                                                                                              : 0xffff};
#pragma unroll(8)
    for (int turn = 0; turn < PASSES * COLUMNS / WARPS; ++turn) {
      const int row = turn * WARPS + threadIdx.x / WARP, own = row % COLUMNS;
      const int column = row - own + column_of(own / 2 % 4, own / 8 * 2 + own % 2);
      const Source* tap = taps + column * args.w_strides.outer;
      unsigned bits = load_bits_if(exists & column < args.columns, tap);
      if constexpr (PER_WORD == 2)
        bits |= load_bits_if(has_second & column < args.columns, tap + args.w_strides.space[2]) << 16;
      if (word >= STEPS * STEP_WORDS) continue;
      Words<1> weight;
      weight.set(0, rounded_word(bits));
#pragma unroll
      for (int half = 0; half < HALVES; ++half) shared.filter[half][row][word] = weight.halves[half][0];
    }
  }
}

inline Point first_point_of(const Arguments& args, unsigned tile) {
  Point point(tile, args.sample_tiles);
  point.at[1] *= TILE_H, point.at[2] *= TILE_W;
  return point;
}

// Call visit(round, row, column, whether the patch has that point) on each of this thread's.
template <class Visit> inline void for_own_patch_points(Visit visit) {
  const int line = threadIdx.x / SPAN, place = threadIdx.x % SPAN;
#pragma unroll
  for (int round = 0; round < ROW_ROUNDS * COLUMN_ROUNDS; ++round) {
    const int row = round / COLUMN_ROUNDS * LINES, column = round % COLUMN_ROUNDS * SPAN;
    visit(round, row + line, column + place, line < min(LINES, PATCH_H - row) & place < min(SPAN, PATCH_W - column));
  }
}

inline void fetch_patch(const Arguments& args, unsigned tile, Fetched& fetched) {
  const Point first = first_point_of(args, tile);
  const Point corner(first.sample, first.at[0] * args.depth_stride - args.padding[0],
                     first.at[1] * STRIDE_H - args.padding[1], first.at[2] * STRIDE_W - args.padding[2]);
  const TensorStrides& strides = args.x_strides;
  const Source* own =
      args.x + corner.offset(strides) + Point(0, 0, threadIdx.x / SPAN, threadIdx.x % SPAN).offset(strides);
  for_own_patch_points([&](int round, int row, int column, bool exists) {
    const bool inside = exists & tile < args.tiles & unsigned(corner.at[1] + row) < args.x_size[1] &
                        unsigned(corner.at[2] + column) < args.x_size[2];
    const Point shift(0, 0, round / COLUMN_ROUNDS * LINES, round % COLUMN_ROUNDS * SPAN);
    const Source* source = own + shift.offset(strides);
#pragma unroll
    for (int plane = 0; plane < PLANES; ++plane) {
      const bool has_plane = RANK < 3 || unsigned(corner.at[0] + plane % TAPS_D) < args.x_size[0];
      const int64 offset = plane / TAPS_D * strides.channel + plane % TAPS_D * strides.space[0];
      fetched[round][plane] = load_pack_if<1>(inside & has_plane, source + offset).words[0];
    }
  });
}

// A 16-bit value is the first of its own word, and the second of the one before.
inline void stage_patch(const Fetched& fetched, Shared& shared) {
  for_own_patch_points([&](int round, int row, int column, bool exists) {
#pragma unroll
    for (int plane = 0; plane < PLANES; ++plane) {
      unsigned* word = &shared.patch[plane][row][column];
      unsigned short* half = reinterpret_cast<unsigned short*>(word);
      if (PER_WORD == 1 & exists) *word = rounded_word(fetched[round][plane]);
      if (PER_WORD == 2 & exists) half[0] = fetched[round][plane];
      if (PER_WORD == 2 & exists & column > 0) half[-1] = fetched[round][plane];
    }
  });
}

// The compiler must not know that `zero` is, or it would keep all that one pass gathers in registers for the next.
inline void multiply(const Shared& shared, int pass, unsigned zero, Sums& sums) {
  const unsigned* corner = shared.patch[0][0] + corner_of(first_own_point()) + pass * zero;
  const unsigned* own_row = &shared.filter[0][pass * COLUMNS + lane() / 16 * 8 + lane() % 8][lane() / 8 % 2 * 4];
  const unsigned filter = __cvta_generic_to_shared(own_row);
#pragma unroll
  for (int step = 0; step < STEPS; ++step) {
    // Zero weights alone would pass on a NaN from beyond the window.
    const bool is_masked = TAPS_W % PER_WORD || (step + 1) * STEP_WORDS > WORDS;
    Words<4> left[2];
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const Term term = shared.terms[step][lane() % 4][side];
#pragma unroll
      for (int index = 0; index < OWN_POINTS; ++index) {
        const unsigned word = bytes_after(corner, term.byte_offset)[corner_of(own_point(index))];
        left[index / 2].set(2 * side + index % 2, is_masked ? word & term.mask : word);
      }
    }
#pragma unroll
    for (int pair = 0; pair < PRODUCTS; pair += 2) {
      unsigned right[HALVES][4];
#pragma unroll
      for (int half = 0; half < HALVES; ++half)
        load_matrices<false>(right[half], filter + half * sizeof(shared.filter[0]) +
                                              pair * 8 * sizeof(shared.filter[0][0]) + step * STEP_WORDS * 4);
      for_each_part([&](int left_half, int right_half) {
#pragma unroll
        for (int each = 0; each < 4; ++each)
          add_product(sums[each % 2][pair + each / 2], left[each % 2].halves[left_half],
                      right[right_half] + each / 2 * 2);
      });
    }
  }
}

inline void store_sums(const Arguments& args, const Point& first, int pass, const Sums& sums) {
  constexpr int RUNS = OWN_POINTS / RESULT_RUN, VECTORS = 2 * PRODUCTS / RESULT_VEC_SIZE;
  const Epilogue& epilogue = args.writer.epilogue;
  const auto channel_of = [&](int vector) { return pass * COLUMNS + column_of(lane() % 4, vector * RESULT_VEC_SIZE); };
  const auto exists = [&](int vector) { return WHOLE_PASSES || channel_of(vector) < args.columns; };
  Point points[RUNS];
  bool inside[RUNS];
#pragma unroll
  for (int run = 0; run < RUNS; ++run) {
    const int point = first_own_point() + own_point(run * RESULT_RUN);
    const int h = first.at[1] + point / TILE_W, w = first.at[2] + point % TILE_W;
    inside[run] = h < args.y_size[1] & w < args.y_size[2];
    points[run] = inside[run] ? Point(first.sample, first.at[0], h, w) : first;
  }
  // All operands are loaded before the stores, which loads cannot pass.
  ResultRun results[RUNS][VECTORS];
#pragma unroll
  for (int vector = 0; vector < VECTORS; ++vector) {
    const int channel = exists(vector) ? channel_of(vector) : 0;
    const auto by_channel = epilogue.by_channel<RESULT_VEC_SIZE>(channel);
#pragma unroll
    for (int run = 0; run < RUNS; ++run)
      results[run][vector] = finished_run(epilogue, points[run], channel, by_channel, [&](int along, int across) {
        const int point = run * RESULT_RUN + along, sum = vector * RESULT_VEC_SIZE + across;
        return sums[point / 2][sum / 2][point % 2 * 2 + sum % 2];
      });
  }
  const int64 channel_stride = RESULT_VEC_SIZE > 1 ? 1 : args.y_strides.channel;
#pragma unroll
  for (int run = 0; run < RUNS; ++run) {
    Result* y = args.writer.result + points[run].offset(args.y_strides) + channel_of(0) * channel_stride;
#pragma unroll
    for (int vector = 0; vector < VECTORS; ++vector)
      store_words_if(inside[run] & exists(vector), y + column_of(0, vector * RESULT_VEC_SIZE) * channel_stride,
                     results[run][vector].words);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) stem(const __grid_constant__ Arguments args) {
  await_previous_kernel();
  extern __shared__ Chunk memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  Fetched fetched;
  fetch_patch(args, blockIdx.x, fetched);
  stage_filter(args, shared);
  for (unsigned tile = blockIdx.x; tile < args.tiles; tile += gridDim.x) {
    stage_patch(fetched, shared);
    __syncthreads();
    fetch_patch(args, tile + gridDim.x, fetched);
#pragma unroll 1
    for (int pass = 0; pass < PASSES; ++pass) {
      Sums sums = {};
      multiply(shared, pass, args.tiles >> 31, sums);
      store_sums(args, first_point_of(args, tile), pass, sums);
    }
    __syncthreads();
  }
}
