// The CUDA backend: launches on the caller's device and stream, each checked, and none waited for.
#include <cuda_runtime.h>

#include <climits>
#include <stdexcept>
#include <string>

#include "admission.h"
#include "intrinsics.cuh"

namespace structdrop {
namespace {

void check(cudaError_t error) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report it again
  throw std::runtime_error(std::string("structdrop: CUDA error: ") + cudaGetErrorString(error));
}

class Gpu {
 public:
  explicit Gpu(const Executor& executor)
      : stream_(reinterpret_cast<cudaStream_t>(executor.stream)), admitted_(executor.admitted) {
    // torch has made this device current already, but a new thread may have no context yet.
    check(cudaSetDevice(executor.device));
    check(cudaDeviceGetAttribute(&shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, executor.device));
  }

  template <class Kernel, class... Arguments>
  void launch(Kernel kernel, int64_t blocks, int threads, int bytes, Arguments... arguments) const {
    require_admitted(admitted_, kernel);
    if (blocks > INT_MAX)
      throw std::length_error("structdrop: the input is too large for one CUDA kernel launch");
    // Always to the device's limit, so that no thread lowers it under another's launch.
    if (bytes > 48 * 1024)
      check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
    kernel<<<static_cast<unsigned>(blocks), threads, bytes, stream_>>>(arguments...);
    check(cudaGetLastError());
  }

  void zero(void* memory, size_t bytes) const { check(cudaMemsetAsync(memory, 0, bytes, stream_)); }

  int shared_bytes;  // the most that a block can have

 private:
  const cudaStream_t stream_;
  const int64_t* const admitted_;
};

}  // namespace
}  // namespace structdrop

#include "entries.h"
