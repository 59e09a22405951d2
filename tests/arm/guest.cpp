// Runs under the emulator, and calls the kernels for `plugin.py`. All numbers are 64-bit words.
//
//   at the start   <- the address of GOMP_parallel
//   for each call  -> the kernel's name; the number of buffers, and each; the number of arguments,
//                     and for each a buffer's index (or -1) and a number to add to its address
//                  <- what the kernel returned, and the bytes of each buffer
//
// A name or a buffer is its size and then its bytes.

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <string>
#include <vector>

namespace {

void require(bool condition, const char* what) {
  if (condition) return;
  std::fprintf(stderr, "The Arm guest cannot %s.\n", what);
  std::exit(1);
}

void receive(void* to, size_t size) {
  if (std::fread(to, 1, size, stdin) < size) std::exit(0);  // The tests have ended.
}

int64_t receive_word() {
  int64_t word;
  receive(&word, sizeof word);
  return word;
}

void send_word(int64_t word) { std::fwrite(&word, sizeof word, 1, stdout); }

// Memory that ends at a forbidden page, so that a kernel crashes if it goes a byte too far.
class Guarded {
 public:
  explicit Guarded(size_t size) : size(size) {
    const size_t page = sysconf(_SC_PAGESIZE), usable = (size + page - 1) / page * page;
    mapped_ = usable + 2 * page;
    start_ = static_cast<char*>(mmap(nullptr, mapped_, PROT_NONE, MAP_PRIVATE | MAP_ANON, -1, 0));
    require(start_ != MAP_FAILED, "map a buffer");
    if (usable) require(!mprotect(start_ + page, usable, PROT_READ | PROT_WRITE), "open a buffer");
    data = start_ + page + usable - size;
  }
  Guarded(const Guarded&) = delete;
  ~Guarded() { munmap(start_, mapped_); }

  char* data;
  const size_t size;

 private:
  char* start_;
  size_t mapped_;
};

void serve_call(void* library) {
  std::string name(receive_word(), ' ');
  receive(name.data(), name.size());
  const auto kernel = reinterpret_cast<bool (*)(const void*)>(dlsym(library, name.c_str()));
  require(kernel, ("find " + name).c_str());

  std::deque<Guarded> buffers;
  for (int64_t count = receive_word(); count > 0; --count) {
    const Guarded& buffer = buffers.emplace_back(receive_word());
    receive(buffer.data, buffer.size);
  }
  std::vector<int64_t> arguments(receive_word());
  for (int64_t& argument : arguments) {
    const int64_t index = receive_word();
    argument = (index < 0 ? 0 : reinterpret_cast<int64_t>(buffers[index].data)) + receive_word();
  }

  send_word(kernel(arguments.data()));
  for (const Guarded& buffer : buffers) std::fwrite(buffer.data, 1, buffer.size, stdout);
}

}  // namespace

int main(int, char** arguments) {
  void* const runtime = dlopen("libgomp.so.1", RTLD_NOW);
  require(runtime, "load OpenMP");
  void* const library = dlopen(arguments[1], RTLD_NOW);
  require(library, "load the kernels");
  send_word(reinterpret_cast<int64_t>(dlsym(runtime, "GOMP_parallel")));
  while (!std::fflush(stdout)) serve_call(library);
}
