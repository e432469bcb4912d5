// The CUDA backend with fibers for a GPU. The kernels, and the choice of launches, are the real ones.
//
// SHIM_REVERSED=1 runs blocks and threads last to first. SHIM_SHARED_BYTES sets a block's limit.
// SHIM_FAR sets the offset from which dilation counts in 64 bits.
#include <cstdlib>

#include "cuda/admission.h"
#include "fibers.h"

extern "C" {
__attribute__((visibility("default"))) int shim_launches;
}

namespace structdrop {
namespace {

int setting(const char* name, int otherwise) {
  const char* value = std::getenv(name);
  return value ? std::atoi(value) : otherwise;
}

struct Gpu {
  explicit Gpu(const Executor& executor) : admitted(executor.admitted) {}

  template <class Kernel, class... Arguments>
  void launch(Kernel kernel, int64_t blocks, int threads, int bytes, Arguments... arguments) const {
    require_admitted(admitted, kernel);
    if (blocks < 1 || threads % 32 || threads > 512 || bytes > std::max(shared_bytes, 48 * 1024))
      throw std::logic_error("a GPU would refuse this launch");
    ++shim_launches;
    shim::kernel = [&] { kernel(arguments...); };
    blockDim.x = threads;
    for (int64_t block = 0; block < blocks; ++block) {
      blockIdx.x = reversed ? blocks - 1 - block : block;
      // Of the exact size, for AddressSanitizer, and full of NaNs and set bits.
      std::vector<char> memory(bytes, -1);
      shim::shared = memory.data();
      shim::run_block(reversed);
    }
  }

  void zero(void* memory, size_t bytes) const { std::memset(memory, 0, bytes); }

  const int64_t* const admitted;
  const int shared_bytes = setting("SHIM_SHARED_BYTES", 227 * 1024);  // an H100's
  const bool reversed = setting("SHIM_REVERSED", 0);
};

}  // namespace
}  // namespace structdrop

#define SD_FAR setting("SHIM_FAR", 1 << 29)
#include "cuda/entries.h"
