// A warpgroup's sums, straight from the registers to the result. The struct mirrors nodes/hopper/launch.py.
#pragma once
#include "common/epilogue.cuh"
#include "hopper/hopper_planes.cuh"

// Dense (warps, samples, blocks, channels).
struct MomentParts {
  float *means, *variances, *counts;
  int samples, channels;
};

// From the result, as it is stored, to a second one that lies likewise. Its operands are all by channel.
using Second = Fused<SecondExpression>;

struct Destination {
  Writer writer;
  Result* second_result;
  Second second;
  MomentParts moments;
  const int* sample_exponents;
  const int* channel_exponents;
  TensorStrides strides;
  float factor;
};

// Whether a thread's neighbouring columns are neighbours in memory too.
constexpr bool STORES_PACKS = VEC_SIZE > 1 && !EXCHANGES_RESULTS;

// The mark of a point that the result does not have.
constexpr unsigned NO_SAMPLE = ~0u;

// One of the two rows that a thread has sums of.
struct Row {
  int64 offset = NOWHERE;
  Epilogue::Offsets operand_offsets = {};
  int exponent = 0;
  unsigned sample = NO_SAMPLE;

  Row() = default;

  Row(const Destination& destination, const Point& point)
      : offset(point.offset(destination.strides)),
        operand_offsets(destination.writer.epilogue.offsets_at(point)),
        exponent(SCALED_SAMPLES ? __ldg(destination.sample_exponents + point.sample) : 0),
        sample(point.sample) {}
};

// Of a warpgroup's 64 rows, the first of this thread's.
inline int own_first_row() { return threadIdx.x % WARPGROUP / WARP * 16 + lane_index() / 4; }

// A sum times `gain` and 2^-(both exponents). That power may lie outside float's range when the result does not. So
// the sample's factor comes first if it shrinks the sum, and last if it enlarges it.
inline float unscaled(float sum, int sample_exponent, int channel_exponent, float gain = 1.0f) {
  const auto inverse = [](int exponent) { return __int_as_float((127 - exponent) << 23); };
  sum *= SCALED_SAMPLES ? gain * inverse(max(sample_exponent, 0)) : gain;
  if constexpr (SCALED_CHANNELS) sum *= inverse(channel_exponent);
  return SCALED_SAMPLES ? sum * inverse(min(sample_exponent, 0)) : sum;
}

// A thread's sums, as packs of VEC_SIZE neighbouring columns.
constexpr int PACKS = BLOCK_COLUMNS / 4 / VEC_SIZE;

inline int pack_column(int pack) {
  return VEC_SIZE == 1 ? pack / 2 * 8 + lane_index() % 4 * 2 + pack % 2 : (4 * pack + lane_index() % 4) * VEC_SIZE;
}

// Of the sum in one of a thread's two rows, and in one of its own columns.
constexpr int sum_index(int row, int column) { return column / 2 * 4 + 2 * row + column % 2; }

// A thread's two rows of results, as they went to memory.
struct Stored {
  Pack<Result, VEC_SIZE> packs[2][PACKS];
};

// What a pack needs from memory.
struct PackInputs {
  Epilogue::ByChannel<VEC_SIZE> by_channel;
  Second::ByChannel<VEC_SIZE> second;
  Pack<float32, VEC_SIZE> exponent_bits = {};
  Epilogue::ByPoint<VEC_SIZE> by_point[2];

  void load(const Destination& destination, const Row (&rows)[2], int channel) {
    const Epilogue& epilogue = destination.writer.epilogue;
    by_channel = epilogue.by_channel<VEC_SIZE>(channel);
    second = destination.second.by_channel<VEC_SIZE>(channel);
    if constexpr (SCALED_CHANNELS && TERMS_APART)  // a sum over samples has one scale
      for (unsigned& word : exponent_bits.words) word = __ldg(destination.channel_exponents);
    else if constexpr (SCALED_CHANNELS)
      exponent_bits =
          Pack<float32, VEC_SIZE>::load(reinterpret_cast<const float*>(destination.channel_exponents) + channel);
#pragma unroll
    for (int row = 0; row < 2; ++row)
      if (rows[row].offset != NOWHERE) by_point[row] = epilogue.by_point<VEC_SIZE>(rows[row].operand_offsets, channel);
  }
};

// Before a tile's products, so that its epilogue's operands are in L2 when they end. A quad shares out a row's lines.
inline void prefetch_operands(const Destination& destination, const Row (&rows)[2], int first_channel, int columns) {
  constexpr int LINE_COLUMNS = 128 / sizeof(Result);
#pragma unroll
  for (int first = 0; first < BLOCK_COLUMNS; first += 4 * LINE_COLUMNS) {
    const int column = first + lane_index() % 4 * LINE_COLUMNS;
#pragma unroll
    for (const Row& row : rows)
      if (STORES_PACKS & row.offset != NOWHERE & column < min(columns, BLOCK_COLUMNS))
        destination.writer.epilogue.prefetch(row.operand_offsets, first_channel + column);
  }
}

