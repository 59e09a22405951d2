// Kernels that draw neighbors. Their work and memory grow with what they draw, not with the graph.

#include <vector>

#include "parallel.h"

namespace sparsemod {
namespace {

constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;

// The SplitMix64 generator. PyTorch's gives it a seed for each call.
struct Random {
  uint64_t state;

  // Uniform in [0, bound), to within bound / 2^64.
  int64_t below(int64_t bound) {
    uint64_t bits = state += kGoldenRatio;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return static_cast<unsigned __int128>(bits ^ bits >> 31) * bound >> 64;
  }
};

// Finds a key's place in a list of up to `most` keys. Where there are not many more possible keys
// than searches, each has a slot of its own; otherwise they are hashed.
class Places {
 public:
  static constexpr int32_t kNone = -1;

  Places(int64_t most, int64_t bound, int64_t searches) : is_direct_(bound <= 32 * searches) {
    while (int64_t{1} << bits_ < 4 * most) ++bits_;
    slots_.assign(is_direct_ ? bound : int64_t{1} << bits_, kNone);
  }

  // The slot for the place of `key`, which is below the bound, in `list`.
  int32_t& of(int64_t key, const int64_t* list) {
    if (is_direct_) return slots_[key];
    uint64_t at = key * kGoldenRatio >> (64 - bits_);
    while (slots_[at] != kNone && list[slots_[at]] != key) at = (at + 1) & (slots_.size() - 1);
    return slots_[at];
  }

  void clear() { std::fill(slots_.begin(), slots_.end(), kNone); }

 private:
  bool is_direct_;
  int bits_ = 1;
  std::vector<int32_t> slots_;
};

// It takes two calls: one without `pointers` for `most`, and one that is given room for as many.
struct Draw {
  const int32_t* graph_pointers;
  Columns graph;
  int64_t width;  // Columns are below it.
  int64_t rows;
  const int64_t* targets;         // The row of the graph for each row of the block.
  int64_t limit, replaces, seed;  // A negative limit takes all.
  int64_t is_closed;              // Whether to drop the entries that lead to no known node.
  int64_t* sizes;                 // How many entries and nodes the block has.
  int64_t known, most;            // How many nodes are known, and how many entries may be drawn.
  int64_t* nodes;                 // The known ones, and unless it is closed, room for `most` more.
  int32_t *pointers, *columns;    // The block, with a column for each of `nodes`.
  int64_t* entries;               // Where its entries were.

