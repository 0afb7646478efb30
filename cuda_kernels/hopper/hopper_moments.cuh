// A norm's moments, gathered from the results in a warp's registers. Each warp of the grid makes one part of each
// sample, from whatever rows come its way, and no other warp touches that part. In the end each block joins its
// warps' parts in their order, which leaves the norm few to read. So the bits never vary.
#pragma once
#include "hopper/hopper_store.cuh"

// The eight lanes that hold the same columns sum eight values, and each is left with one of the totals.
inline float dealt_total(float (&values)[8]) {
#pragma unroll
  for (int half = 4; half > 0; half /= 2) {
    const bool is_upper = lane_index() & 4 * half;
#pragma unroll
    for (int index = 0; index < half; ++index) {
      const float low = values[index], high = values[index + half];
      values[index] = (is_upper ? high : low) + __shfl_xor_sync(WHOLE_WARP, is_upper ? low : high, 4 * half);
    }
  }
  return values[0];
}

// Without GATHERS_MOMENTS it does nothing.
class WarpMoments {
 public:
  explicit WarpMoments(const Destination& destination) : parts_(destination.moments) {
    if constexpr (GATHERS_MOMENTS) {
#pragma unroll 1
      for (unsigned sample = 0; sample < parts_.samples; ++sample)
#pragma unroll 1
        for (int channel = lane_index(); channel < parts_.channels; channel += WARP)
          write(own_part(sample) + channel, 0.0f, 0.0f, 0.0f);
      __syncwarp();
    }
  }

  // `samples` are those of each of the results' two rows.
  template <int SETS>
  void add(const Stored (&results)[SETS], unsigned (&samples)[2 * SETS], int first_channel, int columns) {
    constexpr int ROWS = 2 * SETS;
    if (GATHERS_MOMENTS && parts_.samples == 1)  // a batch norm takes all samples as one
#pragma unroll
      for (unsigned& sample : samples) sample = sample == NO_SAMPLE ? NO_SAMPLE : 0;
#pragma unroll 1
    while (GATHERS_MOMENTS) {
      unsigned lowest = NO_SAMPLE, own_count = 0;
#pragma unroll
      for (unsigned sample : samples) lowest = min(lowest, sample);
      lowest = __reduce_min_sync(WHOLE_WARP, lowest);
      if (lowest == NO_SAMPLE) return;
      bool counts[ROWS];
#pragma unroll
      for (int row = 0; row < ROWS; ++row) {
        own_count += counts[row] = samples[row] == lowest;
        if (counts[row]) samples[row] = NO_SAMPLE;
      }
      if (lowest != sample_ | first_channel != first_channel_) turn_to(lowest, first_channel, columns);
      merge(results, counts, __reduce_add_sync(WHOLE_WARP, own_count) / 4);
    }
  }

  // All the consumers' threads must call it.
  void finish() const {
    if constexpr (GATHERS_MOMENTS) {
      store();
      asm volatile("bar.sync %0, %1;" ::"n"(1 + CONSUMERS), "n"(WARPS * WARP) : "memory");
#pragma unroll 1
      for (unsigned index = threadIdx.x; index < parts_.samples * parts_.channels; index += WARPS * WARP)
        join_warps(index / parts_.channels, index % parts_.channels);
    }
  }

 private:
  static constexpr int WARPS = CONSUMERS * WARPGROUP / WARP;
  static constexpr int HELD = ceil_div(BLOCK_COLUMNS, WARP);  // columns of a lane

  static int column(int held) {
    const int index = 8 * held + lane_index() / 4;
    return pack_column(index / VEC_SIZE) + index % VEC_SIZE;
  }

  int64 part_of(unsigned warp, unsigned sample) const {
    return ((int64(warp) * parts_.samples + sample) * gridDim.x + blockIdx.x) * parts_.channels;
  }

  int64 own_part(unsigned sample) const { return part_of(threadIdx.x / WARP, sample); }

  void store() const {
    if (sample_ == NO_SAMPLE) return;
    const int64 first = own_part(sample_) + first_channel_;
#pragma unroll
    for (int held = 0; held < HELD; ++held)
      if (column(held) < columns_) write(first + column(held), count_, means_[held], quotient(squares_[held], count_));
  }

  // Into the first warp's part.
  void join_warps(unsigned sample, int channel) const {
    float counts[WARPS], means[WARPS], variances[WARPS], count = 0.0f, mean = 0.0f, squares = 0.0f;
#pragma unroll
    for (int warp = 0; warp < WARPS; ++warp) {
      const int64 at = part_of(warp, sample) + channel;
      counts[warp] = parts_.counts[at], means[warp] = parts_.means[at], variances[warp] = parts_.variances[at];
    }
#pragma unroll
    for (int warp = 0; warp < WARPS; ++warp) {
      const float share = quotient(counts[warp], fmaxf(count + counts[warp], 1.0f)), distance = means[warp] - mean;
      mean += distance * share;
      squares += counts[warp] * variances[warp] + distance * (count * share) * distance;
      count += counts[warp];
    }
    write(part_of(0, sample) + channel, count, mean, quotient(squares, fmaxf(count, 1.0f)));
  }

  void write(int64 at, float count, float mean, float variance) const {
    parts_.counts[at] = count, parts_.means[at] = mean, parts_.variances[at] = variance;
  }

  void turn_to(unsigned sample, int first_channel, int columns) {
    store();
    sample_ = sample, first_channel_ = first_channel;
    columns_ = min(columns, BLOCK_COLUMNS);  // a lane's last column may lie in the next tile
    const int64 first = own_part(sample) + first_channel;
#pragma unroll
    for (int held = 0; held < HELD; ++held)
      if (column(held) < columns_) {
        count_ = parts_.counts[first + column(held)];
        means_[held] = parts_.means[first + column(held)];
        squares_[held] = parts_.variances[first + column(held)] * count_;
      }
  }

  // The squares of 16-bit values are exact, so a sum of a few dozen errs less than the values themselves do, however
  // large their mean. From there on only distances between means are summed.
  template <int SETS> void merge(const Stored (&results)[SETS], const bool (&counts)[2 * SETS], float count) {
    const float inverse = quotient(1.0f, count), share = quotient(count, count_ + count), weight = count_ * share;
#pragma unroll
    for (int held = 0; held < HELD; ++held) {
      float sums[8] = {}, squares[8] = {};
#pragma unroll
      for (int row = 0; row < 2 * SETS; ++row)
#pragma unroll
        for (int index = 0; index < 8; ++index) {
          const int column = 8 * held + index;
          if (column >= BLOCK_COLUMNS / 4) continue;
          auto pack = results[row / 2].packs[row % 2][column / VEC_SIZE];
#pragma unroll
          for (auto& word : pack.words) word = counts[row] ? word : 0;
          const float value = pack[column % VEC_SIZE];
          sums[index] += value;
          squares[index] += value * value;
        }
      const float sum = dealt_total(sums), mean = sum * inverse, distance = mean - means_[held];
      means_[held] += distance * share;
      squares_[held] += fmaxf(dealt_total(squares) - sum * mean, 0.0f) + distance * distance * weight;
    }
    count_ += count;
  }

  const MomentParts& parts_;
  unsigned sample_ = NO_SAMPLE;
  int first_channel_ = 0, columns_ = 0;
  float count_ = 0.0f, means_[HELD] = {}, squares_[HELD] = {};
};
