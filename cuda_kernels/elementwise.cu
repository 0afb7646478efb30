// A chain of sums, products and activations. A thread takes LANES elements along the fastest of AXES axes.
#include "activation.cuh"
#include "early_start.cuh"
#include "lanes.cuh"

struct Operand {
  const void* data;
  int64 strides[MOST_AXES];
  ActivationParameters activation;
};

struct Arguments {
  Result* y;
  int64 first, end;
  int64 sizes[MOST_AXES], y_strides[MOST_AXES];
  Operand operands[MOST_OPERANDS];
};
static_assert(sizeof(Arguments) == ARGUMENT_BYTES, "differs from nodes/elementwise.py");

enum class Join { START, ADD, MUL };

// One operand: how it is read, how it joins the values so far, and the activation that follows.
template <class T, Access ACCESS, Join JOIN, Activation ACTIVATION> struct Link {
  static void apply(const Operand& operand, const int64 (&at)[AXES], float (&values)[LANES]) {
    int64 offset = 0;
#pragma unroll
    for (int axis = 0; axis < AXES; ++axis) offset += at[axis] * operand.strides[axis];
    float taken[LANES];
    load_lanes<ACCESS>(static_cast<const T*>(operand.data) + offset, operand.strides[0], taken);
#pragma unroll
    for (int lane = 0; lane < LANES; ++lane) {
      const float joined = JOIN == Join::START ? taken[lane]
                           : JOIN == Join::ADD ? values[lane] + taken[lane]
                                               : values[lane] * taken[lane];
      values[lane] = activate<ACTIVATION>(joined, operand.activation);
    }
  }
};

template <class... Links> inline void apply(const Operand* operand, const int64 (&at)[AXES], float (&values)[LANES]) {
  (Links::apply(*operand++, at, values), ...);
}

extern "C" __global__ void __launch_bounds__(THREADS) elementwise(const __grid_constant__ Arguments args) {
  await_previous_kernel();
  int64 rest = args.first + (int64(blockIdx.x) * THREADS + threadIdx.x) * LANES;
  if (rest >= args.end) return;

  int64 at[AXES], y_offset = 0;
#pragma unroll
  for (int axis = 0; axis < AXES; ++axis) {
    const int64 slower = axis + 1 < AXES ? rest / args.sizes[axis] : 0;
    at[axis] = rest - slower * args.sizes[axis];
    y_offset += at[axis] * args.y_strides[axis];
    rest = slower;
  }

  float values[LANES];
  apply<LINKS>(args.operands, at, values);
  Pack<Result, LANES>::rounded(values).store(args.y + y_offset);
}
