// A tensor of any strides and type as an operand of implicit GEMM: channels-last, each group padded to whole
// chunks of 8 channels, in a 16-bit type; scaled, and split into high and low halves, where the constants say.
// A scope is what shares one scale: a sample, or the whole tensor. The struct mirrors nodes/gemm/operand_pack.py.
#pragma once
#include "common/guessed_scale.cuh"
#include "common/indexing.cuh"

constexpr int CHUNK = 8;

struct Arguments {
  const Source* source;
  Operand* packed;
  Scales scales;
  TensorStrides strides;
  Divider extents[3];
  // A scope's chunks are numbered (slow point, slow chunk, fast point, fast chunk): reads and writes both fill their
  // sectors, and blocks that run together fill whole lines.
  Divider scope_blocks, fast_chunks, fast_points, slow_chunks, group_chunks;
  unsigned points, scope_chunks;
  int channels, groups;

  int group_length() const { return group_chunks.divisor * CHUNK * (SPLIT ? 2 : 1); }
};

class Chunk {
 public:
  // Past the scope's last chunk, it holds zeros and stores nothing.
  void load(const Arguments& args, unsigned scope, unsigned number) {
    const int fast_chunk = args.fast_chunks.take(number), fast_point = args.fast_points.take(number);
    unsigned group = args.slow_chunks.take(number) * args.fast_chunks.divisor + fast_chunk;
    const unsigned point = number * args.fast_points.divisor + fast_point;
    const int channel = args.group_chunks.take(group) * CHUNK;
    const bool exists = group < args.groups & point < args.points;
    const int64 row = int64(scope) * args.points + point;
    target_ = exists ? (row * args.groups + group) * args.group_length() + channel : NOWHERE;
    const Source* source = args.source + scope * args.strides.outer + Point(point, args.extents).offset(args.strides) +
                           (group * args.channels + channel) * args.strides.channel;
#pragma unroll
    for (int part = 0; part < CHUNK / VEC_SIZE; ++part, source += VEC_SIZE * args.strides.channel) {
      packs_[part] = {};
      if (exists & channel + part * VEC_SIZE < args.channels) packs_[part] = Pack<Source, VEC_SIZE>::load(source);
    }
  }

  float peak() const { return finite_peak(packs_); }

  void store(const Arguments& args, int exponent) const {
    if (target_ == NOWHERE) return;
    float values[CHUNK];
#pragma unroll
    for (int element = 0; element < CHUNK; ++element)
      values[element] = packs_[element / VEC_SIZE][element % VEC_SIZE] * power_of_two(exponent);
    const auto high = Pack<Operand, CHUNK>::rounded(values);
    high.store(args.packed + target_);
    if constexpr (SPLIT) {
#pragma unroll
      for (int element = 0; element < CHUNK; ++element) values[element] -= high[element];
      Pack<Operand, CHUNK>::rounded(values).store(args.packed + target_ + args.group_length() / 2);
    }
  }

 private:
  Pack<Source, VEC_SIZE> packs_[CHUNK / VEC_SIZE];
  int64 target_;
};

// A block's share of its scope. The scope's blocks take turns, a few chunks to a thread each round.
class Share {
 public:
  unsigned scope = blockIdx.x;
  const unsigned block;

  explicit Share(const Arguments& args)
      : block(args.scope_blocks.take(scope)), args_(args), first_(block * CHUNKS_PER_THREAD * blockDim.x) {}

  float probe(unsigned place) const {
    Chunk chunk;
    chunk.load(args_, scope, __umulhi(place, args_.scope_chunks));
    return chunk.peak();
  }

  void load_round() {
#pragma unroll
    for (int index = 0; index < CHUNKS_PER_THREAD; ++index)
      chunks_[index].load(args_, scope, first_ + index * blockDim.x + threadIdx.x);
  }

  float finish(int exponent) {
    float peak = 0.0f;
    while (true) {
#pragma unroll
      for (const Chunk& chunk : chunks_) {
        if constexpr (SCALED) peak = fmaxf(peak, chunk.peak());
        chunk.store(args_, exponent);
      }
      first_ += args_.scope_blocks.divisor * CHUNKS_PER_THREAD * blockDim.x;
      if (first_ >= args_.scope_chunks) return peak;
      load_round();
    }
  }

 private:
  const Arguments& args_;
  unsigned first_;
  Chunk chunks_[CHUNKS_PER_THREAD];
};
