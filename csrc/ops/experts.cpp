// A mixture of experts. A pass groups its rows by expert, and so reads each expert's weights once.
//
// A row's result does not depend on the other rows. The matmul is invariant, ties between experts
// go to the lowest id, and a row sums its experts from the likeliest to the least likely.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "../program.h"

namespace foredraft {

namespace {

// One of a row's experts.
struct Choice {
  int expert;
  float weight;
  int position;  // Its index once the choices of all rows are sorted by expert.
};

// The choices [first, first + count) in sorted order, which all belong to one expert.
struct ExpertGroup {
  int expert, first, count;
};

void choose_experts(const float* logits, const ExpertWeights& weights, int top_k, bool renormalize,
                    Choice* chosen) {
  const int experts = weights.gate->count;
  // A NaN is always chosen, so that it reaches the output and is reported.
  const auto rank = [&](int expert) {
    return std::isnan(logits[expert]) ? HUGE_VALF : logits[expert];
  };
  for (int expert = 0; expert < experts; ++expert) {  // An insertion sort of the best top_k.
    int at = std::min(expert, top_k);
    for (; at > 0 && rank(expert) > rank(chosen[at - 1].expert); --at) {
      if (at < top_k) chosen[at] = chosen[at - 1];
    }
    if (at < top_k) chosen[at].expert = expert;
  }
  const auto odds = [&](int expert) { return std::exp(logits[expert] - logits[chosen[0].expert]); };
  float total = 0;
  for (int i = 0; i < (renormalize ? top_k : experts); ++i) {
    total += odds(renormalize ? chosen[i].expert : i);
  }
  for (Choice* each = chosen; each < chosen + top_k; ++each) {
    each->weight = odds(each->expert) / total;
    if (!weights.scales.empty()) each->weight *= weights.scales[each->expert];
  }
}

struct Routing {
  // Sets each choice's position.
  Routing(std::vector<Choice>& choices, int experts, int top_k) : rows(choices.size()) {
    std::vector<int> next(experts);
    for (const Choice& choice : choices) ++next[choice.expert];
    for (int expert = 0, first = 0; expert < experts; ++expert) {
      const int count = std::exchange(next[expert], first);
      if (count) groups.push_back({expert, first, count});
      first += count;
    }
    for (size_t i = 0; i < choices.size(); ++i) {
      choices[i].position = next[choices[i].expert]++;
      rows[choices[i].position] = int(i / top_k);
    }
  }

