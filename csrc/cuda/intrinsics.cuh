// All that the kernels ask of the GPU, beyond its built-in variables. tools/shim stands in for this file.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_pipeline.h>

#include "../job.h"

#define SD_DEVICE __device__ __forceinline__
// No block is larger, and two of them are to part a multiprocessor's registers.
#define SD_KERNEL __global__ __launch_bounds__(512, 2) void
// The same for a kernel that holds many values of type T. In float64, one block may have all the registers.
#define SD_KERNEL_FOR(T) __global__ __launch_bounds__(512, sizeof(T) == 8 ? 1 : 2) void
// For a kernel that holds many values of any type.
#define SD_LARGE_KERNEL __global__ __launch_bounds__(512, 1) void
// For a parameter with an array that is indexed at run time, lest each thread copy it to local memory.
#define SD_INDEXED const __grid_constant__

namespace structdrop {

SD_DEVICE char* shared_memory() {
  extern __shared__ uint4 memory[];
  return reinterpret_cast<char*>(memory);
}

// Copies 4, 8 or 16 bytes to shared memory. They pass through no register, so many copies can be in flight.
template <class V> SD_DEVICE void start_copy(V* shared, const V* global) {
  __pipeline_memcpy_async(shared, global, sizeof(V));
}

SD_DEVICE void finish_copies() {
  __pipeline_commit();
  __pipeline_wait_prior(0);
}

// `high`, moved up by `count` bits, with the highest of `low` below it. A count over 32 is taken as 32.
SD_DEVICE uint32_t shift_in(uint32_t low, uint32_t high, int count) {
  return __funnelshift_lc(low, high, count);
}

// Makes the compiler hold a number in a register, where it would work it out anew for each use.
SD_DEVICE int64_t held(int64_t value) {
  asm volatile("" : "+l"(value));
  return value;
}

// The address of a byte of the block's shared memory, held likewise. It may pass outside that memory while
// offsets are added to it, as a pointer may not.
SD_DEVICE int shared_address(int offset) {
  int address = static_cast<int>(__cvta_generic_to_shared(shared_memory())) + offset;
  asm volatile("" : "+r"(address));
  return address;
}

template <class V> SD_DEVICE V* shared_at(int address) {
  return static_cast<V*>(__cvta_shared_to_generic(static_cast<uint32_t>(address)));
}

SD_DEVICE float widen(BFloat16 x) { return __uint_as_float(uint32_t{x.bits} << 16); }
SD_DEVICE float widen(Float16 x) { return __half2float(__ushort_as_half(x.bits)); }
SD_DEVICE void narrow(float x, BFloat16& to) { to.bits = __bfloat16_as_ushort(__float2bfloat16_rn(x)); }
SD_DEVICE void narrow(float x, Float16& to) { to.bits = __half_as_ushort(__float2half_rn(x)); }

// A pair is two 16-bit elements in one register, the first in its low half. The last argument names their
// type.
SD_DEVICE void widen_pair(uint32_t pair, float* to, BFloat16) {
  to[0] = __uint_as_float(pair << 16), to[1] = __uint_as_float(pair & 0xFFFF0000);
}
SD_DEVICE void widen_pair(uint32_t pair, float* to, Float16) {
  const __half2 both = reinterpret_cast<const __half2&>(pair);
  to[0] = __low2float(both), to[1] = __high2float(both);
}
SD_DEVICE uint32_t narrow_pair(const float* x, BFloat16) {
  const __nv_bfloat162 both = __floats2bfloat162_rn(x[0], x[1]);
  return reinterpret_cast<const uint32_t&>(both);
}
SD_DEVICE uint32_t narrow_pair(const float* x, Float16) {
  const __half2 both = __floats2half2_rn(x[0], x[1]);
  return reinterpret_cast<const uint32_t&>(both);
}

// relu(a * 1 + b) is one instruction from sm_80 on.
#if __CUDA_ARCH__ >= 800
template <class Half> constexpr bool kAddsPairs = true;
#else
template <class Half> constexpr bool kAddsPairs = false;
#endif
SD_DEVICE uint32_t add_relu_pair(uint32_t a, uint32_t b, BFloat16) {
  asm("fma.rn.relu.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(0x3F803F80), "r"(b));
  return a;
}
SD_DEVICE uint32_t add_relu_pair(uint32_t a, uint32_t b, Float16) {
  asm("fma.rn.relu.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(0x3C003C00), "r"(b));
  return a;
}

}  // namespace structdrop
