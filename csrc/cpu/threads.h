// Shares work among OpenMP's threads, which are torch's own.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>

// Clang compiles OpenMP's pragmas for LLVM's runtime, but on Linux torch uses GNU's. A second pool of threads
// would compete with torch's for the cores, so there we make the call that GCC makes for the pragma.
#if defined(__clang__) && !defined(__APPLE__)
#define SD_CALLS_LIBGOMP
extern "C" {
void GOMP_parallel(void (*function)(void*), void* data, unsigned threads, unsigned flags);
int omp_get_thread_num();
int omp_get_num_threads();
}
#else
#include <omp.h>
#endif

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
  auto share = [&] { run(omp_get_thread_num(), omp_get_num_threads()); };
#ifdef SD_CALLS_LIBGOMP
  GOMP_parallel([](void* data) { (*static_cast<decltype(share)*>(data))(); }, &share, threads, 0);
#else
#pragma omp parallel num_threads(threads)
  share();
#endif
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
