// What Python hands to a native backend: raw pointers and strides, so that no binary depends on torch.
#pragma once

#include <cmath>
#include <cstdint>
#include <vector>

#ifdef __CUDACC__
#define SD_INLINE __host__ __device__ __forceinline__
#else
#define SD_INLINE inline __attribute__((always_inline))
#endif

namespace structdrop {

constexpr int kWord = 32;  // elements in one word of a mask

template <class Index> SD_INLINE Index words_in(Index size) { return (size + kWord - 1) >> 5; }

enum class Dtype { kFloat32, kBFloat16, kFloat16, kFloat64 };
enum class Rescale { kPlane, kBatch, kNone, kExpected };
enum class Share { kNone, kChannels, kBatch };
enum class Epilogue { kNone, kAddRelu, kGate };  // as in structdrop/_backends/interface.py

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

// An (N, C, size) tensor, or an (N, T, C) one. Strides count elements, and are 0 where it is broadcast.
struct View {
  void* data;
  int64_t sample, channel, step;

  template <class T> SD_INLINE T* at(int64_t n, int64_t c, int64_t i = 0) const {
    return static_cast<T*>(data) + n * sample + c * channel + i * step;
  }
};

// Where a job runs.
struct Executor {
  int threads;       // of a CPU
  int device;        // the GPU,
  uintptr_t stream;  // and its stream
  // The GPU kernels that may run, as cuda/admission.h numbers them, up to a 0. If it is null, all may.
  const int64_t* admitted;
  bool far;  // whether offsets take 64 bits even where 32 would do
};

// Thrown in place of launching a kernel that is not admitted.
struct NotAdmitted {
  int64_t kernel;
};

// A p or a seed rate. It is `number`, or else 1 - (1 - p) ** number for the p that `live` points to.
struct Chance {
  double number;
  const double* live;

  SD_INLINE double value(int64_t index = 0) const {
    if (!live) return number;
    return number == 1 ? live[index] : 1 - exp(log(1 - live[index]) * number);
  }
};

// The orders are those of structdrop/_core/frames.py.
struct Job {
  Executor executor;
  Dtype dtype;
  bool interleaved;  // channels are adjacent in x, y and mask
  int64_t samples, channels, size;
  int64_t row;  // if not 0, a plane is rows of this length, and the step of x and y is from row to row
  View x, y, mask, scale;
  bool relu;  // whether the layer's input is relu(x + residual). Such a job has no rows or padding.
  const void* residual;  // if any, it lies as x does
  View gate;  // with a ReLU: gets the mask's bits, and those of the input's zeros. It may be the mask.
  // Only for a CPU. A job with an epilogue has a gate that is not the mask, and no `relu`, rows or padding.
  Epilogue epilogue;
  void* passed;             // for Epilogue::kGate; it lies as y does
  const uint32_t* padding;  // if any: a plane's bits for each sample. Such a job is not interleaved.
  const int64_t* counts;    // with padding, when dropping: the real elements in a sample's planes

  SD_INLINE int64_t count(int64_t sample) const { return counts ? counts[sample] : size; }

  // The residual's element that goes with one of x's, or null.
  template <class T> SD_INLINE const T* residual_of(const T* element) const {
    return residual ? static_cast<const T*>(residual) + (element - static_cast<const T*>(x.data)) : nullptr;
  }

  // The element of `passed` that goes with one of y's, or null.
  template <class T> SD_INLINE T* passed_of(T* element) const {
    return passed ? static_cast<T*>(passed) + (element - static_cast<T*>(y.data)) : nullptr;
  }
};

constexpr int kMostShifts = 8;

// One step of dilation, as in structdrop/_core/geometry.py. The margin and the shifts are in bits.
struct Pass {
  int64_t period, margin;
  int count;
  int64_t shifts[kMostShifts];
};

struct Method {
  const uint64_t* key;
  Chance seed_rate;      // with padding, one for each sample
  int64_t first_plane;   // the number, among the draws, of the job's first plane
  int64_t first_sample;  // and of its first sample
  bool salient, fraction, bounded;
  bool independent_planes, elementwise;  // as in structdrop/_core/spec.py and geometry.py
  double max_saliency;                   // infinity unless bounded
  Rescale rescale;
  Share share;

  SD_INLINE bool shared() const { return share != Share::kNone; }
  // Padded samples that share a mask each have their own, made from the same draws.
  SD_INLINE int64_t draws_for(int64_t plane) const {
    return share == Share::kBatch ? 0 : first_plane + plane;
  }
};

// How far a block runs from its seed, on one axis.
struct Reach {
  int64_t before, after;
};

struct PaddingJob {
  Executor executor;
  int64_t samples, tokens, row;
  bool square;  // whether columns are tokens, as rows are
  Reach reaches[2];
  double row_cover;  // the cover along a row, unless square
  bool fraction;
  Chance p;
  const bool* real;  // (N, T)
  uint32_t* padding;
  int64_t* counts;
  double* seed_rates;
};

// ProbDropBlock's causal forms. A plane is `rows` rows of `row` adjacent elements.
// For `drop_rows`, `at(n, c, t)` of all four views leads to row t, which has words and a scale of its own.
// For `drop_signals` a row is one element: a plane's elements are adjacent, as are the bits of its mask, all
// share one scale, and x is never y.
struct CausalJob {
  Executor executor;
  Dtype dtype;
  int64_t samples, channels, rows, row;
  bool attention;  // whether a row's elements are keys, which may be hidden or padding
  View x, y, mask, scale;
  int64_t later_rows;  // for signals: how many rows a block reaches after its seed's
  int run;             // for rows: how many of them share their draws
  Reach along_row;
  const bool* real;         // (N, rows), or null
  const uint32_t* padding;  // with `real`, for attention and signals: each sample's tokens that are not

  SD_INLINE bool is_real(int64_t sample, int64_t token) const { return !real || real[sample * rows + token]; }
};

// Attention Dropout's input and output. Their channels are adjacent.
struct TokenJob {
  Executor executor;
  Dtype dtype;
  int64_t samples, tokens, channels;
  View x, y;
};

// `dots`, if any, gets each token's product with that of `other`, whose type is the wide one if `wide`.
struct DotProducts {
  View other;
  bool wide;
  void* dots;
};

// The arguments of Attention Dropout's Gumbel top-k sampling. The arrays are (N, T), and `real` may be null.
struct TokenSampling {
  const void* scores;
  const bool* real;
  int64_t prefix;
  const uint64_t* key;
  Chance p;
  bool* dropped;
  void* logits;
};

// Each backend defines these, as structdrop/_backends/interface.py describes them. With no y, `drop` stops
// at the mask. A function that needs a workspace and is given none does nothing but return its size in bytes.
// Otherwise it returns 0.
int64_t drop(const Job& job, const Method& method, const std::vector<Pass>& passes, void* workspace);
void apply_mask(const Job& job);
int64_t drop_rows(const CausalJob& job, const Method& method, const std::vector<Pass>& passes,
                  void* workspace);
void drop_signals(const CausalJob& job, const Method& method);
void find_padding(const PaddingJob& job);
void copy_tokens(const TokenJob& job, const DotProducts& products, const bool* dropped);
void choose_tokens(const TokenJob& job, const TokenSampling& sampling);

// The same job with one sample of N * C channels, where strides allow, so that strips of planes stay full.
inline Job merge_samples(Job job) {
  View* views[] = {&job.x, &job.y, &job.mask, &job.scale, &job.gate};
  if (job.interleaved || job.row || job.padding) return job;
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
  job.row = 0;
  job.relu = false;
  job.x = job.y = job.gate = View{};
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
