// What the two direct kernels share. They run on the ordinary cores, for layers too thin to fill a matrix unit.
//
// A thread takes LANES output channels and, at a time, SOURCE_LANES input channels of their group.
// In a DEPTHWISE layer each lane is a group of its own, so the two counts are equal and the lanes pair up.
#pragma once
#include "epilogue.cuh"
#include "geometry.cuh"

// The input channels that one step adds to each lane.
constexpr int TERMS = DEPTHWISE ? 1 : SOURCE_LANES;

inline int source_lane(int lane, int term) { return DEPTHWISE ? lane : term; }

inline Sum product(float a, float b) { return IS_INTEGER ? Sum(int(a) * int(b)) : Sum(a * b); }
