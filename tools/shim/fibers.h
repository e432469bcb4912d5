// Runs CUDA source on a CPU, in place of csrc/cuda/intrinsics.cuh: a fiber for each thread of a block.
//
// A fiber runs on until a barrier or a shuffle stops it, and a whole warp before the next warp. That is as
// far apart as a GPU may let threads drift, so a missing barrier shows in one of the two orders.
#pragma once

#include <ucontext.h>

#include <cmath>
#include <cstring>
#include <functional>
#include <memory>
#include <stdexcept>
#include <tuple>

#include "cpu/simd.h"

#define SD_DEVICE inline
#define SD_KERNEL void
#define SD_KERNEL_FOR(T) void
#define SD_LARGE_KERNEL void
#define SD_INDEXED const

namespace shim {

enum class State { kReady, kAtShuffle, kAtBarrier, kDone };

struct Fiber {
  static constexpr size_t kStack = 64 * 1024;
  std::unique_ptr<char[]> stack{new char[kStack]};
  ucontext_t context;
  State state;
  char offered[2][8];  // shuffles alternate, so that a fiber can go on while others still read its last offer
  int shuffles;
  std::vector<std::tuple<void*, const void*, size_t>> copies;
};

struct Index {
  unsigned x;
};

inline Index threadIdx, blockIdx, blockDim;
inline Fiber fibers[512];
inline ucontext_t scheduler;
inline std::function<void()> kernel;
inline char* shared;

inline void stop_at(State state) {
  fibers[threadIdx.x].state = state;
  swapcontext(&fibers[threadIdx.x].context, &scheduler);
}

inline int count(unsigned first, unsigned threads, State state) {
  int found = 0;
  for (unsigned thread = first; thread < first + threads; ++thread) found += fibers[thread].state == state;
  return found;
}

inline void run_warp(unsigned first, bool reversed) {
  do {
    for (unsigned i = 0; i < 32; ++i) {
      threadIdx.x = first + (reversed ? 31 - i : i);
      swapcontext(&scheduler, &fibers[threadIdx.x].context);
    }
  } while (count(first, 32, State::kAtShuffle) == 32);
}

inline void run_block(bool reversed) {
  for (unsigned thread = 0; thread < blockDim.x; ++thread) {
    Fiber& fiber = fibers[thread];
    getcontext(&fiber.context);
    fiber.context.uc_stack = {fiber.stack.get(), 0, Fiber::kStack};
    fiber.shuffles = 0;
    makecontext(&fiber.context, [] { kernel(), stop_at(State::kDone); }, 0);
  }
  do {
    for (unsigned i = 0; i < blockDim.x; i += 32) run_warp(reversed ? blockDim.x - 32 - i : i, reversed);
  } while (count(0, blockDim.x, State::kAtBarrier) == static_cast<int>(blockDim.x));
  if (count(0, blockDim.x, State::kDone) != static_cast<int>(blockDim.x))
    throw std::logic_error("a barrier or a shuffle was not reached by all of its threads");
}

}  // namespace shim

using shim::blockDim, shim::blockIdx, shim::threadIdx;

inline void __syncthreads() { shim::stop_at(shim::State::kAtBarrier); }
inline void __syncwarp() { shim::stop_at(shim::State::kAtShuffle); }
inline uint32_t __float_as_uint(float x) { return __builtin_bit_cast(uint32_t, x); }
inline int __popc(uint32_t word) { return __builtin_popcount(word); }
inline int __clz(uint32_t word) { return word ? __builtin_clz(word) : 32; }
template <class T> T atomicAdd(T* to, T value) { return (*to += value) - value; }

template <class T> T __shfl_xor_sync(unsigned, T value, int distance) {
  shim::Fiber& self = shim::fibers[threadIdx.x];
  const int turn = self.shuffles++ % 2;
  std::memcpy(self.offered[turn], &value, sizeof(T));
  shim::stop_at(shim::State::kAtShuffle);
  std::memcpy(&value, shim::fibers[threadIdx.x ^ distance].offered[turn], sizeof(T));
  return value;
}

inline bool __any_sync(unsigned lanes, bool value) {
  for (int distance = 1; distance < 32; distance *= 2) value |= __shfl_xor_sync(lanes, value, distance);
  return value;
}

namespace structdrop {

inline char* shared_memory() { return shim::shared; }

// A copy lands as late as it may. A misaligned one would fault on a GPU.
template <class V> void start_copy(V* shared, const V* global) {
  if ((reinterpret_cast<uintptr_t>(shared) | reinterpret_cast<uintptr_t>(global)) % sizeof(V)) std::abort();
  shim::fibers[threadIdx.x].copies.emplace_back(shared, global, sizeof(V));
}

inline void finish_copies() {
  for (auto [to, from, bytes] : shim::fibers[threadIdx.x].copies) std::memcpy(to, from, bytes);
  shim::fibers[threadIdx.x].copies.clear();
}

inline uint32_t shift_in(uint32_t low, uint32_t high, int count) {
  return (uint64_t{high} << 32 | low) << std::min<uint32_t>(count, 32) >> 32;
}

inline int64_t held(int64_t value) { return value; }
inline int shared_address(int offset) { return offset; }
template <class V> V* shared_at(int address) { return reinterpret_cast<V*>(shim::shared + address); }

template <class Half> float widen(const Half x) { return load(&x, 1)[0]; }
template <class Half> void narrow(float x, Half& to) { store(&to, Floats{x}, 1); }

template <class Half> void widen_pair(uint32_t pair, float* to, Half) {
  for (int k = 0; k < 2; ++k) to[k] = widen(Half{static_cast<uint16_t>(pair >> 16 * k)});
}

template <class Half> uint32_t narrow_pair(const float* x, Half) {
  Half low, high;
  narrow(x[0], low), narrow(x[1], high);
  return low.bits | uint32_t{high.bits} << 16;
}

// So that float16 takes the way of GPUs before sm_80.
template <class Half> constexpr bool kAddsPairs = std::is_same_v<Half, BFloat16>;

template <class Half> uint32_t add_relu_pair(uint32_t a, uint32_t b, Half type) {
  float sums[2], others[2];
  widen_pair(a, sums, type), widen_pair(b, others, type);
  for (int k = 0; k < 2; ++k) sums[k] = std::max(sums[k] + others[k], 0.0f);  // which keeps a NaN
  return narrow_pair(sums, type);
}

}  // namespace structdrop