  std::vector<ExpertGroup> groups;
  std::vector<int> rows;  // The batch's row for each position.
};

// The part of `all` that belongs to one group, when each group is laid out as inputs by itself.
PreparedInputs part_for(const PreparedInputs& all, const ExpertGroup& group) {
  return {all.data + group.first * all.row_bytes(), all.block_bytes, all.blocks, group.count};
}

// Copies the rows of a group out of the batch's prepared inputs, so each is converted only once.
void gather(const PreparedInputs& from, const int* rows, const PreparedInputs& to) {
  for (int i = 0; i < to.rows; ++i) {
    for (int block = 0; block < to.blocks; ++block) {
      std::memcpy(to.at(i / kRowChunk, block, i % kRowChunk),
                  from.at(rows[i] / kRowChunk, block, rows[i] % kRowChunk), to.block_bytes);
    }
  }
}

// Multiplies one chunk of a group's inputs by one panel of its expert, and adds any bias.
void apply_panel(const Kernels& kernels, const Matrix& matrix, const std::vector<float>& bias,
                 int expert, int panel, const PreparedInputs& inputs, int chunk, float* out,
                 size_t stride) {
  const int rows = inputs.rows_in(chunk), column = panel * kPanelWidth;
  kernels.matmul({matrix.format, matrix.panel(expert * matrix.panels() + panel), inputs.blocks,
                  inputs.at(chunk, 0, 0), rows, nullptr, out, stride});
  if (bias.empty()) return;
  const float* terms = bias.data() + size_t(expert) * matrix.outputs + column;
  for (int row = 0; row < rows; ++row, out += stride) {
    std::transform(terms, terms + std::min(kPanelWidth, matrix.outputs - column), out, out,
                   std::plus());
  }
}

void check(const ExpertWeights& weights, int width, int experts, int top_k) {
  const auto fits = [&](const std::shared_ptr<Matrix>& matrix, const std::vector<float>& bias,
                        int outputs, int inputs) {
    return matrix->count == experts && matrix->outputs == outputs && matrix->inputs == inputs &&
           (bias.empty() || bias.size() == size_t(experts) * outputs);
  };
  require(weights.gate && weights.up && weights.down, "experts need three matrices");
  const int size = weights.gate->outputs;
  require(fits(weights.gate, weights.gate_bias, size, width) &&
              fits(weights.up, weights.up_bias, size, width) &&
              fits(weights.down, weights.down_bias, width, size) &&
              (weights.scales.empty() || weights.scales.size() == size_t(experts)),
          "the experts do not fit their input and their router");
  require(0 < top_k && top_k <= experts, "top_k must be from 1 to the number of experts");
}

}  // namespace

void Program::experts(int in, int router_logits, ExpertWeights weights, Activation activation,
                      int top_k, bool renormalize, int out) {
  Buffer &x = buffer(in), &logits = buffer(router_logits);
  Buffer& y = output(out, x.width, {in, router_logits});
  check(weights, x.width, logits.width, top_k);

  operations_.push_back([=, &x, &logits, &y](const ForwardBatch&) {
    require_rows(logits, x.rows);
    y.resize(x.rows);
    std::vector<Choice> choices(size_t(x.rows) * top_k);
    for_each_row(logits, [&](int row) {
      choose_experts(logits[row], weights, top_k, renormalize, &choices[size_t(row) * top_k]);
    });
    const Routing routing(choices, logits.width, top_k);
    const int groups = int(routing.groups.size());
    const Matrix &gate = *weights.gate, &up = *weights.up, &down = *weights.down;

    const auto gathered_for = [&](Format format, Scratch<uint8_t>& memory) {
      const PreparedInputs rows = prepare(x, format);
      const PreparedInputs all = reserve_inputs(memory, format, x.width, int(choices.size()));
      device_->pool.run(groups, [&](int task, int) {
        const ExpertGroup& group = routing.groups[task];
        gather(rows, &routing.rows[group.first], part_for(all, group));
      });
      return all;
    };
    const PreparedInputs gate_inputs = gathered_for(gate.format, expert_scratch_.gate_inputs);
    const PreparedInputs up_inputs =
        up.format == gate.format ? gate_inputs : gathered_for(up.format, expert_scratch_.up_inputs);

    // A panel of gate and up outputs is one block of the down matrix's inputs. So one task goes
    // all the way from an expert's input to that block.
    const PreparedInputs hidden =
        reserve_inputs(expert_scratch_.hidden, down.format, down.inputs, int(choices.size()));
    device_->pool.run(groups * gate.panels(), [&](int task, int) {
      const ExpertGroup& group = routing.groups[task / gate.panels()];
      const int panel = task % gate.panels();
      const int columns = std::min(kPanelWidth, gate.outputs - panel * kPanelWidth);
      const PreparedInputs results = part_for(hidden, group);
      alignas(kCacheLine) float gates[kRowChunk * kPanelWidth], ups[kRowChunk * kPanelWidth];
      for (int chunk = 0; chunk < results.chunks(); ++chunk) {
        apply_panel(kernels_, gate, weights.gate_bias, group.expert, panel,
                    part_for(gate_inputs, group), chunk, gates, kPanelWidth);
        apply_panel(kernels_, up, weights.up_bias, group.expert, panel, part_for(up_inputs, group),
                    chunk, ups, kPanelWidth);
        kernels_.activate(activation, gates, ups, results.rows_in(chunk) * kPanelWidth, gates);
        for (int row = 0; row < results.rows_in(chunk); ++row) {
          kernels_.prepare_inputs(down.format, gates + row * kPanelWidth, columns,
                                  results.at(chunk, panel, row), 0);
        }
      }
    });

    Buffer& outputs = expert_scratch_.outputs;
    outputs.width = y.width;
    outputs.resize(int(choices.size()));
    device_->pool.run(groups * down.panels(), [&](int task, int) {
      const ExpertGroup& group = routing.groups[task / down.panels()];
      const int panel = task % down.panels();
      const PreparedInputs inputs = part_for(hidden, group);
      for (int chunk = 0; chunk < inputs.chunks(); ++chunk) {
        apply_panel(kernels_, down, weights.down_bias, group.expert, panel, inputs, chunk,
                    outputs[group.first + chunk * kRowChunk] + panel * kPanelWidth,
                    outputs.stride());
      }
    });

    for_each_row(y, [&](int row) {
      std::fill_n(y[row], y.width, 0.0f);
      for (int i = 0; i < top_k; ++i) {
        const Choice& choice = choices[size_t(row) * top_k + i];
        std::transform(y[row], y[row] + y.width, outputs[choice.position], y[row],
                       [&](float sum, float term) { return sum + choice.weight * term; });
      }
    });
  });
}

}  // namespace foredraft
