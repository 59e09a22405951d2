// Convolutions, as products with a weight that has a column for each tap of each channel.
#pragma once

#include "matmul.h"
#include "tiles.h"

namespace sparsemod::TYPED {

// The product's width is the number of windows.
struct Convolution {
  Product product;
  Windows windows;
};

// x has the images.
inline void convolve(const Convolution& c) { multiply_in_tiles({c.product}, &c.windows); }

// The matrix is the weight's transpose, and x the gradient of the output. The partner has the
// images, and their gradient is added to the result, so half precision would lose digits.
inline void convolve_back(const Convolution& c) {
  Product p = c.product;
  const int64_t tokens = p.batch * p.width;
  p.pool = p.pool.sized_for((p.matrix.nnz() + p.matrix.rows) * 2.0 * ceil_div(tokens, kLanes));
  int64_t groups = std::clamp<int64_t>(tokens / kWidestPacked, 1, std::min(kMaxGroups, p.batch));
  while (p.pool.threads % groups) --groups;
  const bool folds = 2 * p.width <= kWidestPacked;
  run_plan(p, {folds, true, false, kWidestPacked, 1, groups, p.pool.threads / groups, &c.windows});
}

}  // namespace sparsemod::TYPED
