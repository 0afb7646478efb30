// Stream-K. The tiles of a last wave that would leave multiprocessors idle are laid end to end, and each cluster
// takes an equal share of their stages. A cluster whose share holds a tile's end stores that tile, and the clusters
// before it hand their partial sums over. They do that first, and are started first, so no block waits for one that
// has no room to start. The host's side is nodes/hopper/stream_k.py.
#pragma once
#include "hopper/hopper_main_loop.cuh"

struct Shares {
  float4* sums;     // (blocks, warps, fours of a thread's sums, lanes)
  int64* flags;     // (blocks, warps)
  Divider stages;   // of a tile, for each tap
  int whole_waves;  // in which each cluster has a tile to itself
  int share;        // in stages; no more than a tile's
};

// A tile, and the stages of each tap that a block sums.
struct Piece {
  unsigned tile;
  int first_stage, end_stage;
};

template <class Work> inline void for_each_piece(const Shares& shares, unsigned tiles, Work work) {
  const int stages = shares.stages.divisor;
  if constexpr (!STREAM_K) return for_each_tile(tiles, [&](unsigned tile) { work(Piece{tile, 0, stages}); });
  const unsigned cluster = blockIdx.x / CLUSTER, clusters = gridDim.x / CLUSTER;
#pragma unroll 1
  for (int wave = -1; wave <= shares.whole_waves; ++wave) {
    unsigned tile = cluster * shares.share;
    const int first = shares.stages.take(tile), end = first + shares.share;
    tile += shares.whole_waves * clusters;
    const Piece handed_over = end < stages ? Piece{tile, first, end} : Piece{tile + 1, 0, end - stages};
    const Piece whole{wave * clusters + cluster, 0, stages}, stored{tile, first, end < stages ? first : stages};
    const Piece piece = wave < 0 ? handed_over : wave < shares.whole_waves ? whole : stored;
    if (piece.tile < tiles & piece.first_stage < piece.end_stage) work(piece);
  }
}

// Each warp has its own sums and its own flag.
class Handover {
 public:
  static void give(const Shares& shares, const Sums (&sums)[ROW_TILES]) {
    float4* target = sums_of(shares, 0);
#pragma unroll
    for (int four = 0; four < FOURS; ++four) {
      const float* own = sums[four / TILE_FOURS] + four % TILE_FOURS * 4;
      __stcg(target + four * WARP, make_float4(own[0], own[1], own[2], own[3]));
    }
    __syncwarp();
    if (lane_index() == 0)
      asm volatile("st.release.gpu.global.b64 [%0], %1;" ::"l"(shares.flags + warp_of(0)), "l"(RAISED) : "memory");
  }

  // In a fixed order, so that the bits never vary.
  static void take(const Shares& shares, const Piece& piece, Sums (&sums)[ROW_TILES]) {
    const int givers = ceil_div(piece.first_stage, shares.share);
    if (lane_index() < givers) {
      int64 *flag = shares.flags + warp_of(lane_index() + 1), seen;
      do asm volatile("ld.acquire.gpu.global.b64 %0, [%1];" : "=l"(seen) : "l"(flag) : "memory");
      while (seen != RAISED);
      *flag = 0;
    }
    __syncwarp();
#pragma unroll 1
    for (int giver = 1; giver <= givers; ++giver) {
      const float4* source = sums_of(shares, giver);
#pragma unroll
      for (int four = 0; four < FOURS; ++four) {
        const float4 given = __ldcg(source + four * WARP);
        float* own = sums[four / TILE_FOURS] + four % TILE_FOURS * 4;
        own[0] += given.x, own[1] += given.y, own[2] += given.z, own[3] += given.w;
      }
    }
  }

 private:
  // A workspace is never cleared, so this is a value that no tensor holds: NaNs in every type of float, with
  // payloads that no arithmetic makes. Each launch lowers every flag that it raises.
  static constexpr int64 RAISED = 0x7ff9ffb57fd3ffa7;
  static constexpr int TILE_FOURS = BLOCK_COLUMNS / 8, FOURS = ROW_TILES * TILE_FOURS;

  // This warp's counterpart, so many clusters earlier.
  static unsigned warp_of(int earlier) {
    return ((blockIdx.x - earlier * CLUSTER) * CONSUMERS * WARPGROUP + threadIdx.x) / WARP;
  }

  static float4* sums_of(const Shares& shares, int earlier) {
    return shares.sums + warp_of(earlier) * FOURS * WARP + lane_index();
  }
};
