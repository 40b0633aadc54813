// The table of kernels that each instruction set fills in.
//
// Every kernel is invariant: what it computes for one row has the same bits whichever rows share
// the call and whichever thread runs it.
#pragma once

#include "layout.h"

namespace foredraft {

// A matmul takes at most this many rows at a time, which keeps their sums in the L1 cache.
constexpr int kRowChunk = 64;

// One panel of weights times up to kRowChunk rows.
struct MatmulArgs {
  Format format;
  BlockPtr panel;
  int blocks;
  const uint8_t* inputs;  // Laid out as [block][row], and written by prepare_inputs.
  int rows;
  const float* residual;  // Added to the result unless null. It has the stride of `out`.
  float* out;
  size_t out_stride;
};

// One layer's KV head in the cache, with the page table of one sequence.
struct KvHead {
  uint8_t* first_page;
  size_t page_stride;
  const int* page_table;
  KvLayout layout;
};

// One head of one row. Positions below `prefix_length` are cached in the entries with the same
// numbers. Later positions are nodes of a draft tree, and `branch` lists their entries in ascending
// order. The query attends to every position from `window_start` up to its own.
struct AttentionQuery {
  const float* vector;
  float* out;
  float sink;  // A score that joins the softmax's sum and has no value. Without one, -infinity.
  int window_start;
  int prefix_length;
  const int* branch;
  int branch_length;
};

// foredraft/_models/ops.py gives the formulas.
enum class Activation { Silu, Gelu, Sigmoid, ClampedSwiglu };

constexpr int kConvolutionTile = 512;  // The channels that one task convolves.

// One token's inputs to one tile of a delta rule's state.
struct DeltaInputs {
  const float* query;
  const float* key;
  int key_dim;
  const float* value;
  int columns;  // At most kPanelWidth.
  float decay, beta;
};

// Attention reads each key once for up to this many queries.
constexpr int kQueryTile = 48;

// The floats in one query's row of scores. The softmax may pad the row by up to one vector.
static constexpr size_t score_stride(int entries) {
  return round_up(entries, kPageSize) + kPageSize / 2;
}

// Each query needs room for its scores, its scaled vector and its sum of values.
static constexpr size_t attention_scratch_floats(int entries, int head_dim) {
  return kQueryTile * (score_stride(entries) + 2 * size_t(round_up(head_dim, kPanelWidth)));
}

struct Kernels {
  const char* name;

  // Write and read one output's weights in a panel. `from` is a float format. unpack_row writes
  // whole blocks, so `row` needs room up to the next multiple of kBlockSize.
  void (*pack_floats)(Format from, const uint8_t* row, int inputs, Format to, BlockPtr panel,
                      int output);
  void (*unpack_row)(Format format, BlockPtr panel, int output, int inputs, float* row);

  // prepare_inputs converts `count` floats to what a matmul with weights of this format reads. It
  // writes blocks of input_block_bytes each, `stride` bytes apart.
  size_t (*input_block_bytes)(Format format);
  void (*prepare_inputs)(Format format, const float* x, int count, uint8_t* out, size_t stride);
  void (*matmul)(const MatmulArgs& args);

  // RMSNorm, or LayerNorm without its bias if `subtract_mean` is set.
  void (*norm)(const float* x, const float* weight, int count, float epsilon, bool subtract_mean,
               float* out);
  // Rotates the first `rotated` dimensions of each head, and copies the others.
  void (*rotary)(const float* x, int count, const float* cos_sin, int head_dim, int rotated,
                 float* out);
  // Writes activation(x) * up, or activation(x) if `up` is null. It may read and write up to the
  // next multiple of kPanelWidth.
  void (*activate)(Activation kind, const float* x, const float* up, int count, float* out);
  // Writes cap * tanh(x / cap), with the same padding as `activate`.
  void (*soft_cap)(const float* x, int count, float cap, float* out);

  // Below, `next_state` may be `state` itself. convolve skips any result that is null.
  void (*convolve)(const float* state, const float* weights, int taps, const float* x, int count,
                   float* out, float* next_state);
  // Writes the token's output, and the kPanelWidth numbers u by which it updates the state.
  void (*delta_outputs)(const float* state, const DeltaInputs& inputs, float* update, float* out);
  // Writes decay * state + key * update'.
  void (*delta_update)(const float* state, int key_dim, const float* key, float decay,
                       const float* update, float* next_state);

  void (*store_kv)(const KvHead& head, int entry, const float* key, const float* value);
  // Takes up to kQueryTile queries, which attend only to cache entries below `entries`.
  void (*attention)(const KvHead& head, const AttentionQuery* queries, int count, int entries,
                    float scale, float* scratch);

  // Treats NaN as infinity, so that the caller notices it.
  float (*reduce_max)(const float* x, int count);
  // Writes exp((x - shift) * factor) and returns the sum.
  float (*exp_and_sum)(const float* x, int count, float shift, float factor, float* out);
  // Sets x[i] to -infinity unless bit i is set.
  void (*apply_mask)(const uint8_t* bits, int count, float* x);
  // Returns the first index from `start` on whose value exceeds `threshold`, or else `count`.
  int (*find_above)(const float* x, int start, int count, float threshold);
  // Writes an upper bound on x - shift + temperature * noise, with the Gumbel noise of `key`.
  void (*noisy_score_bounds)(const float* x, int count, float shift, float temperature,
                             uint64_t key, float* out);
};

}  // namespace foredraft
