// Several expressions over the same small operands. A thread takes one element of each result.
#include "common/early_start.cuh"
#include "common/nest.cuh"
#include "common/operands.cuh"

constexpr int OPERANDS = Formula<0>::Operands::COUNT;

struct Tensor {
  void* data;
  int64 strides[AXES];
};

struct Arguments {
  Tensor results[RESULTS], operands[OPERANDS];
  Sizes<AXES> sizes;
  unsigned elements;
  float numbers[RESULTS][NUMBERS];
};

template <int RESULT = 0> inline void store(const Arguments& args, const Place<AXES>& place, const float* values) {
  const Tensor& y = args.results[RESULT];
  static_cast<float*>(y.data)[place.offset(y.strides)] = Formula<RESULT>::evaluate(values, args.numbers[RESULT]);
  if constexpr (RESULT + 1 < RESULTS) store<RESULT + 1>(args, place, values);
}

extern "C" __global__ void __launch_bounds__(THREADS) elementwise_group(const __grid_constant__ Arguments args) {
  await_previous_kernel();
  const unsigned element = blockIdx.x * THREADS + threadIdx.x;
  if (element >= args.elements) return;
  const Place<AXES> place(element, args.sizes);
  Vectors<Formula<0>::Operands, 1> loaded;
  loaded.for_each([&](auto& vector, int index) {
    vector.load(args.operands[index].data, place.offset(args.operands[index].strides), 0, 0);
  });
  float values[OPERANDS];
  loaded.read(0, values);
  store(args, place, values);
}
