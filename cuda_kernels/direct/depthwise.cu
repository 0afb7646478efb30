// Depthwise convolution in either memory order. A thread keeps ROWS × POINTS results for VEC_SIZE channels, and slides
// the filter over them, so it loads and converts each value once. A load takes those channels, or else RUN points.
#include "common/early_start.cuh"
#include "direct/runs.cuh"

struct Arguments {
  const Source* source;
  const Source* weights;  // at the first tap. A data gradient mirrors the filter by a negative TAP_STEP.
  Writer writer;
  TensorStrides source_strides, result_strides;
  // Threads are numbered (sample, slab of channels, D, band of rows and run along W, pack in the slab). Neighbouring
  // bands read some of the same values, which they then find in L1.
  Divider slab_packs, bands, runs, depth, slabs;
  unsigned threads, block_threads;
  int source_size[3], padding[3], taps[2], dilation[2], stride[2], result_size[2];
};

// TAP_ROWS of the filter's rows are taken at once: all, or one. A row's loads start SKEW early, to be aligned.
constexpr int SOURCE_ROWS = (ROWS - 1) * ROW_STRIDE + TAP_ROWS, WINDOW = (POINTS - 1) * STRIDE + TAPS;
constexpr int LOADS = ceil_div(SKEW + WINDOW, RUN);

using Sums = float[ROWS][POINTS][VEC_SIZE];
using SourceRow = Pack<Source, VEC_SIZE * RUN>[LOADS];
using FilterRow = Pack<Source, VEC_SIZE>[TAPS];

// `source` is at column `first`. Only the columns before FIRST_INNER and from END_INNER on can be padding.
inline void load_row(const Source* source, bool has_row, int first, int width, SourceRow& row) {
#pragma unroll
  for (int load = 0; load < LOADS; ++load) {
    const int column = load * RUN;
    const bool inside = (column >= FIRST_INNER && column < END_INNER) || unsigned(first + column) < width;
    row[load] = load_pack_if<VEC_SIZE * RUN>(has_row & inside, source + int64(column) * SOURCE_STEP);
  }
}

inline void add_row(const SourceRow& row, const FilterRow& filter, float (&sums)[POINTS][VEC_SIZE]) {
#pragma unroll
  for (int tap = 0; tap < TAPS; ++tap)
#pragma unroll
    for (int point = 0; point < POINTS; ++point) {
      const int column = SKEW + point * STRIDE + tap;
#pragma unroll
      for (int element = 0; element < VEC_SIZE; ++element)
        sums[point][element] += row[column / RUN][column % RUN + element] * filter[tap][element];
    }
}

// Loads run ROWS_AHEAD of the products, as a few warps with many registers cannot hide them otherwise.
inline void add_window(const Arguments& args, const Point& first, int channel, const Source* weights, Sums& sums) {
  const Source* source = args.source + first.offset(args.source_strides) + channel * args.source_strides.channel;
  const int64 row_step = args.dilation[1] * args.source_strides.space[1];
  SourceRow rows[SOURCE_ROWS];
  FilterRow filter[TAP_ROWS];
#pragma unroll
  for (int next = 0; next < SOURCE_ROWS + ROWS_AHEAD; ++next, source += row_step) {
    if (next < SOURCE_ROWS) {
      const bool has_row = RANK == 1 || unsigned(first.at[1] + next * args.dilation[1]) < args.source_size[1];
      load_row(source, has_row, first.at[2], args.source_size[2], rows[next]);
    }
    // The weights come from L1, and need less of a lead.
    if (const int tap_row = next - ROWS_AHEAD + 1; tap_row < TAP_ROWS && tap_row >= 0)
#pragma unroll
      for (int tap = 0; tap < TAPS; ++tap)
        filter[tap_row][tap] = load_pack_if<VEC_SIZE>(true, weights + int64(tap_row * TAPS + tap) * TAP_STEP);
#pragma unroll
    for (int tap_row = 0; tap_row < TAP_ROWS; ++tap_row)
      if (const int row = taker(next - ROWS_AHEAD, tap_row, ROW_STRIDE, ROWS); row >= 0)
        add_row(rows[next - ROWS_AHEAD], filter[tap_row], sums[row]);
  }
}

