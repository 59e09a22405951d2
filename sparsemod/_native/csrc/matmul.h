// Products with a dense matrix or a batch, and their gradients: plans them and runs the sweeps.
#pragma once

#include <optional>
#include <vector>

#include "fold.h"
#include "panel.h"
#include "plan.h"
#include "product.h"

namespace sparsemod::TYPED {

constexpr int64_t kBlockRows = 128;   // Transposed at a time, so that they stay in the cache.
constexpr int64_t kMostPanels = 256;  // So many add to a dot in `Real`, and those sums in double.

// One task: a chunk of the matrix's rows, swept once for each panel of a group of items.
template <bool Packed>
class Task {
  using Number = std::conditional_t<Packed, Real, Stored>;

 public:
  Task(const Product& p, Real* dots, const Plan& plan, Range rows)
      : p_(p),
        dots_(dots),
        plan_(plan),
        rows_(rows),
        x_{p.x, p.matrix.columns, p.width},
        partner_{p.partner, p.matrix.rows, p.width},
        result_{p.result, p.matrix.rows, p.width},
        has_blocks_(Packed && (plan.folds || kIsHalf || plan.windows)),
        // Results wait in their block until the last tile; with one tile, only a few need to.
        block_rows_(has_blocks_ && plan.tiles == 1 ? std::min(kBlockRows, rows.size())
                                                   : rows.size()),
        stride_(round_up(std::min(plan.panel_width, p.width * (plan.folds ? p.batch : 1)), kLanes)),
        tile_size_(Packed ? ceil_div(p.matrix.columns, plan.tiles) * stride_ : 0),
        block_size_(has_blocks_ ? block_rows_ * stride_ : 0),
        scratch_(tile_size_ + block_size_ * (dots && p.values ? 2 : 1)),
        cursors_(plan.tiles > 1 ? rows.size() : 0) {}

  void run(Range items) {
    run_panels(items);
    if (totals_.empty()) return;
    set_dots_aside();
    std::copy(totals_.begin(), totals_.end(), dots_ + p_.matrix.pointers[rows_.begin]);
  }

 private:
  void run_panels(Range items) {
    const Range columns{0, p_.width};
    if (plan_.folds) {
      const int64_t granule = std::max<int64_t>(1, kLanes / columns.size());
      const int64_t most =
          std::max<int64_t>(1, plan_.panel_width / columns.size() / granule * granule);
      const int64_t panels = ceil_div(items.size(), most);
      for (int64_t i = 0; i < panels; ++i) run_panel({items.part(i, panels, granule), columns});
      return;
    }
    const int64_t panels = ceil_div(columns.size(), plan_.panel_width);
    for (int64_t item = items.begin; item < items.end; ++item) {
      for (int64_t i = 0; i < panels; ++i) {
        run_panel({{item, item + 1}, columns.part(i, panels, kLanes)});
      }
    }
  }

  // With this many panels there is no `order`, so the dots of a task lie side by side.
  void set_dots_aside() {
    const int64_t first = p_.matrix.pointers[rows_.begin];
    totals_.resize(p_.matrix.pointers[rows_.end] - first);
    for (size_t i = 0; i < totals_.size(); ++i) totals_[i] += dots_[first + i];
    panels_ = 0;
  }

  void run_panel(Panel panel) {
    if (dots_ && panels_ == kMostPanels) set_dots_aside();
    const int64_t stride = round_up(panel.width(), kLanes);
    Number* const tile = Packed ? scratch_.data() : nullptr;
    Number* const partner_block = tile + tile_size_;
    Number* const result_block = partner_block + (dots_ ? block_size_ : 0);

    Sweep<Number> job{p_.matrix, p_.values, dots_, panels_ > 0};
    job.order = p_.order;
    job.width = panel.width();
    job.prefetches = plan_.prefetches;
    job.cursors = cursors_.data();
    if (job.cursors) std::copy_n(p_.matrix.pointers + rows_.begin, rows_.size(), job.cursors);
    if constexpr (std::is_same_v<Number, Stored>) {
      job.x = in_place(x_, panel);
      if (dots_) job.partner = in_place(partner_, panel);
      if (p_.values) job.result = in_place(result_, panel);
    }

    std::optional<Unfolding> images;
    if (plan_.windows) images.emplace(*plan_.windows, p_.matrix.rows, panel);

    for (int64_t row = rows_.begin; row < rows_.end; row += block_rows_) {
      job.rows = {row, std::min(row + block_rows_, rows_.end)};
      if (has_blocks_) {
        job.partner = {partner_block, stride, row};
        job.result = {result_block, stride, row};
        if (dots_ && images) images->unfold(p_.partner, job.rows, partner_block);
        if (dots_ && !images) pack(partner_, panel, job.rows, partner_block, stride);
      }
      for (int64_t index = 0; index < plan_.tiles; ++index) {
        job.tile = Range{0, p_.matrix.columns}.part(index, plan_.tiles);
        if (Packed && row == rows_.begin) {  // Later blocks exist only with a single tile.
          pack(x_, panel, job.tile, tile, stride);
          job.x = {tile, stride, job.tile.begin};
        }
        constexpr bool kIsReal = std::is_same_v<Number, Real>;
        Packed || lies_packed() ? run_sweep<kIsReal>(job) : run_sweep<Packed>(job);
      }
      if (!has_blocks_ || !p_.values) continue;
      images ? images->fold(result_block, job.rows, p_.result)
             : unpack(result_block, stride, result_, panel, job.rows);
    }
    ++panels_;
  }

