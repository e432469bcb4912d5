// All that the kernels ask of the GPU, beyond its built-in variables. tests/shim stands in for this file.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_pipeline.h>

#include "../job.h"

#define SD_DEVICE __device__ __forceinline__
// No block is larger, and two of them are to part a multiprocessor's registers.
#define SD_KERNEL __global__ __launch_bounds__(512, 2) void

namespace structdrop {

SD_DEVICE char* shared_memory() {
  extern __shared__ uint4 memory[];
  return reinterpret_cast<char*>(memory);
}

// Copies 16 bytes to shared memory. It passes through no register, so a thread can have many in flight.
SD_DEVICE void start_copy(void* shared, const void* global) { __pipeline_memcpy_async(shared, global, 16); }

SD_DEVICE void finish_copies() {
  __pipeline_commit();
  __pipeline_wait_prior(0);
}

SD_DEVICE float widen(BFloat16 x) { return __uint_as_float(uint32_t{x.bits} << 16); }
SD_DEVICE float widen(Float16 x) { return __half2float(__ushort_as_half(x.bits)); }
SD_DEVICE void narrow(float x, BFloat16& to) { to.bits = __bfloat16_as_ushort(__float2bfloat16_rn(x)); }
SD_DEVICE void narrow(float x, Float16& to) { to.bits = __half_as_ushort(__float2half_rn(x)); }

}  // namespace structdrop
