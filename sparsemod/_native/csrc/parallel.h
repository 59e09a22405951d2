// Tasks on PyTorch's own OpenMP threads.
//
// A second OpenMP runtime would fight PyTorch's for the cores, so none is linked. Python finds the
// entry point of the one that PyTorch loaded and passes it in, with the thread count, on each call.
// If it finds none, the count is 1.
#pragma once

#include <atomic>
#include <cstdint>
#include <new>

#include "matrix.h"

namespace sparsemod {

struct Pool {
  // GOMP_parallel, which GNU's, LLVM's and Intel's runtimes all export.
  using Launch = void (*)(void (*body)(void*), void* state, unsigned threads, unsigned flags);

  Launch launch;
  int64_t threads;

  // All threads or one, by the cycles of work: GNU's runtime ends the threads that a region skips.
  Pool sized_for(double cycles) const { return {launch, cycles < 30'000 ? 1 : threads}; }

  // Calls task(0) to task(count - 1). What a task computes must not depend on the thread that
  // runs it; results are then the same from run to run.
  template <class Task>
  void run(int64_t count, const Task& task) const {
    if (threads == 1 || count == 1) {
      for (int64_t index = 0; index < count; ++index) task(index);
      return;
    }
    std::atomic<int64_t> next{0};
    std::atomic<bool> is_out_of_memory{false};
    auto work = [&] {
      try {
        for (int64_t index; (index = next++) < count;) task(index);
      } catch (const std::bad_alloc&) {
        is_out_of_memory = true;
      }
    };
    launch([](void* state) { (*static_cast<decltype(work)*>(state))(); }, &work, threads, 0);
    if (is_out_of_memory) throw std::bad_alloc();
  }

  // Calls body(part) for one part of [0, size) on each thread.
  template <class Body>
  void in_parts(int64_t size, const Body& body) const {
    run(threads, [&](int64_t i) { body(Range{0, size}.part(i, threads, 16)); });
  }

  // Calls body(rows) for runs of the matrix's rows that cost about the same.
  template <class Body>
  void in_runs(const Matrix& matrix, const Body& body) const {
    run(fine_tasks(), [&](int64_t i) { body(matrix.rows_of_part(i, fine_tasks())); });
  }

  // Enough tasks that a thread which falls behind does not hold up the others.
  int64_t fine_tasks() const { return threads == 1 ? 1 : 8 * threads; }
};

// Python passes the arguments of a kernel as one array of 64-bit words, which is quicker than
// converting each. This defines an entry point that reads them as an `Arguments`, and tells whether
// memory sufficed. No exception may reach Python.
#define ENTRY_POINT(name, Arguments, kernel)                                       \
  extern "C" __attribute__((visibility("default"))) bool name(const void* words) { \
    Arguments arguments;                                                           \
    std::memcpy(&arguments, words, sizeof arguments);                              \
    try {                                                                          \
      kernel(arguments);                                                           \
      return true;                                                                 \
    } catch (const std::bad_alloc&) {                                              \
      return false;                                                                \
    }                                                                              \
  }

}  // namespace sparsemod
