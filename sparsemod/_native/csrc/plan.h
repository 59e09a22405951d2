// How to cut up a product, from its shape, its density and the size of the cache.
//
// The cost of a sparse product is that of fetching a row of x for every entry. So where rows are
// used often enough, a task copies a tile of them into its core's cache and sweeps the entries in
// that tile's columns; where tiles would cut the rows short, it takes one large tile and
// prefetches. Otherwise it reads x in place.
#pragma once

#include "matrix.h"
#include "memory.h"
#include "parallel.h"
#include "sweep.h"
#include "unfold.h"

namespace sparsemod::TYPED {

constexpr int64_t kMaxGroups = 8;  // Each keeps its own nnz dots.

struct Plan {
  bool folds;           // Items are too narrow for vectors, so a panel holds several.
  bool packs;           // Tiles of x are copied into the cache.
  bool prefetches;      // What is read of x is larger than the cache.
  int64_t panel_width;  // At most.
  int64_t tiles;        // Of the matrix's columns.
  int64_t groups;       // A task takes one group of items ...
  int64_t chunks;       // ... and one chunk of the matrix's rows.

  const Windows* windows;  // If the partner and the result are the unfolded form of images.
};

inline Plan make_plan(const Matrix& matrix, int64_t batch, int64_t width, Pool pool) {
  constexpr int64_t kMinUses = 4;  // Of a row of x by one task, for a copy to pay.
  constexpr int64_t kLongRun = 64;  // Of entries in one row and tile.

  const bool folds = batch > 1 && width < std::min(8, kWidestPacked);
  const int64_t columns = folds ? batch * width : width;

  // Each of many small items comes from memory, which is quicker in one copy than row by row.
  const bool streams = !folds && batch >= 2 * kMaxGroups &&
                       matrix.columns * width * int64_t{sizeof(Stored)} <= cache_bytes();

  // Groups share no copying, so threads go to them first.
  int64_t groups = folds ? std::clamp<int64_t>(columns / (2 * kLanes), 1, kMaxGroups) : 1;
  if (streams) groups = kMaxGroups;
  while (pool.threads % groups) --groups;
  const int64_t chunks = pool.threads / groups;

  if (folds || streams || matrix.nnz() >= kMinUses * chunks * matrix.columns) {
    for (int64_t panel = kWidestPacked; panel >= 2 * kLanes; panel /= 2) {
      const int64_t stride =
          round_up(std::min(panel, folds ? ceil_div(columns, groups) : width), kLanes);
      const int64_t bytes = matrix.columns * stride * sizeof(Real);
      const int64_t tiles = ceil_div(bytes, tile_bytes());
      const int64_t run = matrix.nnz() / (tiles * matrix.rows);
      if (run < kLongRun && bytes <= shared_tile_bytes()) {
        return {folds, true, bytes > cache_bytes(), panel, 1, groups, chunks};
      }
      if (run >= kShortestRun) return {folds, true, false, panel, tiles, groups, chunks};
    }
  }
  const bool is_large = matrix.columns * columns * int64_t{sizeof(Stored)} > cache_bytes();
  return {folds, false, is_large, kWidestInPlace, 1, 1,
          is_large ? pool.fine_tasks() : pool.threads};
}

}  // namespace sparsemod::TYPED
