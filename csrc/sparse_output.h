// An output matrix that has rows for only some tokens, or has them in another order.
#pragma once

#include <algorithm>
#include <memory>
#include <utility>
#include <vector>

#include "matrix.h"

namespace foredraft {

class SparseOutput {
 public:
  // The rows' tokens must be distinct, or two tasks would write the same logit.
  SparseOutput(std::shared_ptr<Matrix> weights, std::vector<int> row_tokens, int vocabulary)
      : matrix(std::move(weights)), vocabulary(vocabulary), tokens_(std::move(row_tokens)) {
    require(tokens_.size() == size_t(matrix->count) * matrix->outputs, "each row needs a token");
    check_tokens(tokens_);
  }

  int token(int row) const { return tokens_[row]; }

  // Gives each of the distinct `rows` a new token, and copies that token's weights from the whole
  // matrix.
  void assign(Device& device, const Matrix& whole, const std::vector<int>& rows,
              const std::vector<int>& tokens) {
    require(whole.format == matrix->format && whole.inputs == matrix->inputs &&
                whole.outputs == vocabulary && matrix->count == 1,
            "the matrices do not match");
    require(matrix->is_writable(), "the matrix is read-only");
    require(rows.size() == tokens.size(), "each row needs a token");
    for (const int row : rows) require(0 <= row && row < matrix->outputs, "row out of range");
    check_tokens(tokens);
    // The rows of a panel share cache lines, so a task takes as many as a panel has.
    device.pool.run(ceil_div(int(rows.size()), kPanelWidth), [&](int task, int) {
      const int end = std::min(int(rows.size()), (task + 1) * kPanelWidth);
      for (int i = task * kPanelWidth; i < end; ++i) {
        tokens_[rows[i]] = tokens[i];
        matrix->copy_row(whole, tokens[i], rows[i]);
      }
    });
  }

  const std::shared_ptr<Matrix> matrix;
  const int vocabulary;

 private:
  void check_tokens(const std::vector<int>& tokens) const {
    for (const int token : tokens) require(0 <= token && token < vocabulary, "token out of range");
  }

  std::vector<int> tokens_;  // Each row's token. Rows are numbered through all the clusters.
};

}  // namespace foredraft
