// A patch of a channels-first x lands as (row, channel, column). The warpgroup that multiplies it first turns it into
// lines, in place. wgmma could read it as it lies, but only from every eighth column, which serves no tap but one.
#pragma once
#include "hopper/hopper_prologue.cuh"

constexpr int LANDED_BYTES = PATCH_HEIGHT * LANDED_WIDTH * LINE_BYTES, PATCH_LINES = PATCH_HEIGHT * PATCH_WIDTH;

// Its work is counted in chunks of lines, of which a thread takes one in each turn.
class Turning {
 public:
  static void turn(unsigned patch, int team) {
    PatchChunk chunks[TURNS];
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) load(patch, Place(turn), chunks[turn]);
    PatchShare<WARPGROUP>::meet(team);
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) store(patch, Place(turn), chunks[turn]);
    PatchShare<WARPGROUP>::publish(team);
  }

 private:
  static constexpr bool BY_MATRICES = sizeof(Operand) == 2;
  // So many neighbouring lanes take neighbouring lines, and so meet in no bank.
  static constexpr int RUN_LINES = BY_MATRICES ? 8 : WARP;
  static constexpr int CHUNKS = ceil_div(PATCH_LINES, RUN_LINES) * RUN_LINES * LINE_CHUNKS;
  static constexpr int TURNS = ceil_div(CHUNKS, WARPGROUP);
  static_assert(!TURNS_PATCHES || !BY_MATRICES || (PATCH_WIDTH % 8 == 0 && LANDED_WIDTH % 16 == 8));

  struct Place {
    unsigned line, chunk;
    bool is_wanted;

    // Lanes past the last line repeat it.
    explicit Place(int turn) {
      const unsigned number = turn * WARPGROUP + threadIdx.x % WARPGROUP;
      line = number / (RUN_LINES * LINE_CHUNKS) * RUN_LINES + number % RUN_LINES;
      chunk = number / RUN_LINES % LINE_CHUNKS;
      is_wanted = BY_MATRICES ? number / WARP * WARP < CHUNKS : line < PATCH_LINES;
      if (line >= PATCH_LINES) line = BY_MATRICES ? PATCH_LINES - 8 + line % 8 : PATCH_LINES - 1;
    }

    unsigned landed(unsigned term, unsigned line) const {
      const unsigned row = PATCH_HEIGHT > 1 ? line / PATCH_WIDTH : 0;
      return ((row * STAGE_TERMS + chunk * CHUNK_TERMS + term) * LANDED_WIDTH + line - row * PATCH_WIDTH) *
             sizeof(Operand);
    }

    unsigned turned() const { return swizzled(line * LINE_BYTES + chunk * CHUNK_BYTES); }
  };

  // Of 16-bit values a lane points at one term of 8 lines, and later at one line's 8 terms.
  static void load(unsigned patch, const Place& place, PatchChunk& chunk) {
    if constexpr (BY_MATRICES)
      asm volatile(
          "{.reg .pred p; setp.ne.b32 p, %5, 0;"
          "@p ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];}"
          : "=r"(chunk.words[0]), "=r"(chunk.words[1]), "=r"(chunk.words[2]), "=r"(chunk.words[3])
          : "r"(patch + place.landed(place.line % 8, place.line / 8 * 8)), "r"(int(place.is_wanted))
          : "memory");
    else
#pragma unroll
      for (int term = 0; term < CHUNK_TERMS; ++term)
        asm volatile("ld.shared.b32 %0, [%1];"
                     : "=r"(chunk.words[term])
                     : "r"(patch + place.landed(term, place.line))
                     : "memory");
  }

  static void store(unsigned patch, const Place& place, const PatchChunk& chunk) {
    if constexpr (BY_MATRICES)
      asm volatile(
          "{.reg .pred p; setp.ne.b32 p, %5, 0; @p stmatrix.sync.aligned.m8n8.x4.shared.b16 [%4], {%0, %1, %2, %3};}" ::
              "r"(chunk.words[0]),
          "r"(chunk.words[1]), "r"(chunk.words[2]), "r"(chunk.words[3]), "r"(patch + place.turned()),
          "r"(int(place.is_wanted))
          : "memory");
    else
      store_chunk_if(place.is_wanted, patch + place.turned(), chunk);
  }
};
