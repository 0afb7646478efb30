// A prologue, applied in place to a patch of x that the copy engine has brought to shared memory.
#pragma once
#include "common/fused.cuh"
#include "hopper/hopper_pipeline.cuh"

// Its operands are the same throughout a sample's channel.
using Prologue = Fused<PrologueExpression>;

constexpr int CHUNK_BYTES = 16, CHUNK_TERMS = CHUNK_BYTES / sizeof(Operand), LINE_CHUNKS = LINE_BYTES / CHUNK_BYTES;
using PatchChunk = Pack<Operand, CHUNK_TERMS>;

// Predicated, as a branch among products in flight makes the compiler wait for each of them.
inline PatchChunk load_chunk_if(bool wanted, unsigned address) {
  PatchChunk chunk;
  asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0; @p ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];}"
               : "=r"(chunk.words[0]), "=r"(chunk.words[1]), "=r"(chunk.words[2]), "=r"(chunk.words[3])
               : "r"(address), "r"(int(wanted))
               : "memory");
  return chunk;
}

inline void store_chunk_if(bool wanted, unsigned address, const PatchChunk& chunk) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %5, 0; @p st.shared.v4.b32 [%4], {%0, %1, %2, %3};}" ::"r"(chunk.words[0]),
      "r"(chunk.words[1]), "r"(chunk.words[2]), "r"(chunk.words[3]), "r"(address), "r"(int(wanted))
      : "memory");
}

// One of WORKERS threads that share out a patch. It keeps to one chunk of the lines, and takes a line in each turn.
template <int WORKERS> struct PatchShare {
  static constexpr int TURN_LINES = WORKERS / LINE_CHUNKS;
  unsigned worker;

  int line(int turn) const { return turn * TURN_LINES + worker / LINE_CHUNKS; }
  int first_term() const { return worker % LINE_CHUNKS * CHUNK_TERMS; }

  unsigned address(unsigned patch, int line) const {
    return patch + swizzled(line * LINE_BYTES + worker % LINE_CHUNKS * CHUNK_BYTES);
  }
};

template <int WORKERS> class PatchPrologue {
 public:
  // The lines start at `first_channel`. Any past x's `channels` are zeros, and stay so.
  PatchPrologue(const Prologue& prologue, PatchShare<WORKERS> share, unsigned sample, int first_channel, int channels)
      : prologue_(prologue), share_(share), has_channels_(first_channel + share.first_term() < channels) {
    const int channel = has_channels_ ? first_channel + share.first_term() : 0;
    by_sample_ = prologue.by_point<CHUNK_TERMS>(prologue.offsets_at(Point(sample, 0, 0, 0)), channel);
    by_channel_ = prologue.by_channel<CHUNK_TERMS>(channel);
  }

  // Loads cannot pass the stores before them, so TURNS go together. Padding stays zero: `holds_x(turn)` tells it apart.
  template <int TURNS, class Holds> void apply(unsigned patch, int first_turn, Holds holds_x) const {
    PatchChunk chunks[TURNS];
    bool wanted[TURNS];
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
      wanted[turn] = has_channels_ & holds_x(first_turn + turn);
      chunks[turn] = load_chunk_if(wanted[turn], share_.address(patch, share_.line(first_turn + turn)));
    }
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
      float values[CHUNK_TERMS];
#pragma unroll
      for (int term = 0; term < CHUNK_TERMS; ++term) values[term] = chunks[turn][term];
      store_chunk_if(wanted[turn], share_.address(patch, share_.line(first_turn + turn)),
                     prologue_.apply<Operand>(values, by_sample_, by_channel_));
    }
  }

 private:
  const Prologue& prologue_;
  PatchShare<WORKERS> share_;
  bool has_channels_;
  Prologue::ByPoint<CHUNK_TERMS> by_sample_;
  Prologue::ByChannel<CHUNK_TERMS> by_channel_;
};