  // Whether x is as a tile would be, so that the leaner kernel can read it in place.
  bool lies_packed() const {
    return p_.width % kLanes == 0 && p_.width <= kWidestPacked && !p_.order && !plan_.prefetches;
  }

  template <class T>
  static Rows<T> in_place(Dense<T> dense, Panel panel) {
    return {dense.at(panel.items.begin, 0, panel.columns.begin), dense.width, 0};
  }

  const Product& p_;
  Real* const dots_;
  const Plan& plan_;
  const Range rows_;
  const Dense<const Stored> x_, partner_;
  const Dense<Stored> result_;
  const bool has_blocks_;  // Whether the partner and the result pass through scratch too.
  const int64_t block_rows_, stride_, tile_size_, block_size_;
  const Scratch<Number> scratch_;
  const Buffer<int32_t> cursors_;
  int64_t panels_ = 0;          // How many have added to the dots.
  std::vector<double> totals_;  // The dots of the panels before those.
};

inline void run_plan(Product p, const Plan& plan) {
  const int64_t nnz = p.matrix.nnz();
  const int32_t* const order = p.order;

  // Going through `order` in every sweep costs more than sorting the values once and the dots back.
  const int64_t sweeps = p.batch * ceil_div(p.width, plan.panel_width);
  const bool sorts = order && (plan.packs || sweeps > 2);
  const Buffer<Stored> sorted_values(sorts && !p.dots ? nnz : 0);
  if (sorts && p.values) {
    Stored* const sorted = p.dots ? p.dots : sorted_values.data();  // `dots` is free until the end.
    p.pool.in_parts(nnz, [&, values = p.values](Range part) {
      for (int64_t i = part.begin; i < part.end; ++i) sorted[i] = values[order[i]];
    });
    p.values = sorted;
  }
  if (sorts) p.order = nullptr;

  const bool has_partial_dots = p.dots && (sorts || plan.groups > 1 || kIsHalf);
  const Buffer<Real> partial_dots(has_partial_dots ? plan.groups * nnz : 0);
  p.pool.run(plan.groups * plan.chunks, [&](int64_t index) {
    const int64_t group = index / plan.chunks, granule = std::max<int64_t>(1, kLanes / p.width);
    Real* const dots =
        has_partial_dots ? partial_dots.data() + group * nnz : reinterpret_cast<Real*>(p.dots);
    const int64_t taps = plan.windows ? plan.windows->all_taps() : 1;  // A channel has one owner.
    const Range even = p.matrix.rows_of_part(index % plan.chunks, plan.chunks);
    const Range rows{round_up(even.begin, taps), round_up(even.end, taps)};
    const Range items = Range{0, p.batch}.part(group, plan.groups, granule);
    plan.packs ? Task<true>(p, dots, plan, rows).run(items)
               : Task<false>(p, dots, plan, rows).run(items);
  });

  if (!has_partial_dots) return;
  p.pool.in_parts(nnz, [&](Range part) {
    Real* const total = partial_dots.data();
    for (int64_t group = 1; group < plan.groups; ++group) {
      for (int64_t i = part.begin; i < part.end; ++i) total[i] += total[group * nnz + i];
    }
    for (int64_t i = part.begin; i < part.end; ++i) p.dots[sorts ? order[i] : i] = total[i];
  });
}

inline void solve(const Product& p) {
  const Plan plan = make_plan(p.matrix, p.batch, p.width, p.pool);
  // A matrix may be too large and too sparse for tiles.
  plan.folds && !plan.packs ? run_folded(p, false, solve) : run_plan(p, plan);
}

// result = A @ x, and dots = partner @ x.T at A's entries, summed over the batch.
inline void matmul(Product p) {
  const double vectors = ceil_div(p.batch * p.width, kLanes);
  p.pool = p.pool.sized_for((p.matrix.nnz() + p.matrix.rows) * (2 + 2 * vectors));
  prefer_huge_pages(p.result, p.batch * p.matrix.rows * p.width * sizeof(Stored));
  prefer_huge_pages(p.dots, p.matrix.nnz() * sizeof(Stored));
  solve(p);
}

}  // namespace sparsemod::TYPED
