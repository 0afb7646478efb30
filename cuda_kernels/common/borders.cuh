// Padding that repeats a tensor's own elements, read by mapping indices. The constants give each axis its BORDER.
#pragma once

enum class Border { NONE, REFLECT, REPLICATE, CIRCULAR };

constexpr Border border_of(int axis) {
  return Border(axis == 0 ? DEPTH_BORDER : axis == 1 ? HEIGHT_BORDER : WIDTH_BORDER);
}
constexpr bool has_border(int axis) { return border_of(axis) != Border::NONE; }

// The element that stands at `index`, which may lie up to one `size` beyond either end.
inline int beyond_border(int axis, int index, int size) {
  const int last = size - 1;
  switch (border_of(axis)) {
    case Border::REFLECT:
      return last - abs(last - abs(index));
    case Border::REPLICATE:
      return max(0, min(index, last));
    case Border::CIRCULAR:
      return index + (index < 0 ? size : index > last ? -size : 0);
    default:
      return index;
  }
}
