// What every product is given.
#pragma once

#include "parallel.h"
#include "types.h"

namespace sparsemod::TYPED {

// Dense operands are (batch, rows, width). Null `values` and `result` skip the product, and null
// `partner` and `dots` skip the dots, the second half of a backward pass.
struct Product {
  Pool pool;
  Matrix matrix;
  const int32_t* order;  // Where each entry's value and dot are; null if at its own position.
  int64_t batch, width;
  const Stored *x, *values;
  Stored* result;
  const Stored* partner;
  Stored* dots;
};

// For the kernels that read a bitmap as it is, which give no dots.
struct BitmapProduct {
  Product product;
  int64_t is_transposed;
  int64_t is_wide;  // Whether x and the result are `Real`, although the values are not.
};

}  // namespace sparsemod::TYPED
