// One token's step of a recurrent state, on one tile of it. state_cache.h has the layouts.
#pragma once

#include "float_block.h"

namespace foredraft {
namespace {

constexpr int kStatePrefetchFloats = 512;

void convolve(const float* state, const float* weights, int taps, const float* x, int count,
              float* out, float* next_state) {
  for (int i = 0; i < count; i += kLanes) {
    Floats sum{};
    for (int tap = 0; tap < taps; ++tap) {
      const int at = tap * kConvolutionTile + i;
      const Floats input = load<Floats>(tap + 1 < taps ? state + at : x + i);
      sum = multiply_add(input, load<Floats>(weights + at), sum);
      if (next_state && tap > 0) store(next_state + at - kConvolutionTile, input);
    }
    if (out) store(out + i, sum);
  }
}

// The output is (a S + k u')'q = a S'q + (k . q) u. So one reading of the old state gives both u
// and the output, and a leaf of a draft tree never computes its new state.
void delta_outputs(const float* state, const DeltaInputs& in, float* update, float* out) {
  Floats by_key[kPanelVectors] = {}, by_query[kPanelVectors] = {};
  for (int i = 0; i < in.key_dim; ++i, state += kPanelWidth) {
    const Floats key = splat(in.key[i]), query = splat(in.query[i]);
    prefetch<kPrefetch.level>(state + kStatePrefetchFloats);
    prefetch<kPrefetch.level>(state + kStatePrefetchFloats + kPanelWidth / 2);
    FOREDRAFT_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      const Floats line = load<Floats>(state + v * kLanes);
      by_key[v] = multiply_add(line, key, by_key[v]);
      by_query[v] = multiply_add(line, query, by_query[v]);
    }
  }
  Floats products{};
  for (int i = 0; i < in.key_dim; i += kLanes) {
    products = multiply_add(load_partial(in.key + i, in.key_dim - i, 0),
                            load_partial(in.query + i, in.key_dim - i, 0), products);
  }
  const Floats overlap = splat(sum_lanes(products));
  FOREDRAFT_UNROLL
  for (int v = 0; v < kPanelVectors; ++v) {
    const int first = v * kLanes, left = in.columns - first;
    const Floats u = in.beta * (load_partial(in.value + first, left, 0) - in.decay * by_key[v]);
    store(update + first, u);
    store_partial(out + first, left, multiply_add(overlap, u, in.decay * by_query[v]));
  }
}

void delta_update(const float* state, int key_dim, const float* key, float decay,
                  const float* update, float* next_state) {
  const FloatBlock u = FloatBlock::read<Format::F32>(update, kPanelWidth);
  for (int i = 0; i < key_dim; ++i, state += kPanelWidth, next_state += kPanelWidth) {
    const Floats k = splat(key[i]);
    FOREDRAFT_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      const Floats decayed = decay * load<Floats>(state + v * kLanes);
      store(next_state + v * kLanes, multiply_add(k, u.vectors[v], decayed));
    }
  }
}

}  // namespace
}  // namespace foredraft
