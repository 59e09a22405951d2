// The kernels that Python calls for one DTYPE, as sparsemod_<kernel>_<dtype>.
#pragma once

#include "convolve.h"
#include "dense_rows.h"
#include "extremes.h"
#include "few_tokens.h"
#include "matmul.h"
#include "matvec.h"
#include "scatter.h"
#include "sparse_product.h"
#include "tiles.h"

#define TYPED_ENTRY_POINT(kernel, Arguments) \
  ENTRY_POINT(JOIN(sparsemod_##kernel##_, DTYPE), Arguments, kernel)

namespace sparsemod::TYPED {

TYPED_ENTRY_POINT(matmul, Product)
TYPED_ENTRY_POINT(matvec, Matvec)
TYPED_ENTRY_POINT(vecmat, Product)
TYPED_ENTRY_POINT(scatter, Product)
TYPED_ENTRY_POINT(scatter_suits, Question)
TYPED_ENTRY_POINT(extremes, Extremes)
TYPED_ENTRY_POINT(few_tokens, BitmapProduct)
TYPED_ENTRY_POINT(tiles, BitmapProduct)
TYPED_ENTRY_POINT(to_dense_rows, DenseRows)
TYPED_ENTRY_POINT(from_dense_rows, DenseRows)
TYPED_ENTRY_POINT(sparse_product, SparseProduct)
TYPED_ENTRY_POINT(convolve, Convolution)
TYPED_ENTRY_POINT(convolve_back, Convolution)

}  // namespace sparsemod::TYPED
