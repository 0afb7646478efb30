// The rows of a 1×1 convolution's GEMM, from a channels-first x. The copy engine would need planes of a multiple of
// 16 bytes, and wgmma transposes no float32. So the producer's threads copy x as it lies, COPIED_POINTS at a time,
// and the consumers load it into their registers. The host's side is nodes/hopper/planar_rows.py.
#pragma once
#include "common/tensor_cores.cuh"
#include "hopper/hopper_main_loop.cuh"

struct Planes {
  const Operand* x;
  int64 sample_stride, channel_stride;
  Divider points;  // of a sample
  int channels;
};

// A stage holds each term's rows side by side, swizzled so that a warp's loads reach all the banks.
inline unsigned planar_offset(unsigned term, unsigned row) {
  constexpr int SIZE = sizeof(Operand);
  return term * BLOCK_ROWS * SIZE + (row * SIZE ^ term % (16 / SIZE) * 8 * SIZE);
}

// A producer thread's share of a tile: the same few points of each 64 rows, in every TERM_STEP-th term.
class PlanarCopier {
 public:
  // Rows past the last start again. Were they all to repeat one, a warp's copies would take turns.
  PlanarCopier(const Planes& planes, unsigned tile_row, unsigned rows, int first_channel)
      : step_(TERM_STEP * planes.channel_stride), channels_left_(planes.channels - first_channel - first_term()) {
#pragma unroll
    for (int part = 0; part < PARTS; ++part) {
      unsigned sample = (tile_row + 64 * part + first_row()) % rows;
      const int point = planes.points.take(sample);
      sources_[part] =
          planes.x + sample * planes.sample_stride + (first_channel + first_term()) * planes.channel_stride + point;
    }
  }

  // Terms past x's channels arrive as zeros. A lone warp issues slowly, so each copy takes only an addition.
  void copy_next(const Slot& slot) {
#pragma unroll
    for (int term = 0; term < STAGE_TERMS; term += TERM_STEP) {
      // The swizzle repeats every 8 terms.
      const unsigned target =
          slot.address + planar_offset(first_term() + term % 8, first_row()) + planar_offset(term / 8 * 8, 0);
#pragma unroll
      for (int part = 0; part < PARTS; ++part) {
        copy_async<(BYTES < sizeof(Chunk)), BYTES>(target + 64 * part * sizeof(Operand), sources_[part],
                                                   term < channels_left_);
        sources_[part] += step_;
        asm volatile("" : "+l"(sources_[part]));  // else the compiler finds each address anew
      }
    }
    channels_left_ -= STAGE_TERMS;
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(slot.landed.address) : "memory");
  }

 private:
  static constexpr int POINTS = IS_PLANAR ? COPIED_POINTS : 2, BYTES = POINTS * sizeof(Operand);
  static constexpr int PARTS = BLOCK_ROWS / 64, ACROSS_PART = 64 / POINTS, TERM_STEP = WARPGROUP / ACROSS_PART;

  static int first_row() { return threadIdx.x % ACROSS_PART * POINTS; }
  static int first_term() { return threadIdx.x % WARPGROUP / ACROSS_PART; }

  const Operand* sources_[PARTS];
  const int64 step_;
  int channels_left_;
};

// wgmma's left operand for one step, of the warp's 16 rows from `row` on.
inline void load_planar(unsigned stage, int step, int row, unsigned (&left)[4]) {
  if constexpr (sizeof(Operand) == 2) {
    const int term = 16 * step + lane_index() / 16 * 8 + lane_index() % 8;
    load_matrices<true>(left, stage + planar_offset(term, row + (lane_index() & 8)));
  } else {
#pragma unroll
    for (int word = 0; word < 4; ++word)
      asm volatile("{.reg .f32 value; ld.shared.f32 value, [%1]; cvt.rn.tf32.f32 %0, value;}"
                   : "=r"(left[word])
                   : "r"(stage + planar_offset(8 * step + word / 2 * 4 + lane_index() % 4,
                                               row + word % 2 * 8 + lane_index() / 4)));
  }
}

// While one consumer loads its rows, the others have the tensor cores.
inline void sum_planar_tile(Stages& stages, int stage_count, int first_row, Sums (&totals)[ROW_TILES]) {
#pragma unroll 1
  for (int count = 0; count < stage_count; ++count) {
    const unsigned stage = stages.take();
    unsigned left[STEPS][ROW_TILES][4];
#pragma unroll
    for (int step = 0; step < STEPS; ++step)
#pragma unroll
      for (int tile = 0; tile < ROW_TILES; ++tile)
        load_planar(stage, step, first_row + 64 * tile + threadIdx.x % WARPGROUP / WARP * 16, left[step][tile]);
    open_products();
#pragma unroll
    for (int step = 0; step < STEPS; ++step)
#pragma unroll
      for (int tile = 0; tile < ROW_TILES; ++tile)
        Wgmma::multiply(totals[tile], left[step][tile], lines_at(stage + ROW_BYTES) + step * STEP_BYTES / 16);
    close_products();
    wait_for_sums(totals);
    stages.release();
  }
}
