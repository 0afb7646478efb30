// y = activation(a + b), or of a alone. A thread takes LANES elements along the fastest of AXES axes.
#include "activation.cuh"
#include "pack.cuh"

struct Arguments {
  Result* y;
  const First* a;
  const Second* b;
  int64 first, end;
  int64 sizes[MOST_AXES], y_strides[MOST_AXES], a_strides[MOST_AXES], b_strides[MOST_AXES];
  ActivationParameters activation;
};
static_assert(sizeof(Arguments) == ARGUMENT_BYTES, "differs from nodes/elementwise.py");

extern "C" __global__ void __launch_bounds__(THREADS) elementwise(const __grid_constant__ Arguments args) {
  int64 rest = args.first + (int64(blockIdx.x) * THREADS + threadIdx.x) * LANES;
  if (rest >= args.end) return;

  int64 y_offset = 0, a_offset = 0, b_offset = 0;
#pragma unroll
  for (int axis = 0; axis < AXES; ++axis) {
    const int64 slower = axis + 1 < AXES ? rest / args.sizes[axis] : 0, index = rest - slower * args.sizes[axis];
    y_offset += index * args.y_strides[axis];
    a_offset += index * args.a_strides[axis];
    b_offset += index * args.b_strides[axis];
    rest = slower;
  }

  const auto a = Pack<First, LANES>::load(args.a + a_offset);
  const auto b = ADDS ? Pack<Second, LANES>::load(args.b + b_offset) : Pack<Second, LANES>{};
  float values[LANES];
#pragma unroll
  for (int lane = 0; lane < LANES; ++lane)
    values[lane] = activate<ACTIVATION>(ADDS ? a[lane] + b[lane] : a[lane], args.activation);
  Pack<Result, LANES>::rounded(values).store(args.y + y_offset);
}
