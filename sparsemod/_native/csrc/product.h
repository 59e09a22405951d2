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

}  // namespace sparsemod::TYPED
