// What Python hands to a native backend: raw pointers and strides, so that no binary depends on torch.
#pragma once

#include <cstdint>
#include <vector>

#ifdef __CUDACC__
#define SD_INLINE __host__ __device__ __forceinline__
#else
#define SD_INLINE inline __attribute__((always_inline))
#endif

namespace structdrop {

// These two are numbered as in structdrop/_backends/native.py.
enum class Dtype { kFloat32, kBFloat16, kFloat16, kFloat64 };
enum class Rescale { kPlane, kBatch, kNone, kExpected };

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

// The type that arithmetic on T is done in, and that scales are stored in.
template <class T> struct WideOf {
  using type = float;
};
template <> struct WideOf<double> {
  using type = double;
};
template <class T> using Wide = typename WideOf<T>::type;

// An (N, C, size) tensor. Strides count elements, and are 0 where it is broadcast.
struct View {
  void* data;
  int64_t sample, channel, step;

  template <class T> SD_INLINE T* at(int64_t n, int64_t c, int64_t i = 0) const {
    return static_cast<T*>(data) + n * sample + c * channel + i * step;
  }
};

struct Job {
  Dtype dtype;
  bool interleaved;  // channels are adjacent in x, y and mask; otherwise a plane's elements are
  int64_t samples, channels, size;
  View x, y, mask, scale;
  int threads;   // of a CPU
  int device;    // the GPU,
  void* stream;  // and its stream
};

constexpr int kMostShifts = 8;

// One step of dilation, as in structdrop/_plan.py. Shifts are in bits.
struct Pass {
  int64_t period;
  int count;
  int64_t shifts[kMostShifts];
};

struct Method {
  const uint64_t* key;
  double rate;              // the seed rate,
  const double* live_rate;  // unless this points to it
  bool salient, fraction;
  Rescale rescale;
  bool shared;  // whether planes have masks in common
};

// Each backend defines these two. If `drop` needs a workspace and is given none, it does nothing but
// return the size in bytes. Otherwise it returns 0.
int64_t drop(const Job& job, const Method& method, const std::vector<Pass>& passes, void* workspace);
void apply_mask(const Job& job);

// The same job with one sample of N * C channels, where strides allow, so that strips of planes stay full.
inline Job merge_samples(Job job) {
  View* views[] = {&job.x, &job.y, &job.mask, &job.scale};
  if (job.interleaved) return job;
  for (View* view : views) {
    if (job.channels == 1) view->channel = view->sample;
    if (view->sample != job.channels * view->channel) return job;
  }
  job.channels *= job.samples;
  job.samples = 1;
  return job;
}

// The job of drawing shared masks: a plane for each of them, and no x or y.
inline Job shared_masks(Job job) {
  job.interleaved = false;
  job.samples = job.mask.sample ? job.samples : 1;
  job.channels = 1;
  job.x = job.y = View{};
  return job;
}

// Calls `body` with a value of the job's element type.
template <class Body> void with_dtype(Dtype dtype, Body body) {
  switch (dtype) {
    case Dtype::kFloat32:
      return body(float{});
    case Dtype::kBFloat16:
      return body(BFloat16{});
    case Dtype::kFloat16:
      return body(Float16{});
    case Dtype::kFloat64:
      return body(double{});
  }
}

}  // namespace structdrop
