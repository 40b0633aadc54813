#include "program.h"

#include <algorithm>
#include <cmath>

namespace foredraft {

Program::Program(std::shared_ptr<Device> device)
    : device_(std::move(device)),
      kernels_(device_->kernels),
      thread_floats_(device_->pool.size()) {}

int Program::add_buffer(int width) {
  require(width > 0, "a buffer needs a width");
  buffers_.emplace_back().width = width;
  return int(buffers_.size()) - 1;
}

Buffer& Program::buffer(int number) {
  require(number >= 0 && size_t(number) < buffers_.size(), "no such buffer");
  return buffers_[number];
}

Buffer& Program::output(int number, int width, std::initializer_list<int> inputs) {
  require(buffer(number).width == width, "an output has the wrong width");
  for (const int input : inputs) require(input != number, "an output is also an input");
  return buffer(number);
}

PreparedInputs Program::reserve_inputs(Scratch<uint8_t>& memory, Format format, int width,
                                       int rows) const {
  const int blocks = ceil_div(width, kBlockSize);
  const size_t block_bytes = kernels_.input_block_bytes(format);
  return {memory.reserve(block_bytes * blocks * rows), block_bytes, blocks, rows};
}

PreparedInputs Program::prepare(const Buffer& x, Format format) {
  const PreparedInputs inputs = reserve_inputs(prepared_inputs_, format, x.width, x.rows);
  // Tasks divide the columns and not the rows, because neighbouring rows share cache lines here.
  const int task_columns = round_up(kTaskFloats / std::clamp(x.rows, 1, 16), kBlockSize);
  const int tasks_per_chunk = ceil_div(x.width, task_columns);
  device_->pool.run(inputs.chunks() * tasks_per_chunk, [&](int task, int) {
    const int chunk = task / tasks_per_chunk, first = task % tasks_per_chunk * task_columns,
              rows = inputs.rows_in(chunk);
    for (int row = 0; row < rows; ++row) {
      kernels_.prepare_inputs(format, x[chunk * kRowChunk + row] + first,
                              std::min(task_columns, x.width - first),
                              inputs.at(chunk, first / kBlockSize, row), rows * inputs.block_bytes);
    }
  });
  return inputs;
}

void Program::embed(std::shared_ptr<Matrix> table, bool by_position, int out) {
  Buffer& y = output(out, table->inputs, {});
  operations_.push_back([this, table, by_position, &y](const ForwardBatch& batch) {
    const auto index_of = [&](const BatchRow& row) {
      return by_position ? row.position() : row.token;
    };
    for (const BatchRow& row : batch.rows) {
      require(0 <= index_of(row) && index_of(row) < table->outputs,
              by_position ? "position out of range" : "token out of range");
    }
    y.resize(int(batch.rows.size()));
    for_each_row(y, [&](int row) {
      const int index = index_of(batch.rows[row]);
      kernels_.unpack_row(table->format, table->panel(index / kPanelWidth), index % kPanelWidth,
                          y.width, y[row]);
    });
  });
}

void Program::given_rows(int out) {
  Buffer& y = buffer(out);
  operations_.push_back([this, &y](const ForwardBatch& batch) {
    require(batch.given_floats == batch.rows.size() * y.width, "the given rows do not fit");
    y.resize(int(batch.rows.size()));
    for_each_row(y, [&](int row) {
      std::copy_n(batch.given_rows + size_t(row) * y.width, y.width, y[row]);
    });
  });
}

void Program::norm(int in, std::vector<float> weight, float epsilon, bool subtract_mean, int out) {
  Buffer &x = buffer(in), &y = output(out, x.width, {in});
  require(!weight.empty() && x.width % weight.size() == 0, "a norm's weight has the wrong width");
  operations_.push_back(
      [this, &x, &y, weight = std::move(weight), epsilon, subtract_mean](const ForwardBatch&) {
        y.resize(x.rows);
        for_each_row(y, [&](int row) {
          for (int at = 0, count = int(weight.size()); at < x.width; at += count) {
            kernels_.norm(x[row] + at, weight.data(), count, epsilon, subtract_mean, y[row] + at);
          }
        });
      });
}

void Program::affine(int in, float factor, std::vector<float> bias, int out) {
  Buffer &x = buffer(in), &y = output(out, x.width, {in});
  require(bias.size() == size_t(x.width), "a bias has the wrong width");
  operations_.push_back([this, &x, &y, factor, bias = std::move(bias)](const ForwardBatch&) {
    y.resize(x.rows);
    for_each_row(y, [&](int row) {
      std::transform(bias.begin(), bias.end(), x[row], y[row],
                     [factor](float term, float value) { return value * factor + term; });
    });
  });
}

void Program::add(int in, int other, int out) {
  Buffer &a = buffer(in), &b = buffer(other), &y = output(out, a.width, {in, other});
  require(b.width == a.width, "the terms of a sum differ in width");
  operations_.push_back([this, &a, &b, &y](const ForwardBatch&) {
    require_rows(b, a.rows);
    y.resize(a.rows);
    for_each_row(
        y, [&](int row) { std::transform(a[row], a[row] + a.width, b[row], y[row], std::plus()); });
  });
}

void Program::multiply(int in, int other, int out) {
  Buffer &a = buffer(in), &b = buffer(other), &y = output(out, a.width, {in, other});
  require(b.width == a.width || b.width == 1, "the factors of a product differ in width");
  operations_.push_back([this, &a, &b, &y](const ForwardBatch&) {
    require_rows(b, a.rows);
    y.resize(a.rows);
    for_each_row(y, [&](int row) {
      if (b.width == a.width) {
        std::transform(a[row], a[row] + a.width, b[row], y[row], std::multiplies());
      } else {
        std::transform(a[row], a[row] + a.width, y[row],
                       [factor = *b[row]](float value) { return value * factor; });
      }
    });
  });
}

void Program::soft_cap(int in, float cap, int out) {
  Buffer &x = buffer(in), &y = output(out, x.width, {in});
  operations_.push_back([this, &x, &y, cap](const ForwardBatch&) {
    y.resize(x.rows);
    // A row of logits is so long that the threads share it.
    const int parts = ceil_div(x.width, kTaskFloats);
    device_->pool.run(x.rows * parts, [&](int task, int) {
      const int row = task / parts, first = task % parts * kTaskFloats;
      kernels_.soft_cap(x[row] + first, std::min(kTaskFloats, x.width - first), cap,
                        y[row] + first);
    });
  });
}

void Program::columns(int in, int first, int out) {
  Buffer &x = buffer(in), &y = output(out, buffer(out).width, {in});
  require(0 <= first && first <= x.width - y.width, "the columns are out of range");
  operations_.push_back([this, &x, &y, first](const ForwardBatch&) {
    y.resize(x.rows);
    for_each_row(y, [&](int row) { std::copy_n(x[row] + first, y.width, y[row]); });
  });
}

void Program::linear(int in, std::vector<std::shared_ptr<Matrix>> matrices,
                     std::optional<int> residual, std::vector<int> outs) {
  require(!matrices.empty() && matrices.size() == outs.size(), "each matrix needs an output");
  Buffer& x = buffer(in);
  const Buffer* residual_buffer = residual ? &buffer(*residual) : nullptr;
  std::vector<Buffer*> ys;
  int panels = 0;
  for (size_t i = 0; i < matrices.size(); ++i) {
    require(matrices[i] != nullptr, "a matrix is missing");
    const Matrix& matrix = *matrices[i];
    require(matrix.inputs == x.width, "a matrix does not fit its input");
    require(matrix.format == matrices[0]->format, "matrices differ in format");
    require(!residual_buffer || residual_buffer->width == matrix.outputs,
            "a residual has the wrong width");
    ys.push_back(&output(outs[i], matrix.outputs, {in, residual.value_or(in)}));
    panels += matrix.panels();
  }
  operations_.push_back([this, &x, matrices, residual_buffer, ys, panels](const ForwardBatch&) {
    if (residual_buffer) require_rows(*residual_buffer, x.rows);
    for (Buffer* y : ys) y->resize(x.rows);
    const PreparedInputs inputs = prepare(x, matrices[0]->format);
    // Each task is one panel, and the panels are numbered through all the matrices.
    device_->pool.run(x.rows ? panels : 0, [&](int panel, int) {
      size_t part = 0;
      while (panel >= matrices[part]->panels()) panel -= matrices[part++]->panels();
      const Matrix& matrix = *matrices[part];
      const Buffer& y = *ys[part];
      for (int chunk = 0; chunk < inputs.chunks(); ++chunk) {
        const int row = chunk * kRowChunk, column = panel * kPanelWidth;
        kernels_.matmul({matrix.format, matrix.panel(panel), inputs.blocks, inputs.at(chunk, 0, 0),
                         inputs.rows_in(chunk),
                         residual_buffer ? (*residual_buffer)[row] + column : nullptr,
                         y[row] + column, y.stride()});
      }
    });
  });
}

void Program::position_factors(float slope, int period, int out) {
  Buffer& y = output(out, 1, {});
  require(period > 0, "a period must be positive");
  operations_.push_back([this, &y, slope, period](const ForwardBatch& batch) {
    y.resize(int(batch.rows.size()));
    for_each_row(y, [&](int row) {
      *y[row] = 1 + slope * std::log1p(float(batch.rows[row].position() / period));
    });
  });
}

void Program::rope_cos_sin(std::vector<float> frequencies, int offset, int out) {
  Buffer& y = output(out, 2 * int(frequencies.size()), {});
  operations_.push_back(
      [this, &y, offset, frequencies = std::move(frequencies)](const ForwardBatch& batch) {
        y.resize(int(batch.rows.size()));
        for_each_row(y, [&](int row) {
          for (size_t i = 0; i < frequencies.size(); ++i) {
            const float angle = float(batch.rows[row].position() + offset) * frequencies[i];
            y[row][i] = std::cos(angle);
            y[row][frequencies.size() + i] = std::sin(angle);
          }
        });
      });
}

void Program::rotary(int in, int cos_sin, int head_dim, int out) {
  Buffer &x = buffer(in), &table = buffer(cos_sin), &y = output(out, x.width, {in, cos_sin});
  require(table.width % 2 == 0 && table.width <= head_dim && x.width % head_dim == 0,
          "the rope table does not fit the heads");
  operations_.push_back([this, &x, &table, &y, head_dim](const ForwardBatch&) {
    require_rows(table, x.rows);
    y.resize(x.rows);
    for_each_row(y, [&](int row) {
      kernels_.rotary(x[row], x.width, table[row], head_dim, table.width, y[row]);
    });
  });
}

void Program::activate(Activation kind, int in, std::optional<int> up, int out) {
  Buffer &x = buffer(in), &y = output(out, x.width, {in, up.value_or(in)});
  const Buffer* up_buffer = up ? &buffer(*up) : nullptr;
  require(!up_buffer || up_buffer->width == x.width, "the gate and up projections differ in width");
  operations_.push_back([this, kind, &x, up_buffer, &y](const ForwardBatch&) {
    if (up_buffer) require_rows(*up_buffer, x.rows);
    y.resize(x.rows);
    for_each_row(y, [&](int row) {
      kernels_.activate(kind, x[row], up_buffer ? (*up_buffer)[row] : nullptr, y.width, y[row]);
    });
  });
}

void Program::keep_logit_rows(int in, int out) {
  Buffer &x = buffer(in), &y = output(out, x.width, {in});
  operations_.push_back([this, &x, &y](const ForwardBatch& batch) {
    require_rows(x, batch.rows.size());
    y.resize(int(batch.logit_rows.size()));
    for_each_row(y, [&](int row) { std::copy_n(x[batch.logit_rows[row]], x.width, y[row]); });
  });
}

void Program::run(const ForwardBatch& batch) {
  for (const auto& operation : operations_) {
    if (device_->halted) throw std::runtime_error("the device was halted");
    operation(batch);
  }
}

Buffer Program::take(int number) {
  Buffer& taken = buffer(number);
  return {taken.width, std::exchange(taken.rows, 0), std::move(taken.memory)};
}

}  // namespace foredraft
