// Kernels that map one row to one row.
#pragma once

#include "softmax.h"

namespace foredraft {
namespace {

float mean(const float* x, int count) {
  Floats sums{};
  for (int i = 0; i < count; i += kLanes) sums += load_partial(x + i, count - i, 0);
  return sum_lanes(sums) / float(count);
}

void norm(const float* x, const float* weight, int count, float epsilon, bool subtract_mean,
          float* out) {
  const float shift = subtract_mean ? mean(x, count) : 0;
  Floats squares{};
  for (int i = 0; i < count; i += kLanes) {
    const Floats lanes = load_partial(x + i, count - i, shift) - shift;
    squares = multiply_add(lanes, lanes, squares);
  }
  const float inverse_rms = 1 / __builtin_sqrtf(sum_lanes(squares) / float(count) + epsilon);
  for (int i = 0; i < count; ++i) out[i] = (x[i] - shift) * inverse_rms * weight[i];
}

// Applies rope, rotating each head's dimension i together with its dimension i + rotated / 2.
// `cos_sin` holds the cosines and then the sines.
void rotary(const float* __restrict x, int count, const float* __restrict cos_sin, int head_dim,
            int rotated, float* __restrict out) {
  const int half = rotated / 2;
  for (int head = 0; head < count; head += head_dim) {
    for (int i = 0; i < half; ++i) {
      const float first = x[head + i], second = x[head + half + i];
      out[head + i] = first * cos_sin[i] - second * cos_sin[half + i];
      out[head + half + i] = second * cos_sin[i] + first * cos_sin[half + i];
    }
    for (int i = rotated; i < head_dim; ++i) out[head + i] = x[head + i];
  }
}

// Every activation has the form y * sigmoid(t). For SiLU, y and t are both x. GELU's tanh
// approximation has that form too, because 1 + tanh(t / 2) = 2 * sigmoid(t).
void activate(Activation kind, const float* in, const float* up, int count, float* out) {
  constexpr float kGeluSlope = 1.59576912f;  // 2 sqrt(2 / pi)
  const Floats limit = splat(7.0f);
  for (int i = 0; i < count; i += kLanes) {
    const Floats x = load<Floats>(in + i);
    Floats y = x, t = x, factor = up ? load<Floats>(up + i) : splat(1.0f);
    if (kind == Activation::Gelu) {
      t = kGeluSlope * (x + 0.044715f * x * x * x);
    } else if (kind == Activation::Sigmoid) {
      y = splat(1.0f);
    } else if (kind == Activation::ClampedSwiglu) {
      y = min_of(limit, x);
      t = 1.702f * y;
      factor = max_of(-limit, min_of(limit, factor)) + 1.0f;
    }
    store(out + i, y / (1.0f + exp_lanes(-t)) * factor);
  }
}

void soft_cap(const float* in, int count, float cap, float* out) {
  for (int i = 0; i < count; i += kLanes) {
    const Floats x = load<Floats>(in + i);
    const Floats tanh = 1.0f - 2.0f / (1.0f + exp_lanes(x * (2 / cap)));
    // x * 0 is NaN if x is infinite, so a logit that overflowed is reported and not capped.
    store(out + i, cap * tanh + x * 0.0f);
  }
}

}  // namespace
}  // namespace foredraft
