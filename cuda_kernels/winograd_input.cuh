// What the two input transforms share: all but the way a tile gets into registers.
#pragma once
#include "peak.cuh"
#include "winograd.cuh"

struct Arguments {
  const Source* x;
  Operand* v;
  int* tile_exponents;
  const float* sample_peaks;
  TensorStrides x_strides;
  DomainLayout layout;
  TileGrid grid;
  int peaks_per_sample;
};
static_assert(sizeof(Arguments) == ARGUMENT_BYTES, "differs from nodes/winograd_input.py");

using InputWindow = Window<MatrixD::COLUMNS, MatrixH::COLUMNS, MatrixW::COLUMNS>;
using InputTile = Pack<Source, LANES>[SOURCE];

inline int exponent_for_peak(float peak) { return scale_exponent((__float_as_int(peak) >> 23) - 126); }

// Write LANES columns of one row of V. The thread with column 0 records the row's scale.
inline void transform_into_v(const Arguments& args, const InputTile& tile, int exponent, int row, int column) {
  float values[LANES][TARGET];
  transform_lanes(tile, SCALED ? power_of_two(exponent) : 1.0f, values);
  store_operand<0>(args.v + args.layout.offset(row, column), args.layout, values);
  if (SCALED && column == 0) args.tile_exponents[row] = exponent;
}
