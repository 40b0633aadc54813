// Kernels that map one row to one row.
#pragma once

#include "scan.h"

namespace foredraft {
namespace {

void rms_norm(const float* x, const float* weight, int count, float epsilon, float* out) {
  Floats squares{};
  for (int i = 0; i < count; i += kLanes) {
    const Floats lanes = load_first(x + i, count - i, 0);
    squares = multiply_add(lanes, lanes, squares);
  }
  const float factor = 1 / __builtin_sqrtf(sum_lanes(squares) / float(count) + epsilon);
  for (int i = 0; i < count; ++i) out[i] = x[i] * factor * weight[i];
}

// Dimension i of a head turns with dimension i + head_size / 2. `angles` holds the cosines, then
// the sines.
void rotate(const float* __restrict x, int count, const float* __restrict angles, int head_size,
            float* __restrict out) {
  const int half = head_size / 2;
  for (int head = 0; head < count; head += head_size) {
    for (int i = 0; i < half; ++i) {
      const float first = x[head + i], second = x[head + half + i];
      out[head + i] = first * angles[i] - second * angles[half + i];
      out[head + half + i] = second * angles[i] + first * angles[half + i];
    }
  }
}

void swiglu(const float* gate, const float* up, int count, float* out) {
  for (int i = 0; i < count; i += kLanes) {
    const Floats x = load<Floats>(gate + i);
    store(out + i, x / (1.0f + exp_lanes(-x)) * load<Floats>(up + i));
  }
}

}  // namespace
}  // namespace foredraft
