// Hopper's asynchronous units: the copy engine (TMA) and warpgroup products (wgmma).
// Addresses in shared memory are 32-bit offsets. The constants declare Wgmma: see nodes/hopper/wgmma_source.py.
#pragma once
#include "common/cluster.cuh"

constexpr int WARPGROUP = 4 * WARP;

// A line is one row's or column's terms in a stage. Its 16-byte chunks are swizzled over the banks.
constexpr int STAGE_TERMS = LINE_BYTES / sizeof(Operand), STEP_BYTES = 32, STEPS = LINE_BYTES / STEP_BYTES;
// With TERMS_APART a line is instead one term of 64 rows or columns, and a stage's 64 such lines form a panel.
constexpr int PANEL = 64, PANEL_BYTES = PANEL * LINE_BYTES;
constexpr int SWIZZLE_PERIOD = 1024;
static_assert(LINE_BYTES == 32 || LINE_BYTES == 64 || LINE_BYTES == 128);

// The blocks of a cluster take tiles with the same rows or with the same columns.
constexpr int COLUMN_SHARERS = CLUSTER / ROW_SHARERS;

inline unsigned swizzled(unsigned address) { return address ^ (address >> 3 & (LINE_BYTES - 16)); }

// The driver's description of a tensor, and of the box that one copy takes. See nodes/launch/tensor_maps.py.
// Coordinates run from the fastest axis to the slowest, and what lies outside the tensor arrives as zeros.
struct alignas(64) TensorMap {
  unsigned char opaque[128];

  void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this) : "memory"); }

// With several SHARERS, the box lands in the same place in every block of the cluster. The coordinates are from %4 on.
#define TENSOR_COPY(SHARERS, RANK, MODE, COORDINATES, TAPS, ...)                              \
  if constexpr (SHARERS == 1)                                                                 \
    TENSOR_COPY_AS(RANK, MODE, " [%0], [%1, {" COORDINATES "}], [%2]" TAPS ";", __VA_ARGS__); \
  else                                                                                        \
    TENSOR_COPY_AS(RANK, MODE, ".multicast::cluster [%0], [%1, {" COORDINATES "}], [%2]" TAPS ", %3;", __VA_ARGS__)
#define TENSOR_COPY_AS(RANK, MODE, REST, ...)                                                                   \
  asm volatile("cp.async.bulk.tensor." RANK ".shared::cluster.global" MODE ".mbarrier::complete_tx::bytes" REST \
               :                                                                                                \
               : "r"(target), "l"(this), "r"(landed.address), "h"(short((1 << CLUSTER) - 1)), __VA_ARGS__       \
               : "memory")

  void copy(unsigned target, Barrier landed, int term, int row) const {
    TENSOR_COPY(ROW_SHARERS, "2d", "", "%4, %5", "", "r"(term), "r"(row));
  }

  void copy(unsigned target, Barrier landed, int term, int column, int row) const {
    TENSOR_COPY(ROW_SHARERS, "3d", "", "%4, %5, %6", "", "r"(term), "r"(column), "r"(row));
  }

  void copy(unsigned target, Barrier landed, int term, int column, int row, int plane, int sample) const {
    TENSOR_COPY(1, "5d", "", "%4, %5, %6, %7, %8", "", "r"(term), "r"(column), "r"(row), "r"(plane), "r"(sample));
  }

  // From a map of five axes whose box spans the middle three. What is read once is the first to leave L2. Other copies
  // must have no policy, not even the usual one: with one, blocks that read the same lines are not served together.
  void copy_dealt(unsigned target, Barrier landed, int term, int outer, bool is_read_once) const {
#define DEALT "%4, %5, %5, %5, %6"
#define DEALT_OPERANDS "r"(term), "r"(0), "r"(outer)
    if (!is_read_once) {
      TENSOR_COPY(COLUMN_SHARERS, "5d", "", DEALT, "", DEALT_OPERANDS);
      return;
    }
    int64 policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    if constexpr (COLUMN_SHARERS == 1)
      TENSOR_COPY_AS("5d", "", ".L2::cache_hint [%0], [%1, {" DEALT "}], [%2], %7;", DEALT_OPERANDS, "l"(policy));
    else
      TENSOR_COPY_AS("5d", "", ".multicast::cluster.L2::cache_hint [%0], [%1, {" DEALT "}], [%2], %3, %7;",
                     DEALT_OPERANDS, "l"(policy));
  }

  // One tap of a run of windows, the first of which has its corner at (D, H, W) `corner` of `sample`.
  template <int AXES>
  void gather(unsigned target, Barrier landed, int term, int sample, const int (&corner)[3],
              const short (&tap)[3]) const {
    if constexpr (AXES == 1) {
      TENSOR_COPY(ROW_SHARERS, "3d", ".im2col", "%4, %5, %6", ", {%7}", "r"(term), "r"(corner[2]), "r"(sample),
                  "h"(tap[2]));
    } else if constexpr (AXES == 2) {
      TENSOR_COPY(ROW_SHARERS, "4d", ".im2col", "%4, %5, %6, %7", ", {%8, %9}", "r"(term), "r"(corner[2]),
                  "r"(corner[1]), "r"(sample), "h"(tap[2]), "h"(tap[1]));
    } else {
      TENSOR_COPY(ROW_SHARERS, "5d", ".im2col", "%4, %5, %6, %7, %8", ", {%9, %10, %11}", "r"(term), "r"(corner[2]),
                  "r"(corner[1]), "r"(corner[0]), "r"(sample), "h"(tap[2]), "h"(tap[1]), "h"(tap[0]));
    }
  }
};

// How wgmma finds lines in shared memory: their address, the steps between panels and groups of 8, and the swizzle.
// A group may start at any line, as both the copy engine and wgmma take the swizzle from the address.
inline int64 lines_at(unsigned address, unsigned group_lines = 8, unsigned panel_lines = PANEL) {
  constexpr unsigned long long SWIZZLE = LINE_BYTES == 128 ? 1 : LINE_BYTES == 64 ? 2 : 3;
  return (address & 0x3ffff) >> 4 | (TERMS_APART ? panel_lines * LINE_BYTES >> 4 : 1ull) << 16 |
         int64(group_lines * LINE_BYTES >> 4) << 32 | SWIZZLE << 62;
}

// A thread's share of 64 rows and BLOCK_COLUMNS columns: for each 8 columns, two of its row, and two 8 rows below.
using Sums = float[BLOCK_COLUMNS / 2];

// The copy engine and wgmma reach shared memory by the async proxy, which no barrier orders after plain stores.
inline void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

inline void open_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
inline void close_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING> inline void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Waits for all products, and keeps the compiler from reading their sums any earlier.
template <int COUNT, int LENGTH> inline void wait_for_sums(float (&sums)[COUNT][LENGTH]) {
  wait_for_products<0>();
#pragma unroll
  for (auto& tile : sums)
#pragma unroll
    for (float& sum : tile) asm volatile("" : "+f"(sum)::"memory");
}
