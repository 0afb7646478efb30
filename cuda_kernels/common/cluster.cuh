// From Hopper on: clusters of CLUSTER blocks, and barriers in their shared memory, whose addresses have 32 bits.
#pragma once

inline int cluster_rank() { return blockIdx.x % CLUSTER; }

inline unsigned address_in_block(unsigned address, int rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// Every thread of the cluster must call it. In a cluster of several it does not wait for this thread's stores.
inline void synchronise_cluster() {
  __syncwarp();
  if constexpr (CLUSTER == 1)
    asm volatile("barrier.sync 0;" ::: "memory");
  else
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

inline void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// A phase ends when all have arrived and the bytes expected have landed.
struct Barrier {
  static constexpr int BYTES = 8;
  unsigned address;

  void initialise(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }

  // Predicated: a branch among products in flight makes the compiler wait for each of them.
  template <bool REMOTE> void arrive_if(bool wanted, int rank) const {
    if constexpr (REMOTE)
      asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0];}" ::"r"(
                       address_in_block(address, rank)),
                   "r"(int(wanted))
                   : "memory");
    else
      asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0];}" ::"r"(address),
                   "r"(int(wanted))
                   : "memory");
  }

  void arrive_expecting(unsigned bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }

  // Store at `target` in the block `rank`, and count the bytes on this barrier there. It needs no fence.
  void send(unsigned target, float value, int rank) const {
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
                     address_in_block(target, rank)),
                 "r"(__float_as_uint(value)), "r"(address_in_block(address, rank))
                 : "memory");
  }

  void wait(unsigned parity) const {
    asm volatile(
        "{.reg .pred ended; again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1; @!ended bra again;}" ::"r"(
            address),
        "r"(parity)
        : "memory");
  }
};
