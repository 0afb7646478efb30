// Ampere's asynchronous copies and matrix instructions. Shared memory is addressed by 32-bit offsets.
#pragma once

// What one copy moves, and one row of a matrix that ldmatrix reads: eight 16-bit values.
struct alignas(16) Chunk {
  unsigned words[4];
};

// Unwanted bytes are not read, and arrive as zeros. Only whole chunks can bypass L1.
template <bool THROUGH_L1, int BYTES = sizeof(Chunk)>
inline void copy_async(unsigned target, const void* source, bool wanted) {
  const int read = wanted ? BYTES : 0;
  if constexpr (THROUGH_L1)
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(target), "l"(source), "n"(BYTES), "r"(read));
  else
    asm volatile("cp.async.cg.shared.global [%0], [%1], %2, %3;" ::"r"(target), "l"(source), "n"(BYTES), "r"(read));
}

inline void close_copy_group() { asm volatile("cp.async.commit_group;"); }

template <int STILL_PENDING> inline void wait_for_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(STILL_PENDING) : "memory");
}

// Four 8 × 8 matrices. Lanes 8i to 8i + 7 give the addresses of the rows of matrix i.
template <bool TRANSPOSE> inline void load_matrices(unsigned (&matrices)[4], unsigned row_address) {
  if constexpr (TRANSPOSE)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
                 : "r"(row_address));
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
                 : "r"(row_address));
}

// sums (16 × 8) += left (16 × 16) · right (16 × 8). Lane l holds rows l/4 and l/4 + 8 of columns 2(l%4) and 2(l%4) + 1.
template <class T>
inline void multiply_add(float (&sums)[4], const unsigned (&left)[4], unsigned right0, unsigned right1) {
  if constexpr (IS_SAME<T, float16>)
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right0), "r"(right1));
  else
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right0), "r"(right1));
}
