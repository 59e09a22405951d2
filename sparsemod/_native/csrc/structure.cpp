// Kernels on patterns alone: sorting, decoding, transposing, and the pattern of a sparse product.

#include <utility>
#include <vector>

#include "memory.h"
#include "parallel.h"

namespace sparsemod {
namespace {

// Columns to be written, in 16 or 32 bits.
struct NewColumns {
  void* data;
  int64_t bytes;

  void set(int64_t entry, int64_t column) const {
    bytes == 2 ? static_cast<uint16_t*>(data)[entry] = column
               : static_cast<int32_t*>(data)[entry] = column;
  }
};

// A stable counting sort of `count` items by `keys` keys, of which each thread takes one part.
// each(part, parts, visit) calls visit(key, item) for the items of a part, in order, and then
// place(position, item) is called for each. `starts` gets where each key's run starts, and the end.
template <class Each, class Place>
void counting_sort(Pool pool, int64_t count, int64_t keys, int32_t* starts, const Each& each,
                   const Place& place) {
  pool = pool.sized_for(10.0 * count);
  const int64_t parts = std::clamp<int64_t>(count / (2 * keys + 1), 1, pool.threads);
  std::vector<int32_t> next(parts * keys);
  pool.run(parts, [&](int64_t part) {
    int32_t* const counts = next.data() + part * keys;
    each(part, parts, [&](int64_t key, auto) { ++counts[key]; });
  });
  int32_t total = 0;
  for (int64_t key = 0; key < keys; ++key) {
    starts[key] = total;
    for (int64_t part = 0; part < parts; ++part) {
      const int32_t found = std::exchange(next[part * keys + key], total);
      total += found;
    }
  }
  starts[keys] = total;
  pool.run(parts, [&](int64_t part) {
    int32_t* const positions = next.data() + part * keys;
    each(part, parts, [&](int64_t key, auto item) { place(positions[key]++, item); });
  });
}

struct Entry {
  int32_t row, column, origin;
};

struct Sort {
  int64_t rows, columns, nnz;
  const int32_t* indices;  // (2, nnz), in range
  int32_t* sorted;         // (2, nnz)
  int32_t* order;
  Pool pool;
};

// By column, and then by row. Equal positions keep their order.
void sort(const Sort& s) {
  const int32_t *const rows = s.indices, *const columns = rows + s.nnz;
  std::vector<int32_t> starts(std::max(s.rows, s.columns) + 1);
  const Scratch<Entry> scratch(s.nnz);
  Entry* const entries = scratch.data();
  const auto by_column = [&](int64_t part, int64_t parts, const auto& visit) {
    const Range run = Range{0, s.nnz}.part(part, parts);
    for (int32_t i = run.begin; i < run.end; ++i) visit(columns[i], Entry{rows[i], columns[i], i});
  };
  const auto by_row = [&](int64_t part, int64_t parts, const auto& visit) {
    const Range run = Range{0, s.nnz}.part(part, parts);
    for (int64_t i = run.begin; i < run.end; ++i) visit(entries[i].row, entries[i]);
  };
  counting_sort(s.pool, s.nnz, s.columns, starts.data(), by_column,
                [&](int64_t to, Entry entry) { entries[to] = entry; });
  counting_sort(s.pool, s.nnz, s.rows, starts.data(), by_row, [&](int64_t to, Entry entry) {
    s.sorted[s.nnz + to] = entry.column, s.order[to] = entry.origin;
  });
  s.pool.sized_for(10.0 * s.rows).in_parts(s.rows, [&](Range part) {
    for (int64_t row = part.begin; row < part.end; ++row) {
      std::fill(s.sorted + starts[row], s.sorted + starts[row + 1], row);
    }
  });
}

struct Decode {
  Pool pool;
  Matrix matrix;
  int32_t* rows;  // Either may be null.
  NewColumns columns;
};

void decode(const Decode& d) {
  const Matrix& matrix = d.matrix;
  prefer_huge_pages(d.rows, matrix.nnz() * sizeof(int32_t));
  prefer_huge_pages(d.columns.data, matrix.nnz() * d.columns.bytes);
  d.pool.sized_for(2.0 * matrix.nnz()).in_runs(matrix, [&](Range rows) {
    const NewColumns columns = d.columns;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      if (d.rows) std::fill(d.rows + matrix.pointers[row], d.rows + matrix.pointers[row + 1], row);
      if (columns.data)
        matrix.each_in_row(row, [&](int64_t entry, int64_t column) { columns.set(entry, column); });
    }
  });
}

struct Transpose {
  Matrix matrix;
  int32_t* pointers;
  NewColumns columns;
  int32_t* order;
  Pool pool;
};

void transpose(const Transpose& t) {
  const Matrix& matrix = t.matrix;
  const auto by_column = [&](int64_t part, int64_t parts, const auto& visit) {
    const Range rows = matrix.rows_of_part(part, parts);
    for (int32_t row = rows.begin; row < rows.end; ++row) {
      matrix.each_in_row(
          row, [&](int32_t at, int32_t column) { visit(column, Entry{row, column, at}); });
    }
  };
  counting_sort(
      t.pool, matrix.nnz(), matrix.columns, t.pointers, by_column,
      [&](int64_t to, Entry entry) { t.columns.set(to, entry.row), t.order[to] = entry.origin; });
}

// The pattern of A @ B takes two calls: one for `counts`, and one that is given `pointers`.
struct ProductPattern {
  Pool pool;
  Matrix a, b;
  int64_t* counts;
  const int32_t* pointers;
  NewColumns columns;
};

// A set of columns, which lists them in order at a cost that does not grow with the empty ones:
// each of two further levels has a bit for each word of the one below.
class ColumnSet {
 public:
  explicit ColumnSet(int64_t columns)
      : low_((columns >> 6) + 1), middle_((columns >> 12) + 1), high_((columns >> 18) + 1) {}

