// The CUDA backend with a Gpu that writes each launch down, for cuda_kernels.py to read.
#include <dlfcn.h>

#include <cstdio>
#include <string>

#include "cuda/intrinsics.cuh"

namespace structdrop {
namespace {

std::string notes, taken;

void append_hex(std::string& to, const void* value, size_t size, size_t alignment) {
  to.append(-to.size() % (2 * alignment), '0');
  char digits[3];
  for (size_t i = 0; i < size; ++i)
    to.append(digits, std::sprintf(digits, "%02x", static_cast<const unsigned char*>(value)[i]));
}

struct Gpu {
  explicit Gpu(const Executor&) {}

  template <class... Parameters, class... Arguments> void launch(void (*kernel)(Parameters...),
                                                                 int64_t blocks, int threads, int bytes,
                                                                 Arguments... arguments) const {
    Dl_info library;
    dladdr(reinterpret_cast<void*>(kernel), &library);
    const int64_t offset = reinterpret_cast<char*>(kernel) - static_cast<char*>(library.dli_fbase);
    for (int64_t number : {offset, blocks, int64_t{threads}, int64_t{bytes}})
      notes += std::to_string(number) + ' ';
    std::string packed;
    [&](Parameters... each) {
      (append_hex(packed, &each, sizeof each, alignof(Parameters)), ...);
    }(arguments...);
    notes += packed + '\n';
  }

  void zero(void*, size_t) const {}

  const int shared_bytes = 227 * 1024;  // an H100's
};

}  // namespace
}  // namespace structdrop

#include "cuda/entries.h"

// A line for each launch since the last call: the kernel's place in this library, the blocks, their threads,
// their shared bytes, and the parameters.
extern "C" __attribute__((visibility("default"))) const char* take_notes() {
  return (structdrop::taken = std::exchange(structdrop::notes, {})).c_str();
}