  Range entries_of(int64_t row) const {
    return {graph_pointers[targets[row]], graph_pointers[targets[row] + 1]};
  }
};

// Fills `pointers` and `entries`. Without replacement, this is Floyd's algorithm.
void choose(const Draw& d) {
  constexpr int64_t kUnbounded = INT64_MAX;
  Random random{static_cast<uint64_t>(d.seed)};
  Places taken(d.replaces ? 0 : std::clamp<int64_t>(d.limit, 0, d.most), kUnbounded, 0);
  for (int64_t row = 0; row < d.rows; ++row) {
    const int64_t start = d.entries_of(row).begin, degree = d.entries_of(row).size();
    int64_t* const chosen = d.entries + d.pointers[row];
    int64_t count = 0;
    if (d.limit < 0 || degree <= (d.replaces ? 0 : d.limit)) {
      for (; count < degree; ++count) chosen[count] = start + count;
    } else if (d.replaces) {
      for (; count < d.limit; ++count) chosen[count] = start + random.below(degree);
    } else {
      taken.clear();
      for (int64_t last = degree - d.limit; last < degree; ++last) {
        int64_t entry = start + random.below(last + 1);
        if (taken.of(entry, chosen) != Places::kNone) entry = start + last;
        taken.of(entry, chosen) = count;
        chosen[count++] = entry;
      }
    }
    d.pointers[row + 1] = d.pointers[row] + count;
  }
}

// Fills `columns`, and appends the nodes that are new. Returns how many nodes there are then.
int64_t renumber(const Draw& d, Places& places) {
  const int64_t nnz = d.pointers[d.rows];
  // In a loop of their own, the cache misses overlap.
  for (int64_t at = 0; at < nnz; ++at) d.columns[at] = d.graph[d.entries[at]];
  int64_t count = d.known;
  for (int64_t at = 0; at < nnz; ++at) {
    int32_t& place = places.of(d.columns[at], d.nodes);
    if (place == Places::kNone) d.nodes[count] = d.columns[at], place = count++;
    d.columns[at] = place;
  }
  return count;
}

void keep_known(const Draw& d, Places& places) {
  constexpr int64_t kAhead = 8;
  const Columns graph = d.graph;
  int64_t at = 0;
  for (int64_t row = 0; row < d.rows; ++row) {
    if (row + kAhead < d.rows) __builtin_prefetch(graph.address(d.entries_of(row + kAhead).begin));
    const Range run = d.entries_of(row);
    for (int64_t entry = run.begin; entry < run.end; ++entry) {
      const int32_t place = places.of(graph[entry], d.nodes);
      d.columns[at] = place, d.entries[at] = entry;
      at += place != Places::kNone;
    }
    d.pointers[row + 1] = at;
  }
}

// Counting what comes before each entry has no branch to mispredict, and is vectorised.
constexpr int kMostRanked = 128;

void sort_by_ranks(int32_t* columns, int64_t* entries, int size) {
  int32_t old_columns[kMostRanked + 16];
  int64_t old_entries[kMostRanked];
  uint8_t ties[kMostRanked] = {};
  const int padded = round_up(size, 16);
  std::fill_n(std::copy_n(columns, size, old_columns), 16, INT32_MAX);
  std::copy_n(entries, size, old_entries);
  for (int at = 0; at < size; ++at) {
    int rank = 0;
    for (int other = 0; other < padded; ++other) rank += old_columns[other] < old_columns[at];
    rank += ties[rank]++;
    columns[rank] = old_columns[at], entries[rank] = old_entries[at];
  }
}

void sort_rows(const Draw& d) {
  std::vector<uint64_t> keys;
  for (int64_t row = 0; row < d.rows; ++row) {
    int32_t* const columns = d.columns + d.pointers[row];
    int64_t* const entries = d.entries + d.pointers[row];
    const int64_t size = d.pointers[row + 1] - d.pointers[row];
    if (std::is_sorted(columns, columns + size)) continue;
    if (size <= kMostRanked) {
      sort_by_ranks(columns, entries, size);
      continue;
    }
    keys.resize(size);
    for (int64_t at = 0; at < size; ++at) keys[at] = int64_t{columns[at]} << 32 | entries[at];
    std::sort(keys.begin(), keys.end());
    for (int64_t at = 0; at < size; ++at) {
      columns[at] = keys[at] >> 32, entries[at] = keys[at] & UINT32_MAX;
    }
  }
}

void count(const Draw& d) {
  int64_t most = 0;
  for (int64_t row = 0; row < d.rows; ++row) {
    const int64_t degree = d.entries_of(row).size();
    most += d.limit < 0 || degree <= (d.replaces ? 0 : d.limit) ? degree : d.limit;
  }
  d.sizes[0] = most;
}

void draw(const Draw& d) {
  if (!d.pointers) return count(d);
  Places places(d.known + (d.is_closed ? 0 : d.most), d.width, d.known + d.most);
  for (int64_t at = 0; at < d.known; ++at) {
    if (0 <= d.nodes[at] && d.nodes[at] < d.width) places.of(d.nodes[at], d.nodes) = at;
  }
  d.pointers[0] = 0, d.sizes[1] = d.known;
  if (d.is_closed) {
    keep_known(d, places);
  } else {
    choose(d);
    d.sizes[1] = renumber(d, places);
  }
  sort_rows(d);
  d.sizes[0] = d.pointers[d.rows];
}

struct Walk {
  Pool pool;
  const int32_t* pointers;
  Columns graph;
  int64_t rows, walks, steps;
  const int64_t* starts;
  int64_t moves;          // Whether a step leaves from the last one's end, or from the start again.
  const void* fractions;  // (walks, steps), in [0, 1)
  int64_t fraction_bytes;
  int64_t* visited;  // (walks, moves + steps)
};

template <class Real>
void walk_with(const Walk& w, Range part, const Real* fractions) {
  const auto step = [w](int64_t node, Real fraction) {
    const int64_t degree = 0 <= node && node < w.rows ? w.pointers[node + 1] - w.pointers[node] : 0;
    return degree ? w.graph[w.pointers[node] + static_cast<int64_t>(fraction * degree)] : node;
  };
  const int64_t steps = w.steps;
  if (!w.moves) {
    for (int64_t walk = part.begin; walk < part.end; ++walk) {
      for (int64_t at = walk * steps, node = w.starts[walk]; at < (walk + 1) * steps; ++at) {
        w.visited[at] = step(node, fractions[at]);
      }
    }
    return;
  }
  constexpr int64_t kAbreast = 16;  // Each step waits for memory, so several walks take turns.
  for (int64_t first = part.begin; first < part.end; first += kAbreast) {
    const int64_t end = std::min(first + kAbreast, part.end);
    for (int64_t walk = first; walk < end; ++walk) w.visited[walk * (steps + 1)] = w.starts[walk];
    for (int64_t done = 0; done < steps; ++done) {
      for (int64_t walk = first; walk < end; ++walk) {
        int64_t* const here = w.visited + walk * (steps + 1) + done;
        here[1] = step(here[0], fractions[walk * steps + done]);
      }
    }
  }
}

void walk(const Walk& w) {
  w.pool.sized_for(10.0 * w.walks * w.steps).in_parts(w.walks, [&](Range part) {
    w.fraction_bytes == 4 ? walk_with(w, part, static_cast<const float*>(w.fractions))
                          : walk_with(w, part, static_cast<const double*>(w.fractions));
  });
}

}  // namespace

ENTRY_POINT(sparsemod_draw, Draw, draw)
ENTRY_POINT(sparsemod_walk, Walk, walk)

}  // namespace sparsemod