// Loads cannot pass the stores before them, so they go in batches, each of which waits once. With enough in flight
// a longer batch gains nothing, and it must fit beside the sums that are yet to be stored.
constexpr int RESULT_REGISTERS = Pack<Result, VEC_SIZE>::WORDS, ROW_REGISTERS = Epilogue::ByPoint<VEC_SIZE>::REGISTERS;
constexpr int LONGEST_BATCH = ceil_div(64 / VEC_SIZE / sizeof(Result) * RESULT_REGISTERS,
                                       ROW_REGISTERS > RESULT_REGISTERS ? ROW_REGISTERS : RESULT_REGISTERS);

inline int batch_beside(int sums) {
  constexpr int WORKING_REGISTERS = 36;
  constexpr int PACK_REGISTERS = 2 * ROW_REGISTERS + Epilogue::ByChannel<VEC_SIZE>::REGISTERS +
                                 Second::ByChannel<VEC_SIZE>::REGISTERS + SCALED_CHANNELS * VEC_SIZE;
  return max(1, min((CONSUMER_REGISTERS - WORKING_REGISTERS - sums) / max(PACK_REGISTERS, 1), LONGEST_BATCH));
}

// The first results and the second ones.
template <class Indexed>
inline void finish_pack(const Destination& destination, const Indexed& sums, float gain, const PackInputs& input,
                        int sample_exponent, int row, int pack, Stored (&stored)[2]) {
  float values[VEC_SIZE];
#pragma unroll
  for (int element = 0; element < VEC_SIZE; ++element)
    values[element] = unscaled(sums[sum_index(row, pack * VEC_SIZE + element)], sample_exponent,
                               input.exponent_bits.words[element], HAS_FACTOR ? gain * destination.factor : gain);
  const auto results = destination.writer.epilogue.apply<Result>(values, input.by_point[row], input.by_channel);
  stored[0].packs[row][pack] = results;
  if constexpr (HAS_SECOND) {
#pragma unroll
    for (int element = 0; element < VEC_SIZE; ++element) values[element] = results[element];
    stored[1].packs[row][pack] = destination.second.apply<Result>(values, {}, input.second);
  }
}

template <class Results>
inline void store_planes(Result* first_channel, int64 channel_stride, int columns, const Row (&rows)[2],
                         const Results& stored) {
  const auto pair = [&](int row, int eighth) -> PlaneExchange::Pair {
    const auto* packs = stored.packs[row] + 2 * eighth / VEC_SIZE;
    if constexpr (VEC_SIZE == 2)
      return packs[0];
    else
      return PlaneExchange::Pair::rounded({packs[0][0], packs[1][0]});
  };
  PlaneExchange::store(first_channel, channel_stride, columns, {rows[0].offset, rows[1].offset}, pair);
}

// `columns` of the block's columns exist, and the first is the result's `first_channel`.
// The thread holds `later_sets` more sets of sums, which it stores after these.
template <class Indexed>
inline Stored store_sums(const Destination& destination, const Indexed& sums, int later_sets, const Row (&rows)[2],
                         int first_channel, int columns, float gain = 1.0f) {
  Result* const results[] = {destination.writer.result, destination.second_result};
  const int64 channel_stride = STORES_PACKS ? 1 : destination.strides.channel;
  Stored stored[2];
  PackInputs inputs[PACKS];
  int loaded = 0;
#pragma unroll
  for (int pack = 0; pack < PACKS; ++pack) {
    if (pack == loaded) {
      loaded = min(pack + batch_beside(2 * VEC_SIZE * ((later_sets + 1) * PACKS - pack)), PACKS);
#pragma unroll
      for (int next = pack; next < pack + LONGEST_BATCH; ++next)
        if (next < loaded && pack_column(next) < columns)
          inputs[next].load(destination, rows, first_channel + pack_column(next));
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      finish_pack(destination, sums, gain, inputs[pack], rows[row].exponent, row, pack, stored);
      const int64 offset = (first_channel + pack_column(pack)) * channel_stride;
#pragma unroll
      for (int index = 0; index <= HAS_SECOND; ++index)
        if (!EXCHANGES_RESULTS & pack_column(pack) < columns & rows[row].offset != NOWHERE)
          stored[index].packs[row][pack].store(results[index] + rows[row].offset + offset);
    }
  }
  if constexpr (EXCHANGES_RESULTS)
#pragma unroll
    for (int index = 0; index <= HAS_SECOND; ++index)
      store_planes(results[index] + first_channel * channel_stride, channel_stride, columns, rows, stored[index]);
  return stored[0];
}
