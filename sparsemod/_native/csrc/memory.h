// Temporary memory, and what the machine says of its caches.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstdlib>
#include <memory>
#include <new>

namespace sparsemod {

constexpr int64_t kCacheLine = 64;
constexpr int64_t kHugePage = 2 << 20;

// The size of one core's second-level cache, or a modest guess.
inline int64_t cache_bytes() {
#if defined(_SC_LEVEL2_CACHE_SIZE)
  static const int64_t reported = sysconf(_SC_LEVEL2_CACHE_SIZE);
  if (reported >= 128 << 10) return reported;
#endif
  return 512 << 10;
}

// The room for a tile of dense rows. Entries and results pass through the cache as well.
inline int64_t tile_bytes() { return cache_bytes() / 2; }

// The room for a tile in a core's share of the last-level cache, at a modest guess.
inline int64_t shared_tile_bytes() { return 4 << 20; }

// A tile takes a run of entries out of each row. Shorter runs than this cost more than tiles save,
// and the hardware does not foresee the jump to the next, so it is prefetched some rows ahead.
constexpr int64_t kShortestRun = 8, kRowsAhead = 4;

inline void prefetch_run(const void* start) {
#pragma GCC unroll 4
  for (int line = 0; line < 4; ++line) {
    __builtin_prefetch(static_cast<const char*>(start) + line * kCacheLine);
  }
}

// Filling fresh memory through 4 KiB page faults can take longer than the product itself.
inline void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#if defined(MADV_HUGEPAGE)
  const uintptr_t address = reinterpret_cast<uintptr_t>(data);
  const uintptr_t begin = (address + kHugePage - 1) & -kHugePage;
  const uintptr_t end = (address + bytes) & -kHugePage;
  if (data && begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

// Uninitialised memory that starts on a cache line.
template <class T>
class Buffer {
 public:
  explicit Buffer(int64_t count, int64_t alignment = kCacheLine) {
    void* data = nullptr;
    if (count && posix_memalign(&data, alignment, count * sizeof(T))) throw std::bad_alloc();
    prefer_huge_pages(data, count * sizeof(T));
    data_.reset(static_cast<T*>(data));
  }

  T* data() const { return data_.get(); }

 private:
  struct Free {
    void operator()(T* data) const { std::free(data); }
  };
  std::unique_ptr<T, Free> data_;
};

// Working memory for one task. Each thread keeps two huge pages for this, which spare the page
// faults and map evenly onto the cache; a larger need is met by an allocation of its own.
inline char* kept_memory() {
  thread_local const Buffer<char> kept(2 * kHugePage, kHugePage);
  return kept.data();
}

template <class T>
class Scratch {
 public:
  explicit Scratch(int64_t count) : own_(count > kKept ? count : 0) {}

  T* data() const { return own_.data() ? own_.data() : reinterpret_cast<T*>(kept_memory()); }

 private:
#if defined(__SANITIZE_ADDRESS__)
  static constexpr int64_t kKept = 0;  // Exact sizes, so that the sanitizer sees an overrun.
#else
  static constexpr int64_t kKept = 2 * kHugePage / sizeof(T);
#endif
  Buffer<T> own_;
};

}  // namespace sparsemod
