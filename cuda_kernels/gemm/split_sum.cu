// The sum of a split reduction's partial results, in a fixed order, and the epilogue.
// The rows of a block share the partials of its elements. A thread takes VEC_SIZE, or one if there is an epilogue.
#include "common/early_start.cuh"
#include "common/epilogue.cuh"

struct Arguments {
  const Sum* partials;
  Writer writer;
  int64 elements, sizes[MOST_AXES], result_strides[MOST_AXES];
  // The sample, the channel and the three spatial axes, as they lie in a partial result.
  struct {
    int64 stride, size;
  } axes[5];
  int splits;
};

struct alignas(VEC_SIZE * sizeof(Sum)) Sums {
  Sum at[VEC_SIZE];

  void add(const Sums other) {
#pragma unroll
    for (int index = 0; index < VEC_SIZE; ++index) at[index] += other.at[index];
  }
};

extern "C" __global__ void __launch_bounds__(THREADS) split_sum(const __grid_constant__ Arguments args) {
  await_previous_kernel();
  __shared__ Sums shared[THREADS];
  const int64 element = (int64(blockIdx.x) * blockDim.x + threadIdx.x) * VEC_SIZE;
  Sums sum = {};
  if (element < args.elements) {
#pragma unroll 8
    for (int split = threadIdx.y; split < args.splits; split += blockDim.y)
      sum.add(*reinterpret_cast<const Sums*>(args.partials + split * args.elements + element));
  }

  const int thread = threadIdx.y * blockDim.x + threadIdx.x;
  for (int rows = blockDim.y / 2; rows > 0; rows /= 2) {
    if (threadIdx.y >= rows && threadIdx.y < 2 * rows) shared[thread] = sum;
    __syncthreads();
    if (threadIdx.y < rows) sum.add(shared[thread + rows * blockDim.x]);
  }
  if (threadIdx.y != 0 || element >= args.elements) return;

  int64 rest = element, offset = 0;
#pragma unroll
  for (int axis = 0; axis < AXES; ++axis) {
    const int64 slower = axis + 1 < AXES ? rest / args.sizes[axis] : 0, index = rest - slower * args.sizes[axis];
    rest = slower;
    offset += index * args.result_strides[axis];
  }
  const auto along = [&](int axis) { return int(element / args.axes[axis].stride % args.axes[axis].size); };
  const Epilogue& epilogue = args.writer.epilogue;
  const auto offsets = epilogue.offsets_at(Point(along(0), along(2), along(3), along(4)));
  args.writer.store(sum.at, offset, epilogue.by_point<VEC_SIZE>(offsets, along(1)),
                    epilogue.by_channel<VEC_SIZE>(along(1)));
}
