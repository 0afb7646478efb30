// The blocks of a cluster send each other their peaks. A cluster's own barrier would wait for their stores as well.
#pragma once
#include "common/cluster.cuh"
#include "common/peak.cuh"

// Each of a block's ROWS rows of threads has a peak of its own. Every thread must make one, and call `largest` once.
template <int ROWS> class PeakExchange {
 public:
  PeakExchange() {
    if constexpr (CLUSTER > 1) {
      if (threadIdx.x == 0 && threadIdx.y == 0) {
        landed().initialise(1);
        landed().arrive_expecting(ROWS * CLUSTER * sizeof(float));
        publish_barriers();
      }
      __syncwarp();
      asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
    }
  }

  // From the row's peak in this block, to that in all.
  float largest(float peak) const {
    if constexpr (CLUSTER > 1) {
      __shared__ float peaks[ROWS][CLUSTER];
      float* row = peaks[threadIdx.y];
      asm volatile("barrier.cluster.wait;" ::: "memory");  // every block's barrier is ready
      if (threadIdx.x < CLUSTER) landed().send(__cvta_generic_to_shared(row + cluster_rank()), peak, threadIdx.x);
      landed().wait(0);
      peak = warp_peak(row[threadIdx.x % WARP % CLUSTER]);
    }
    return peak;
  }

 private:
  static Barrier landed() {
    __shared__ int64 word;
    return {unsigned(__cvta_generic_to_shared(&word))};
  }
};
