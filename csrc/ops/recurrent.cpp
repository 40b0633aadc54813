// The operations of recurrent layers. Each task walks one tile of one sequence's state.
#include <algorithm>
#include <cmath>

#include "../program.h"

namespace foredraft {

namespace {

float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }
float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

}  // namespace

void Program::use_states(std::shared_ptr<StateCache> cache) {
  require(!states_, "a program has only one cache of states");
  states_ = std::move(cache);
  operations_.push_back([this](const ForwardBatch& batch) {
    walks_.clear();
    for (size_t s = 0; s < batch.segments.size(); ++s) {
      walks_.emplace_back(batch.segments[s], batch.first_rows[s], states_->slots,
                          states_->log_rows);
    }
  });
}

void Program::check_state_range(StateFloats offset, StateFloats size) const {
  require(states_ && offset.slot <= states_->size.slot && offset.log_row <= states_->size.log_row &&
              size.slot <= states_->size.slot - offset.slot &&
              size.log_row <= states_->size.log_row - offset.log_row,
          "a layer's state does not fit the cache");
}

// Calls step(tile, row, log, from, to) for each step of each walk. `log` is the layer's part of the
// log row, and `from` and `to` are the tile's states. `log` and `to` are null if there is none.
template <class Shape, class Step>
void Program::walk_states(const Shape& shape, StateFloats offset, const Step& step) {
  const size_t floats = shape.tile_floats();
  device_->pool.run(int(walks_.size()) * shape.tiles(), [&](int task, int thread) {
    const StateWalk& walk = walks_[task / shape.tiles()];
    const int tile = task % shape.tiles();
    float* scratch = thread_floats_[thread].reserve(walk.scratch_states * floats);
    float* zeros = nullptr;
    if (walk.steps.front().from.kind == StatePlace::kZeros) {
      zeros = scratch;  // Only the first step reads it, and a step may write where it reads.
      std::fill_n(zeros, floats, 0.0f);
    }
    const auto address = [&](StatePlace place) -> float* {
      switch (place.kind) {
        case StatePlace::kZeros:
          return zeros;
        case StatePlace::kSlot:
          return states_->slot(place.index) + offset.slot + tile * floats;
        case StatePlace::kScratch:
          return scratch + place.index * floats;
        default:
          return nullptr;
      }
    };
    for (const StateStep& each : walk.steps) {
      float* log = each.log_row < 0 ? nullptr : states_->log_row(each.log_row) + offset.log_row;
      step(tile, each.row, log, address(each.from), address(each.to));
    }
  });
}

void Program::convolve(int in, ConvolutionShape shape, const std::vector<float>& weight,
                       StateFloats offset, int out) {
  Buffer &x = buffer(in), &y = output(out, x.width, {in});
  check_state_range(offset, shape.size());
  require(x.width == shape.channels && weight.size() == size_t(shape.channels) * shape.taps,
          "a convolution does not fit its input");
  // The kernel reads the weights as [tile][tap][channel].
  const size_t tile_weights = size_t(shape.taps) * kConvolutionTile;
  std::vector<float> tiled(shape.tiles() * tile_weights);
  for (size_t i = 0; i < weight.size(); ++i) {
    const size_t channel = i / shape.taps, tap = i % shape.taps;
    tiled[channel / kConvolutionTile * tile_weights + tap * kConvolutionTile +
          channel % kConvolutionTile] = weight[i];
  }
  operations_.push_back([=, &x, &y](const ForwardBatch& batch) {
    require_rows(x, batch.rows.size());
    y.resize(x.rows);
    walk_states(shape, offset, [&](int tile, int row, float* log, const float* from, float* to) {
      const int first = tile * kConvolutionTile;
      const int count = std::min(kConvolutionTile, shape.channels - first);
      const bool is_new = row >= 0;
      if (is_new && log) std::copy_n(x[row] + first, count, log + first);
      kernels_.convolve(from, tiled.data() + tile * tile_weights, shape.taps,
                        (is_new ? x[row] : log) + first, count, is_new ? y[row] + first : nullptr,
                        to);
    });
  });
}

void Program::delta_rule(int queries, int keys, int values, int decays, int betas, DeltaShape shape,
                         std::vector<float> rates, StateFloats offset, int out) {
  Buffer &q = buffer(queries), &k = buffer(keys), &v = buffer(values);
  Buffer &a = buffer(decays), &b = buffer(betas);
  Buffer& y = output(out, v.width, {queries, keys, values, decays, betas});
  check_state_range(offset, shape.size());
  require(q.width == int64_t(shape.key_heads) * shape.key_dim && k.width == q.width &&
              v.width == int64_t(shape.value_heads) * shape.value_dim &&
              a.width == shape.value_heads && b.width == a.width && rates.size() == size_t(a.width),
          "a delta rule does not fit its inputs");
  operations_.push_back([=, &q, &k, &v, &a, &b, &y](const ForwardBatch& batch) {
    for (const Buffer* input : {&q, &k, &v, &a, &b}) require_rows(*input, batch.rows.size());
    y.resize(v.rows);
    walk_states(shape, offset, [&](int tile, int row, float* log, const float* from, float* to) {
      const int head = tile / shape.tiles_per_head(), key_dim = shape.key_dim;
      const int column = tile % shape.tiles_per_head() * kPanelWidth;
      float* head_log = log ? log + head * shape.log_floats_per_head() : nullptr;
      float* logged_key = log ? head_log + shape.logged_key_offset() : nullptr;
      if (row < 0) {
        kernels_.delta_update(from, key_dim, logged_key, logged_key[key_dim], head_log + column,
                              to);
        return;
      }
      const int key_at = shape.key_head_of(head) * key_dim;
      const int value_at = head * shape.value_dim + column;
      const DeltaInputs inputs{q[row] + key_at,
                               k[row] + key_at,
                               key_dim,
                               v[row] + value_at,
                               std::min(kPanelWidth, shape.value_dim - column),
                               std::exp(rates[head] * softplus(a[row][head])),
                               sigmoid(b[row][head])};
      float unlogged[kPanelWidth];
      float* update = log ? head_log + column : unlogged;
      kernels_.delta_outputs(from, inputs, update, y[row] + value_at);
      if (to) kernels_.delta_update(from, key_dim, inputs.key, inputs.decay, update, to);
      if (log && column == 0) *std::copy_n(inputs.key, key_dim, logged_key) = inputs.decay;
    });
  });
}

}  // namespace foredraft
