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

// The share of one of WORKERS consumer threads in a patch. It keeps to one chunk, and takes a line in each turn.
template <int WORKERS> class PatchShare {
 public:
  static constexpr int TURN_LINES = WORKERS / LINE_CHUNKS, TURNS = ceil_div(PATCH_BYTES / LINE_BYTES, TURN_LINES);

  static int line(int turn) { return turn * TURN_LINES + threadIdx.x % WORKERS / LINE_CHUNKS; }

  static unsigned address(unsigned patch, int line) {
    return patch + swizzled(line * LINE_BYTES + chunk() * CHUNK_BYTES);
  }

  // Each team of workers has a barrier.
  static void meet(int team) { asm volatile("bar.sync %0, %1;" ::"r"(1 + team), "n"(WORKERS) : "memory"); }

  // All the workers then see each other's stores, and so do wgmma and the copy engine.
  static void publish(int team) {
    fence_async_proxy();
    meet(team);
  }

  // Padding must stay zero, so the prologue takes only the lines for which holds_x(row, column).
  template <class Holds> void mark(int lines, const Divider& width, Holds holds_x) {
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
      unsigned row = line(turn);
      const int column = width.take(row);
      marks_ |= (line(turn) < lines & holds_x(row, column)) << turn;
    }
  }

  // The lines start at `first_channel`. Past x's last, which is `channels` on from there, they are zeros and stay so.
  void apply(const Prologue& prologue, unsigned patch, unsigned sample, int first_channel, int channels) const {
    const bool has_channels = chunk() * CHUNK_TERMS < channels;
    const int channel = first_channel + (has_channels ? chunk() * CHUNK_TERMS : 0);
    const auto by_sample = prologue.by_point<CHUNK_TERMS>(prologue.offsets_at(Point(sample, 0, 0, 0)), channel);
    const auto by_channel = prologue.by_channel<CHUNK_TERMS>(channel);
    const unsigned marks = has_channels ? marks_ : 0;
    const unsigned first = address(patch, line(0));
    // A load cannot pass a store, so each is made before the last turn's.
    PatchChunk next = load_chunk_if(marks & 1, first);
#pragma unroll(UNROLLED_TURNS)
    for (int turn = 0; turn < TURNS; ++turn) {
      float values[CHUNK_TERMS];
#pragma unroll
      for (int term = 0; term < CHUNK_TERMS; ++term) values[term] = next[term];
      next = load_chunk_if(marks >> turn & 2, first + (turn + 1) * TURN_BYTES);
      store_chunk_if(marks >> turn & 1, first + turn * TURN_BYTES,
                     prologue.apply<Operand>(values, by_sample, by_channel));
    }
  }

 private:
  static constexpr int TURN_BYTES = TURN_LINES * LINE_BYTES;
  // Beside the fused kernel's sums, more would spill.
  static constexpr int UNROLLED_TURNS = WORKERS > WARPGROUP ? 2 : TURNS;
  static_assert(TURNS <= 32 && TURN_BYTES % SWIZZLE_PERIOD == 0);

  static int chunk() { return threadIdx.x % LINE_CHUNKS; }

  unsigned marks_ = 0;
};
