// Products on the tensor cores of words: two 16-bit values, or a float32 as TF32. Both lie alike in a warp's registers.
// Split operands are two TF32 halves, which have float32's range and so need no scale.
#pragma once
#include "common/tensor_cores.cuh"

constexpr int PER_WORD = 4 / sizeof(Source), HALVES = SPLIT ? 2 : 1;

inline int lane() { return threadIdx.x % WARP; }

// The tensor cores would truncate.
inline unsigned rounded_word(unsigned bits) {
  if constexpr (PER_WORD == 1 && !SPLIT) asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
  return bits;
}

template <int COUNT> struct Words {
  unsigned halves[HALVES][COUNT];

  void set(int index, unsigned bits) {
    // A NaN that this rounding spoils lives on in the low half.
    const unsigned high = halves[0][index] = SPLIT ? (bits + 0x1000) & 0xffffe000 : bits;
    if constexpr (SPLIT) halves[1][index] = __float_as_uint(__uint_as_float(bits) - __uint_as_float(high));
  }
};

// sums (16 × 8) += left (16 × 8 words) · right (8 words × 8), of one half of each.
inline void add_product(float (&sums)[4], const unsigned (&left)[4], const unsigned* right) {
  if constexpr (PER_WORD == 2)
    multiply_add<Source>(sums, left, right[0], right[1]);
  else
    asm volatile(
        "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]));
}

// The same over 4 words of 16-bit values.
inline void add_half_product(float (&sums)[4], const unsigned (&left)[4], unsigned right) {
#define MULTIPLY(type)                                                      \
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32." type "." type        \
               ".f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"          \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
               : "r"(left[0]), "r"(left[1]), "r"(right))
  if constexpr (IS_SAME<Source, float16>)
    MULTIPLY("f16");
  else
    MULTIPLY("bf16");
#undef MULTIPLY
}

// Call visit(half of left, half of right) on each product of a sum, the small ones first.
template <class Visit> inline void for_each_part(Visit visit) {
#pragma unroll
  for (int part = 2 * HALVES - 2; part >= 0; --part) visit(part / 2, part % 2);
}
