// y = Aᵀ M A and the epilogue, for a channels-first y.
//
// A block reads with lanes along channels, turns the results in shared memory, and then reads the
// epilogue's operands and writes y with lanes along the image's rows, RUN points to a lane.
#include "common/early_start.cuh"
#include "common/guarded.cuh"
#include "winograd/winograd_output.cuh"

constexpr int SLOTS = BLOCK_TILES * TARGET / RUN;
constexpr int SLOT_ROUNDS = ceil_div(SLOTS, WARP);
constexpr int COLUMNS_PER_WARP = WARP * VEC_SIZE / BLOCK_TILES;
constexpr int64 RESULT_BYTES = sizeof(Result);

using Run = Pack<float32, RUN>;

struct Staged {
  // An odd length keeps both the writes down a slot and the reads along a column free of conflicts.
  Run runs[WARP * VEC_SIZE][SLOTS | 1];
  int64 y_offsets[SLOTS];  // in bytes
  Epilogue::Offsets operand_offsets[Epilogue::POINT_OPERANDS ? SLOTS : 1];

  // A thread's columns lie a warp apart.
  Run& at(int slot, unsigned column) { return runs[column % VEC_SIZE * WARP + column / VEC_SIZE][slot]; }
};

inline int slot_of(int position) { return OutputWindow::slot<BLOCK_TILES, NARROW, RUN>(threadIdx.y, position); }

inline void write_channels(const Arguments& args, int block_column, Staged& staged) {
  int64 y_offsets[SLOT_ROUNDS];
  Epilogue::Offsets operand_offsets[SLOT_ROUNDS][RUN] = {};
#pragma unroll
  for (int round = 0; round < SLOT_ROUNDS; ++round) {
    const int slot = round * WARP + threadIdx.x;
    const bool exists = SLOTS % WARP == 0 || slot < SLOTS;
    y_offsets[round] = exists ? staged.y_offsets[slot] : NOWHERE;
#pragma unroll
    for (int point = 0; Epilogue::POINT_OPERANDS && point < RUN; ++point) {
      if (exists) operand_offsets[round][point] = staged.operand_offsets[slot];
      args.epilogue.advance(operand_offsets[round][point], 2, point);
    }
  }

  // Read first: the compiler may not move these loads above stores to y, which could alias them.
  const int first_column = threadIdx.y * COLUMNS_PER_WARP;
  Epilogue::ByPoint<1> by_point[COLUMNS_PER_WARP][SLOT_ROUNDS][RUN];
  Epilogue::ByChannel<1> by_channel[COLUMNS_PER_WARP];
#pragma unroll
  for (int index = 0; index < COLUMNS_PER_WARP; ++index) {
    const int channel = max(args.layout.channel_of(block_column + first_column + index), 0);
    by_channel[index] = args.epilogue.by_channel<1>(channel);
#pragma unroll
    for (int round = 0; round < SLOT_ROUNDS; ++round)
#pragma unroll
      for (int point = 0; point < RUN; ++point)
        by_point[index][round][point] =
            args.epilogue.by_point_if(y_offsets[round] != NOWHERE, operand_offsets[round][point], channel);
  }

#pragma unroll
  for (int index = 0; index < COLUMNS_PER_WARP; ++index) {
    const int channel = args.layout.channel_of(block_column + first_column + index);
    Result* y = args.y + channel * args.y_strides.channel;
#pragma unroll
    for (int round = 0; round < SLOT_ROUNDS; ++round) {
      const int slot = SLOTS % WARP == 0 ? round * WARP + threadIdx.x : min(round * WARP + threadIdx.x, SLOTS - 1);
      const Run sums = staged.at(slot, first_column + index);
      float values[RUN];
#pragma unroll
      for (int point = 0; point < RUN; ++point)
        values[point] = args.epilogue.evaluate<1>(sums[point], 0, by_point[index][round][point], by_channel[index]);
      store_words_if(channel >= 0 & y_offsets[round] != NOWHERE, bytes_after(y, y_offsets[round]),
                     Pack<Result, RUN>::rounded(values).words);
    }
  }
}

extern "C" __global__ void __launch_bounds__(WARP* BLOCK_TILES)
    winograd_output_transposing(const __grid_constant__ Arguments args) {
  await_previous_kernel();
  __shared__ Staged staged;
  const TileAssignment assigned(args);
  const bool has_tile = assigned.row < args.grid.tile_count;

  if (has_tile && assigned.column < args.layout.columns()) {
    float values[VEC_SIZE][TARGET];
    transform_from_m(args, assigned.row, assigned.column, values);
#pragma unroll
    for (int position = 0; position < TARGET; position += RUN)
#pragma unroll
      for (int element = 0; element < VEC_SIZE; ++element) {
        Run run;
#pragma unroll
        for (int point = 0; point < RUN; ++point) run.words[point] = __float_as_uint(values[element][position + point]);
        staged.at(slot_of(position), threadIdx.x * VEC_SIZE + element) = run;
      }
  }

  const OutputWindow window(args.grid, assigned.row);
  for (int position = threadIdx.x * RUN; position < TARGET; position += WARP * RUN) {
    staged.y_offsets[slot_of(position)] =
        has_tile && window.holds(position) ? window.offset(position, args.y_strides) * RESULT_BYTES : NOWHERE;
    if constexpr (Epilogue::POINT_OPERANDS > 0)
      staged.operand_offsets[slot_of(position)] = args.epilogue.offsets_at(window.point(position));
  }
  __syncthreads();
  write_channels(args, assigned.block_column, staged);
}