// A row's operands are all loaded before its stores, which loads cannot pass. `result` may be in shared memory.
inline void store_sums(const Arguments& args, Point first, int channel, const Sums& sums, Result* result) {
  constexpr int VECTORS = VEC_SIZE / RESULT_VEC_SIZE, RUNS = POINTS / RESULT_RUN;
  const int width = args.result_size[1];
  Epilogue::ByChannel<RESULT_VEC_SIZE> by_channel[VECTORS];
  args.writer.load_by_channel<RESULT_VEC_SIZE>(channel, by_channel);
#pragma unroll
  for (int row = 0; row < ROWS; ++row, ++first.at[1], result += args.result_strides.space[1]) {
    if (row > 0 && first.at[1] >= args.result_size[0]) break;
    ResultRun runs[RUNS * VECTORS];
#pragma unroll
    for (int index = 0; index < RUNS * VECTORS; ++index) {
      const int point = index / VECTORS * RESULT_RUN, element = index % VECTORS * RESULT_VEC_SIZE;
      Point at = first;
      at.at[2] = point < INNER_POINTS ? first.at[2] + point : min(first.at[2] + point, width - RESULT_RUN);
      runs[index] = finished_run(args.writer.epilogue, at, channel + element, by_channel[index % VECTORS],
                                 [&](int along, int across) { return sums[row][point + along][element + across]; });
    }
#pragma unroll
    for (int index = 0; index < RUNS * VECTORS; ++index) {
      const int point = index / VECTORS * RESULT_RUN, element = index % VECTORS * RESULT_VEC_SIZE;
      const bool exists = point < INNER_POINTS || first.at[2] + point < width;
      Result* target = result + int64(point) * RESULT_STEP + element * args.result_strides.channel;
      if constexpr (!STAGED)
        store_words_if(exists, target, runs[index].words);
      else if (exists)
        runs[index].store(target);
    }
  }
}

// Where a thread's results begin.
struct Place {
  Point first;
  int channel;

  Place(const Arguments& args, unsigned thread) {
    const int pack = CHANNELS_FAST ? args.slab_packs.take(thread) : 0;
    if constexpr (CHANNELS_FAST) first.at[1] = args.bands.take(thread) * ROWS;
    first.at[2] = args.runs.take(thread) * POINTS;
    if constexpr (!CHANNELS_FAST) first.at[1] = args.bands.take(thread) * ROWS;
    if constexpr (RANK > 2) first.at[0] = args.depth.take(thread);
    channel = (args.slabs.take(thread) * args.slab_packs.divisor + pack) * VEC_SIZE;
    first.sample = thread;
  }

  int64 offset(const Arguments& args) const {
    return first.offset(args.result_strides) + channel * args.result_strides.channel;
  }
};

inline void convolve(const Arguments& args, const Place& place, Result* result) {
  const int (&at)[3] = place.first.at;
  Sums sums = {};
  const Source* weights = args.weights + place.channel;
#pragma unroll 1
  for (int tap_d = 0; tap_d < (RANK > 2 ? args.taps[0] : 1); ++tap_d)
#pragma unroll 1
    for (int tap_h = 0; tap_h < (LOOPS_OVER_ROWS ? args.taps[1] : 1);
         ++tap_h, weights += int64(TAP_ROWS * TAPS) * TAP_STEP) {
      const Point first(place.first.sample, at[0] * args.stride[0] + tap_d * args.dilation[0] - args.padding[0],
                        at[1] * args.stride[1] + tap_h * args.dilation[1] - args.padding[1],
                        at[2] * STRIDE - args.padding[2] - SKEW);
      if (RANK > 2 && unsigned(first.at[0]) >= args.source_size[0]) continue;
      if (LOOPS_OVER_ROWS && unsigned(first.at[1]) >= args.source_size[1]) continue;
      add_window(args, first, place.channel, weights, sums);
    }
  store_sums(args, place.first, place.channel, sums, result);
}

// Short or unaligned rows of a channels-first result would leave sectors unfilled. A block that takes whole bands has
// one run of a dense result, which it can gather in shared memory and store in aligned chunks.
inline void convolve_and_gather(const Arguments& args, unsigned first_thread) {
  constexpr int CHUNK = 16 / sizeof(Result);
  using Chunk = Pack<Result, CHUNK>;
  __shared__ Chunk chunks[STAGED ? THREADS * ROWS * POINTS / CHUNK + 1 : 1];
  Result* staged = reinterpret_cast<Result*>(chunks);
  const unsigned end_thread = min(first_thread + args.block_threads, args.threads);
  const int64 start = Place(args, first_thread).offset(args), origin = start & -CHUNK;
  if (first_thread + threadIdx.x < end_thread) {
    const Place place(args, first_thread + threadIdx.x);
    convolve(args, place, staged + int(place.offset(args) - origin));
  }
  __syncthreads();
  const int first = start - origin, end = Place(args, end_thread).offset(args) - origin;
  Result* result = args.writer.result + origin;
#pragma unroll 1
  for (int chunk = ceil_div(first, CHUNK) + threadIdx.x; chunk < end / CHUNK; chunk += THREADS)
    store_words(result + chunk * CHUNK, Chunk(chunks[chunk]).words);
  // The first and the last chunk may be shared with other blocks.
  const bool is_last = threadIdx.x >= CHUNK;
  const int index = (is_last ? end & -CHUNK : 0) + threadIdx.x % CHUNK;
  if (threadIdx.x < 2 * CHUNK & index >= first & index < end & (is_last ? index >= CHUNK | first == 0 : first > 0))
    result[index] = staged[index];
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    depthwise(const __grid_constant__ Arguments args) {
  await_previous_kernel();
  if constexpr (STAGED) {
    convolve_and_gather(args, blockIdx.x * args.block_threads);
  } else if (const unsigned thread = blockIdx.x * THREADS + threadIdx.x; thread < args.threads) {
    const Place place(args, thread);
    convolve(args, place, args.writer.result + place.offset(args));
  }
}
