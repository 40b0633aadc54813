// The operations that only drafts and heads use. DraftOps in foredraft/_models/draft_ops.py
// describes their arithmetic.
#include <algorithm>
#include <cmath>

#include "../program.h"

namespace foredraft {

namespace {

// Returns [cluster][row], set where the cluster is among the row's `top_k` best.
std::vector<uint8_t> choose_clusters(const Buffer& scores, int top_k) {
  std::vector<uint8_t> chosen(size_t(scores.width) * scores.rows);
  std::vector<std::pair<float, int>> ranked(scores.width);
  for (int row = 0; row < scores.rows; ++row) {
    for (int cluster = 0; cluster < scores.width; ++cluster) {
      const float score = scores[row][cluster];
      ranked[cluster] = {std::isnan(score) ? INFINITY : -score, cluster};  // NaN has no order.
    }
    std::nth_element(ranked.begin(), ranked.begin() + top_k - 1, ranked.end());
    for (int i = 0; i < top_k; ++i) chosen[size_t(ranked[i].second) * scores.rows + row] = 1;
  }
  return chosen;
}

}  // namespace

void Program::concat(std::vector<int> parts, int out) {
  std::vector<const Buffer*> xs;
  int width = 0;
  for (const int part : parts) {
    require(part != out, "an output is also an input");
    width += xs.emplace_back(&buffer(part))->width;
  }
  Buffer& y = output(out, width, {});
  operations_.push_back([this, xs, &y](const ForwardBatch&) {
    for (const Buffer* x : xs) require_rows(*x, xs[0]->rows);
    y.resize(xs[0]->rows);
    for_each_row(y, [&](int row) {
      float* at = y[row];
      for (const Buffer* x : xs) at = std::copy_n((*x)[row], x->width, at);
    });
  });
}

void Program::block_convolve(int in, std::vector<float> weight, int deltas, int out) {
  Buffer &x = buffer(in), &delta = buffer(deltas), &y = output(out, x.width, {in, deltas});
  const int taps = int(weight.size() / x.width), groups = delta.width / std::max(taps, 1);
  require(weight.size() == size_t(taps) * x.width && groups > 0 && groups * taps == delta.width &&
              x.width % groups == 0,
          "a convolution's weights do not fit its input");
  operations_.push_back([=, &x, &delta, &y](const ForwardBatch& batch) {
    require_rows(x, batch.rows.size());
    require_rows(delta, x.rows);
    y.resize(x.rows);
    const int group_size = x.width / groups;
    for_each_row(y, [&](int row) {
      const int first = std::upper_bound(batch.first_rows.begin(), batch.first_rows.end(), row)[-1];
      std::fill_n(y[row], y.width, 0.0f);
      for (int tap = 0; tap < taps && row - tap >= first; ++tap) {
        for (int i = 0; i < y.width; ++i) {
          const float factor =
              weight[tap * y.width + i] + delta[row][tap * groups + i / group_size];
          y[row][i] += factor * x[row - tap][i];
        }
      }
    });
  });
}

void Program::sparse_linear(int in, std::shared_ptr<SparseOutput> table,
                            std::optional<int> cluster_scores, int top_k, std::optional<float> cap,
                            int out) {
  const Matrix& matrix = *table->matrix;
  Buffer &x = buffer(in), &y = output(out, table->vocabulary, {in, cluster_scores.value_or(in)});
  const Buffer* scores = cluster_scores ? &buffer(*cluster_scores) : nullptr;
  require(matrix.inputs == x.width, "a matrix does not fit its input");
  require(matrix.count == (scores ? scores->width : 1) && 0 < top_k && top_k <= matrix.count,
          "the clusters do not fit the matrix");
  operations_.push_back([=, &matrix, &x, &y](const ForwardBatch&) {
    if (scores) require_rows(*scores, x.rows);
    y.resize(x.rows);
    for_each_row(y, [&](int row) { std::fill_n(y[row], y.width, -INFINITY); });
    const auto chosen = scores ? choose_clusters(*scores, top_k) : std::vector<uint8_t>(x.rows, 1);
    std::vector<int> clusters;  // Those that any row has chosen.
    for (int cluster = 0; cluster < matrix.count; ++cluster) {
      const auto first = chosen.begin() + size_t(cluster) * x.rows;
      if (std::count(first, first + x.rows, 1)) clusters.push_back(cluster);
    }
    const PreparedInputs inputs = prepare(x, matrix.format);
    device_->pool.run(int(clusters.size()) * matrix.panels(), [&](int task, int) {
      const int cluster = clusters[task / matrix.panels()], panel = task % matrix.panels();
      const int first = cluster * matrix.outputs + panel * kPanelWidth;
      const int count = std::min(kPanelWidth, matrix.outputs - panel * kPanelWidth);
      alignas(kCacheLine) float logits[kRowChunk][kPanelWidth];
      for (int chunk = 0; chunk < inputs.chunks(); ++chunk) {
        kernels_.matmul({matrix.format, matrix.panel(cluster * matrix.panels() + panel),
                         inputs.blocks, inputs.at(chunk, 0, 0), inputs.rows_in(chunk), nullptr,
                         logits[0], kPanelWidth});
        for (int i = 0, row = chunk * kRowChunk; i < inputs.rows_in(chunk); ++i, ++row) {
          if (!chosen[size_t(cluster) * x.rows + row]) continue;
          if (cap) kernels_.soft_cap(logits[i], count, *cap, logits[i]);
          for (int at = 0; at < count; ++at) y[row][table->token(first + at)] = logits[i][at];
        }
      }
    });
  });
}

}  // namespace foredraft
