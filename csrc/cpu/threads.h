// Shares work among OpenMP's threads, which are torch's own.
#pragma once

#include <omp.h>

#include <algorithm>
#include <cstdint>
#include <memory>

namespace structdrop {

// Waking a thread costs as much as 16,384 elements do.
inline int threads_for(int64_t elements, int most) {
  return static_cast<int>(std::clamp<int64_t>(elements / 16384, 1, most));
}

// Calls body(index, thread) for every index below `count`. Each thread gets one run of them.
template <class Body> void in_parallel(int threads, int64_t count, Body body) {
  const auto run = [&](int thread, int team) __attribute__((noinline)) {
    for (int64_t index = count * thread / team; index < count * (thread + 1) / team; ++index)
      body(index, thread);
  };
  // Even a team of one makes a system call.
  if (threads == 1) return run(0, 1);
#pragma omp parallel num_threads(threads)
  run(omp_get_thread_num(), omp_get_num_threads());
}

// An array of zeros for each thread, with a cache line between them.
template <class T> class Scratch {
 public:
  Scratch(int threads, int64_t size) : stride_(size + 64 / sizeof(T)), data_(new T[threads * stride_]()) {}
  T* operator[](int thread) const { return data_.get() + thread * stride_; }

 private:
  const int64_t stride_;
  const std::unique_ptr<T[]> data_;
};

}  // namespace structdrop
