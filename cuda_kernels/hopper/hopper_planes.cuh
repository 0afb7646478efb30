// A channels-first result. A thread has two channels of a point, and a warp only 16 points. So a warpgroup exchanges
// its results in shared memory, after the kernel's own, and each thread stores RUN_POINTS of one channel.
#pragma once
#include "common/pack.cuh"
#include "hopper/hopper_pipeline.cuh"

class PlaneExchange {
 public:
  using Pair = Pack<Result, 2>;

  // `pair(row, eighth)` gives the thread's results among 8 columns, in one of its two rows, which lie at `offsets`.
  template <class Find>
  static void store(Result* first_channel, int64 channel_stride, int columns, const int64 (&offsets)[2], Find pair) {
    Room& room = reinterpret_cast<Room*>(shared_memory + SHARED_BYTES)[threadIdx.x / WARPGROUP];
    const int thread = threadIdx.x % WARPGROUP, run = thread % RUNS * RUN_POINTS, own_column = thread / RUNS;
    int64 offset;
#pragma unroll
    for (int first = 0; first < BLOCK_COLUMNS; first += ROUND_COLUMNS) {
      const int width = min(ROUND_COLUMNS, BLOCK_COLUMNS - first);
      meet();  // all have read the last round
      if (first == 0 && lane_index() % 4 < 2)
        room.offsets[warp_row() + lane_index() % 4 * 8 + lane_index() / 4] = lane_index() % 4 ? offsets[1] : offsets[0];
#pragma unroll
      for (int column = 0; column < ROUND_COLUMNS; column += 8)
        if (column < width) room.put(column, pair(0, (first + column) / 8), pair(1, (first + column) / 8));
      meet();
      if (first == 0) offset = room.offsets[run];
#pragma unroll
      for (int turn = 0; turn < ROUND_COLUMNS; turn += TURN_COLUMNS)
        if (turn < width) {
          const int column = turn + own_column;
          store_words_if(offset != NOWHERE & column < width & first + column < columns,
                         first_channel + offset + (first + column) * channel_stride,
                         Pack<Result, RUN_POINTS>::load(room.at(column, run)).words);
        }
    }
  }

 private:
  static constexpr bool IS_WIDE = sizeof(Result) == 4;
  static constexpr int ROUND_COLUMNS = IS_WIDE ? 16 : 32, RUNS = 64 / RUN_POINTS, TURN_COLUMNS = WARPGROUP / RUNS;

  static int warp_row() { return threadIdx.x % WARPGROUP / WARP * 16; }

  // The barriers before these are those of a patch's workers, and of the moments.
  static void meet() { asm volatile("bar.sync %0, %1;" ::"r"(8 + threadIdx.x / WARPGROUP), "n"(WARPGROUP) : "memory"); }

  struct alignas(128) Room {
    Result values[ROUND_COLUMNS][64];
    int64 offsets[64];

    // Swizzled, so that what a warp puts at once reaches all the banks.
    Result* at(int column, int row) { return &values[column][row ^ (column % 8 >> IS_WIDE) * 8]; }

    void put(int first_column, const Pair& upper, const Pair& lower) {
      if constexpr (IS_WIDE) {
#pragma unroll
        for (int index = 0; index < 4; ++index)
          *reinterpret_cast<unsigned*>(
              at(first_column + lane_index() % 4 * 2 + index % 2, warp_row() + lane_index() / 4 + index / 2 * 8)) =
              (index < 2 ? upper : lower).words[index % Pair::WORDS];
      } else {  // two 8 × 8 matrices, transposed, at whose rows the first 16 lanes point
        const unsigned row =
            __cvta_generic_to_shared(at(first_column + lane_index() % 8, warp_row() + (lane_index() & 8)));
        asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(row), "r"(upper.words[0]),
                     "r"(lower.words[0])
                     : "memory");
      }
    }
  };
  static_assert(sizeof(Room) == EXCHANGE_BYTES);
};
