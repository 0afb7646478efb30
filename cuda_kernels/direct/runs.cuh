// Accesses that take either neighbouring channels of one point, or a run of neighbouring points of one channel.
#pragma once
#include "common/epilogue.cuh"

// Or zeros. Predicated, since the compiler would move no other work across a branch around the load.
template <int N, class T> inline Pack<T, N> load_pack_if(bool wanted, const T* address) {
  unsigned words[4] = {};
#define LOAD_IF(instruction)                                                     \
  asm volatile("{.reg .pred p; setp.ne.u32 p, %5, 0; @p " instruction ", [%4];}" \
               : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])  \
               : "l"(address), "r"(int(wanted)))
  if constexpr (N * sizeof(T) == 16)
    LOAD_IF("ld.global.v4.u32 {%0, %1, %2, %3}");
  else if constexpr (N * sizeof(T) == 8)
    LOAD_IF("ld.global.v2.u32 {%0, %1}");
  else if constexpr (N * sizeof(T) == 4)
    LOAD_IF("ld.global.u32 %0");
  else
    LOAD_IF("ld.global.u16 %0");
#undef LOAD_IF
  Pack<T, N> pack;
#pragma unroll
  for (int word = 0; word < pack.WORDS; ++word) pack.words[word] = words[word];
  return pack;
}

// Which of `count` results, `stride` apart, takes that value with that tap; or -1.
constexpr int taker(int value, int tap, int stride, int count) {
  return value >= tap && (value - tap) % stride == 0 && (value - tap) / stride < count ? (value - tap) / stride : -1;
}

// What one store takes. One of the two factors is 1.
using ResultRun = Pack<Result, RESULT_RUN * RESULT_VEC_SIZE>;

// The epilogue of sum_at(point of the run, channel of the vector). The points must exist.
template <class SumAt>
inline ResultRun finished_run(const Epilogue& epilogue, Point point, int channel,
                              const Epilogue::ByChannel<RESULT_VEC_SIZE>& by_channel, SumAt sum_at) {
  float results[RESULT_RUN * RESULT_VEC_SIZE];
#pragma unroll
  for (int index = 0; index < RESULT_RUN; ++index, ++point.at[2]) {
    const auto by_point = epilogue.by_point<RESULT_VEC_SIZE>(epilogue.offsets_at(point), channel);
#pragma unroll
    for (int element = 0; element < RESULT_VEC_SIZE; ++element)
      results[index + element] =
          epilogue.evaluate<RESULT_VEC_SIZE>(sum_at(index, element), element, by_point, by_channel);
  }
  return ResultRun::rounded(results);
}
