// A list of operations, recorded once and replayed for each batch in a single call.
#pragma once

#include <algorithm>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "batch.h"
#include "kv_cache.h"
#include "matrix.h"
#include "prepared_inputs.h"
#include "sparse_output.h"
#include "state_cache.h"
#include "state_walk.h"

namespace foredraft {

// Activations, with one row for each token. Rows are padded to a multiple of kPanelWidth floats.
struct Buffer {
  int width = 0;
  int rows = 0;
  Scratch<float> memory;

  size_t stride() const { return round_up(width, kPanelWidth); }
  float* operator[](int row) const { return memory.data() + row * stride(); }

  void resize(int count) {
    memory.reserve(count * stride());
    rows = count;
  }
};

inline void require_rows(const Buffer& buffer, size_t rows) {
  require(size_t(buffer.rows) == rows, "an operation's inputs differ in their number of rows");
}

// One layer's experts. A bias is [expert][output], and is empty if there is none, as `scales` is.
struct ExpertWeights {
  std::shared_ptr<Matrix> gate, up, down;
  std::vector<float> gate_bias, up_bias, down_bias, scales;
};

class Program {
 public:
  explicit Program(std::shared_ptr<Device> device);

  // Returns the number by which operations refer to the new buffer.
  int add_buffer(int width);

  // Each of these records one operation. Its output must be a different buffer from its inputs.
  // `Ops` in foredraft/_models/ops.py describes the arithmetic.
  void embed(std::shared_ptr<Matrix> table, bool by_position, int out);
  // Copies the batch's `given_rows`.
  void given_rows(int out);
  // If a row is longer than the weight, each part of that length is normalised by itself. QK norm
  // uses this to normalise each head.
  void norm(int x, std::vector<float> weight, float epsilon, bool subtract_mean, int out);
  // Computes x * factor + bias.
  void affine(int x, float factor, std::vector<float> bias, int out);
  void add(int x, int other, int out);
  void multiply(int x, int other, int out);
  void soft_cap(int x, float cap, int out);
  void columns(int x, int first, int out);
  // Multiplies x by each matrix. They must have the same format, so that x is converted only once.
  void linear(int x, std::vector<std::shared_ptr<Matrix>> matrices, std::optional<int> residual,
              std::vector<int> outs);
  void position_factors(float slope, int period, int out);
  void rope_cos_sin(std::vector<float> frequencies, int offset, int out);
  void rotary(int x, int cos_sin, int head_dim, int out);
  void activate(Activation kind, int x, std::optional<int> up, int out);
  // Copies only the rows whose logits the batch asks for.
  void keep_logit_rows(int x, int out);

  // These are in ops/attention.cpp.
  void write_kv(int keys, int values, std::shared_ptr<KvCache> cache, int layer);
  // Unless `is_causal`, a row attends to every entry up to its segment's end.
  void attention(int queries, std::shared_ptr<KvCache> cache, int layer, float scale,
                 std::vector<float> sinks, bool logit_rows_only, bool is_causal, int out);

  // These are in ops/recurrent.cpp. `use_states` must come before the other two, whose `offset` is
  // where the layer's state starts in that cache.
  void use_states(std::shared_ptr<StateCache> cache);
  void convolve(int x, ConvolutionShape shape, const std::vector<float>& weight, StateFloats offset,
                int out);
  void delta_rule(int queries, int keys, int values, int decays, int betas, DeltaShape shape,
                  std::vector<float> rates, StateFloats offset, int out);

  // This is in ops/experts.cpp.
  void experts(int x, int router_logits, ExpertWeights weights, Activation activation, int top_k,
               bool renormalize, int out);

  // These are in ops/drafting.cpp. With `cluster_scores`, each of the table's matrices is a
  // cluster.
  void concat(std::vector<int> parts, int out);
  void block_convolve(int x, std::vector<float> weight, int deltas, int out);
  void sparse_linear(int x, std::shared_ptr<SparseOutput> table, std::optional<int> cluster_scores,
                     int top_k, std::optional<float> cap, int out);

  void run(const ForwardBatch& batch);
  // The caller takes over a buffer's memory, so a later run does not overwrite it.
  Buffer take(int number);

 private:
  // Handing a task to another thread costs about as much as processing this many floats, so tasks
  // are at least this large.
  static constexpr int kTaskFloats = 4096;

  Buffer& buffer(int number);
  Buffer& output(int number, int width, std::initializer_list<int> inputs);

  template <class Function>
  void for_each_row(const Buffer& rows, const Function& function) {
    const int per_task = ceil_div(kTaskFloats, rows.width);
    device_->pool.run(ceil_div(rows.rows, per_task), [&](int task, int) {
      const int end = std::min(rows.rows, (task + 1) * per_task);
      for (int row = task * per_task; row < end; ++row) function(row);
    });
  }

  PreparedInputs reserve_inputs(Scratch<uint8_t>& memory, Format format, int width, int rows) const;
  // The result lasts until the next call.
  PreparedInputs prepare(const Buffer& x, Format format);

  void check_state_range(StateFloats offset, StateFloats size) const;
  template <class Shape, class Step>
  void walk_states(const Shape& shape, StateFloats offset, const Step& step);

  std::shared_ptr<Device> device_;
  const Kernels& kernels_;
  std::deque<Buffer> buffers_;  // Operations hold references, which a deque keeps valid.
  std::vector<std::function<void(const ForwardBatch&)>> operations_;
  Scratch<uint8_t> prepared_inputs_;
  std::vector<Scratch<float>> thread_floats_;  // Each thread's attention scores or states.
  struct {
    Scratch<uint8_t> gate_inputs, up_inputs, hidden;
    Buffer outputs;
  } expert_scratch_;
  std::shared_ptr<StateCache> states_;
  std::vector<StateWalk> walks_;  // One for each segment of the running batch.
};

}  // namespace foredraft
