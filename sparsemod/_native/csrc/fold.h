// A batch of narrow items as one wide item, for kernels that take no batch.
#pragma once

#include "memory.h"
#include "panel.h"
#include "product.h"

namespace sparsemod::TYPED {

// With `is_transposed`, x has a row for each row of the matrix, and not for each column.
inline void run_folded(const Product& p, bool is_transposed, void (*kernel)(const Product&)) {
  const int64_t inputs = is_transposed ? p.matrix.rows : p.matrix.columns;
  const int64_t outputs = is_transposed ? p.matrix.columns : p.matrix.rows;
  const Panel all{{0, p.batch}, {0, p.width}};
  const int64_t width = all.width();
  const auto in_blocks = [&](int64_t rows, const auto& body) {
    const int64_t blocks = ceil_div(rows, 256);
    p.pool.sized_for(rows * width).run(blocks, [&](int64_t i) {
      body(Range{0, rows}.part(i, blocks, kLanes));
    });
  };
  const auto fold = [&](const Stored* dense, int64_t rows) {
    Buffer<Stored> wide(dense ? rows * width : 0);
    in_blocks(dense ? rows : 0, [&](Range part) {
      pack<Stored>({dense, rows, p.width}, all, part, wide.data() + part.begin * width, width);
    });
    return wide;
  };

  const Buffer<Stored> x = fold(p.x, inputs), partner = fold(p.partner, outputs);
  const Buffer<Stored> result(p.values ? outputs * width : 0);
  kernel({p.pool, p.matrix, p.order, 1, width, x.data(), p.values, result.data(), partner.data(),
          p.dots});
  in_blocks(p.values ? outputs : 0, [&](Range part) {
    const Dense<Stored> target{p.result, outputs, p.width};
    unpack(result.data() + part.begin * width, width, target, all, part);
  });
}

}  // namespace sparsemod::TYPED