  void add(int64_t column) {
    low_[column >> 6] |= uint64_t{1} << (column & 63);
    middle_[column >> 12] |= uint64_t{1} << (column >> 6 & 63);
    high_[column >> 18] |= uint64_t{1} << (column >> 12 & 63);
  }

  // Calls visit(first column, word) for each word that has any, and empties the set.
  template <class Visit>
  void drain(const Visit& visit) {
    for (size_t high = 0; high < high_.size(); ++high) {
      take_bits(high_, high, [&](int64_t middle) {
        take_bits(middle_, middle,
                  [&](int64_t low) { visit(low * 64, std::exchange(low_[low], 0)); });
      });
    }
  }

 private:
  template <class Visit>
  static void take_bits(std::vector<uint64_t>& level, int64_t at, const Visit& visit) {
    for (uint64_t word = std::exchange(level[at], 0); word; word &= word - 1) {
      visit(at * 64 + __builtin_ctzll(word));
    }
  }

  std::vector<uint64_t> low_, middle_, high_;
};

void product_pattern(const ProductPattern& p) {
  if (p.pointers) prefer_huge_pages(p.columns.data, p.pointers[p.a.rows] * p.columns.bytes);
  p.pool.sized_for(20.0 * p.a.nnz()).in_runs(p.a, [&](Range rows) {
    ColumnSet found(p.b.columns);
    const NewColumns columns = p.columns;
    for (int64_t i = rows.begin; i < rows.end; ++i) {
      p.a.each_in_row(i, [&](int64_t, int64_t k) {
        p.b.each_in_row(k, [&](int64_t, int64_t j) { found.add(j); });
      });
      int64_t at = p.pointers ? p.pointers[i] : 0;
      if (p.a.pointers[i] != p.a.pointers[i + 1]) {
        found.drain([&](int64_t first, uint64_t word) {
          if (!p.pointers) at += __builtin_popcountll(word), word = 0;
          for (; word; word &= word - 1) columns.set(at++, first + __builtin_ctzll(word));
        });
      }
      if (!p.pointers) p.counts[i] = at;
    }
  });
}

}  // namespace

ENTRY_POINT(sparsemod_sort, Sort, sort)
ENTRY_POINT(sparsemod_decode, Decode, decode)
ENTRY_POINT(sparsemod_transpose, Transpose, transpose)
ENTRY_POINT(sparsemod_product_pattern, ProductPattern, product_pattern)

}  // namespace sparsemod
