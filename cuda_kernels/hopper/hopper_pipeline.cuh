// The frame of a Hopper kernel. Blocks are persistent, and take tiles in turn. In each, a producer feeds
// rings of stages through the copy engine, running ahead into the next tile, and consumer warpgroups multiply.
// The blocks of a cluster have one operand in common, and each fetches a share of it for all.
#pragma once
#include "common/early_start.cuh"
#include "hopper/hopper.cuh"
#include "common/indexing.cuh"

constexpr int THREADS = (CONSUMERS + 1) * WARPGROUP;
constexpr int PRODUCER_REGISTERS = CONSUMERS <= 2 ? 40 : 32;
constexpr int CONSUMER_REGISTERS = CONSUMERS <= 2 ? 232 : CONSUMERS == 3 ? 160 : 112;
constexpr int COLUMN_BYTES = BLOCK_COLUMNS * LINE_BYTES, COPIED_COLUMN_BYTES = COPIED_COLUMNS * LINE_BYTES;
static_assert(COLUMN_BYTES / COLUMN_SHARERS % (8 * LINE_BYTES) == 0, "a block's share must hold whole swizzles");

#define HOPPER_KERNEL extern "C" __global__ void __launch_bounds__(THREADS, 1) __cluster_dims__(CLUSTER, 1, 1)

extern __shared__ __align__(SWIZZLE_PERIOD)
unsigned char shared_memory[];

inline unsigned shared_start() { return __cvta_generic_to_shared(shared_memory); }

inline int lane_index() { return threadIdx.x % WARP; }

// Through a shuffle, which tells the compiler that the whole warp has one value.
inline int warpgroup_index() { return __shfl_sync(WHOLE_WARP, threadIdx.x / WARPGROUP, 0); }

inline int warp_in_warpgroup() { return __shfl_sync(WHOLE_WARP, threadIdx.x % WARPGROUP / WARP, 0); }

// Always the same lane of a whole warp. Under this condition the compiler knows that one thread runs. Under any other
// it wraps each copy in a loop over the lanes, and the producer is then too slow for small stages.
inline bool is_elected_lane() {
  int elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

inline bool is_elected() { return warp_in_warpgroup() == 0 && is_elected_lane(); }

struct Slot {
  unsigned address;
  Barrier landed;
};

// Each thread keeps its own place in the ring. A slot is free when the READERS of all its SHARERS have released it.
template <int SLOTS, int SLOT_BYTES, int SHARERS, int READERS = CONSUMERS> class Ring {
 public:
  static constexpr int BYTES = SLOTS * SLOT_BYTES, BARRIER_BYTES = 2 * SLOTS * Barrier::BYTES;

  Ring(unsigned data, unsigned barriers) : data_(data), barriers_(barriers) {}

  // `copiers` are the threads that fill a slot beside the copy engine, and arrive on its barrier too.
  void initialise(int copiers = 0) const {
    for (int slot = 0; slot < SLOTS; ++slot) {
      full(slot).initialise(1 + copiers);
      empty(slot).initialise(SHARERS * READERS * WARPGROUP / WARP);
    }
    publish_barriers();
  }

  // For the producer: the next free slot.
  Slot claim() {
    empty(next_).wait(parity_ ^ 1);
    const Barrier landed = full(next_);
    return {advance(), landed};
  }

  // The same for its elected thread, which must then have `bytes` copied there.
  Slot fill(unsigned bytes = SLOT_BYTES) {
    const Slot slot = claim();
    slot.landed.arrive_expecting(bytes);
    return slot;
  }

  // For the producer, in the end. A block must not leave before the others' releases have reached it, and a relaxed
  // barrier of the cluster can overtake those where stores hold them up.
  void drain() {
#pragma unroll 1
    for (int slot = 0; SHARERS > 1 && slot < SLOTS; ++slot) claim();
  }

  // For a consumer: the address of the next full slot.
  unsigned take() {
    full(next_).wait(parity_);
    return advance();
  }

  // For a consumer warp: it has done with the oldest slot that it holds, if it `holds` one.
  void release(bool holds = true) {
    empty(oldest_).template arrive_if<(SHARERS > 1)>(holds & lane_index() < SHARERS, lane_index() % SHARERS);
    oldest_ = oldest_ + holds == SLOTS ? 0 : oldest_ + holds;
  }

 private:
  Barrier full(int slot) const { return {barriers_ + slot * Barrier::BYTES}; }
  Barrier empty(int slot) const { return full(SLOTS + slot); }

  unsigned advance() {
    const unsigned address = data_ + next_ * SLOT_BYTES;
    if (++next_ == SLOTS) next_ = 0, parity_ ^= 1;
    return address;
  }

  unsigned data_, barriers_, next_ = 0, oldest_ = 0, parity_ = 0;
};

// The right operand's rows are the GEMM's columns. The map deals them out so that the sums which a thread
// ends up with are those of VEC_SIZE neighbouring columns, and can be stored with no exchange between threads.
inline void copy_columns(const TensorMap& right, unsigned target, Barrier landed, int term, int first_column,
                         bool is_read_once = false) {
  constexpr int SHARE = BLOCK_COLUMNS / COLUMN_SHARERS, DEALT_TOGETHER = VEC_SIZE > 2 ? 4 * VEC_SIZE : 1;
  static_assert(SHARE % DEALT_TOGETHER == 0);
  const int own = cluster_rank() % COLUMN_SHARERS * SHARE;
  right.copy_dealt(target + own * LINE_BYTES, landed, term, unsigned(first_column + own) / DEALT_TOGETHER,
                   is_read_once);
}

// Tiles are numbered for whole clusters.
template <class Work> inline void for_each_tile(unsigned tiles, Work work) {
#pragma unroll 1
  for (unsigned tile = blockIdx.x / CLUSTER; tile < tiles; tile += gridDim.x / CLUSTER) work(tile);
}

// `produce()` runs on the producer's whole warpgroup, which hands most of its registers to the consumers, if several.
// If it AWAITS the previous kernel itself, it can find its first copy's coordinates meanwhile.
template <bool AWAITS = false, class Produce, class Consume> inline void run_roles(Produce produce, Consume consume) {
  fence_async_proxy();
  if constexpr (CLUSTER > 1) __syncthreads();
  synchronise_cluster();  // the barriers are ready in every block
  const int warpgroup = warpgroup_index();
  if (!AWAITS || warpgroup < CONSUMERS) await_previous_kernel();
  if (warpgroup == CONSUMERS) {
    if constexpr (CONSUMERS > 1) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(PRODUCER_REGISTERS));
    produce();
  } else {
    if constexpr (CONSUMERS > 1) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMER_REGISTERS));
    consume(warpgroup);
  }
}
