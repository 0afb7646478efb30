// An expression over operands of any strides. A pack is VEC_SIZE elements along the fastest of AXES axes, and a thread
// loads PACKS of them, a block's width apart, before it computes any. Where rows are of an odd length, a pack
// of a dense result SPANS_ROWS.
#include "common/early_start.cuh"
#include "common/nest.cuh"
#include "common/operands.cuh"

constexpr int OPERANDS = Expression::Operands::COUNT;

struct Arguments {
  Result* y;
  int64 first, end;
  Sizes<AXES> sizes;
  int64 y_strides[AXES];
  struct {
    const void* data;
    int64 strides[AXES];
  } operands[OPERANDS];
  float numbers[NUMBERS];
};

extern "C" __global__ void __launch_bounds__(THREADS) elementwise(const __grid_constant__ Arguments args) {
  await_previous_kernel();
  const Index first = Index(args.first) + (Index(blockIdx.x) * PACKS * THREADS + threadIdx.x) * VEC_SIZE;
  const Index end = args.end;

  // Beyond the end the last pack is loaded again and dropped, so that no load waits behind a branch.
  Vectors<Expression::Operands, VEC_SIZE> packs[PACKS];
  int64 y_offsets[PACKS];
#pragma unroll
  for (int pack = 0; pack < PACKS; ++pack) {
    const Index start = min(first + pack * THREADS * VEC_SIZE, end - VEC_SIZE);
    const Place<AXES> place(start, args.sizes);
    y_offsets[pack] = SPANS_ROWS ? start : place.offset(args.y_strides);
    packs[pack].for_each([&](auto& vector, int index) {
      const auto& operand = args.operands[index];
      const auto offset_of = [&](int element) {
        return Place<AXES>(start + element, args.sizes).offset(operand.strides);
      };
      if constexpr (SPANS_ROWS)
        vector.gather(operand.data, start, offset_of);
      else
        vector.load(operand.data, place.offset(operand.strides), operand.strides[0], 0);
    });
  }

#pragma unroll
  for (int pack = 0; pack < PACKS; ++pack) {
    float results[VEC_SIZE];
#pragma unroll
    for (int element = 0; element < VEC_SIZE; ++element) {
      float values[OPERANDS];
      packs[pack].read(element, values);
      results[element] = Expression::evaluate(values, args.numbers);
    }
    const auto rounded = Pack<Result, VEC_SIZE>::rounded(results);
    store_words_if(first + pack * THREADS * VEC_SIZE < end, args.y + y_offsets[pack], rounded.words);
  }
}
