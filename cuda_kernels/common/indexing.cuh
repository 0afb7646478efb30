// Strides, and division by a number that the host knew beforehand.
#pragma once

// Tensors are seen as 3-D, with axes D, H and W; the first 3 - RANK hold one element.
constexpr int FIRST_AXIS = 3 - RANK;
// Winograd down the rows stands a 1-D signal on end.
constexpr int DOWN = RANK == 1 ? 2 : 1, ACROSS = 3 - DOWN;

// The mark of an offset with no element behind it.
constexpr int64 NOWHERE = -0x7fffffffffffffffLL;

struct TensorStrides {
  int64 outer, channel, space[3];
};

// Exact for dividends below 2^31. See nodes/launch/launches.py.
struct Divider {
  unsigned divisor, multiplier, shift;

  // Divide `value` in place, and return the remainder.
  int take(unsigned& value) const {
    const unsigned quotient = (__umulhi(value, multiplier) + value) >> shift, remainder = value - quotient * divisor;
    value = quotient;
    return remainder;
  }
};

// A point of a (sample, D, H, W) grid, from its row-major index.
struct Point {
  unsigned sample = 0;
  int at[3] = {};

  Point() = default;

  Point(unsigned index, const Divider (&extents)[3]) : sample(index) {
#pragma unroll
    for (int axis = 2; axis >= FIRST_AXIS; --axis) at[axis] = extents[axis].take(sample);
  }

  Point(unsigned sample, int d, int h, int w) : sample(sample), at{d, h, w} {}

  int64 offset(const TensorStrides& strides) const {
    int64 sum = sample * strides.outer;
#pragma unroll
    for (int axis = FIRST_AXIS; axis < 3; ++axis) sum += at[axis] * strides.space[axis];
    return sum;
  }
};
