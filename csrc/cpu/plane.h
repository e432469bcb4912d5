// One plane of the input, read a vector at a time. `i` counts its elements in row-major order.
#pragma once

#include "../geometry.h"
#include "simd.h"

namespace structdrop {

template <class Element> class FlatPlane {
 public:
  using T = Element;
  static constexpr bool kPadded = false, kStrided = false;

  FlatPlane(const Job&, const View& view, int64_t sample, int64_t channel)
      : first_(view.at<T>(sample, channel)) {}

  SD_INLINE Vector<Wide<T>> read(int64_t i, int count) const { return load(first_ + i, count); }
  SD_INLINE uint32_t padding(int64_t) const { return 0; }

 private:
  const T* const first_;
};

// One of several interleaved planes.
template <class Element> class StridedPlane {
 public:
  using T = Element;
  static constexpr bool kPadded = false, kStrided = true;

  StridedPlane(const Job&, const View& view, int64_t sample, int64_t channel)
      : first_(view.at<T>(sample, channel)), step_(view.step) {}

  SD_INLINE Vector<Wide<T>> read(int64_t i, int count) const {
    Vector<std::decay_t<decltype(*bits_of(first_))>> raw{};
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes; ++lane)
      if (lane < count) raw[lane] = *bits_of(first_ + (i + lane) * step_);
    return widen(raw, T{});
  }
  SD_INLINE uint32_t padding(int64_t) const { return 0; }

 private:
  const T* const first_;
  const int64_t step_;
};

// Its rows may lie apart, and it may be padded.
template <class Element> class SequencePlane {
 public:
  using T = Element;
  static constexpr bool kPadded = true, kStrided = false;

  SequencePlane(const Job& job, const View& view, int64_t sample, int64_t channel)
      : first_(view.at<T>(sample, channel)),
        row_(job.row ? job.row : job.size),
        gap_(job.row ? view.step - job.row : 0),
        reciprocal_(UINT64_MAX / row_),
        padding_(job.padding ? job.padding + sample * words_in(job.size) : nullptr) {}

  SD_INLINE Vector<Wide<T>> read(int64_t i, int count) const {
    if (is_one_run(i, count)) return load(at(i), count);
    T gathered[kLanes];
    gather(i, count, gathered);
    return load(gathered, count);
  }

  // A bit for each element from `i` to the end of its word.
  SD_INLINE uint32_t padding(uint64_t i) const { return padding_ ? padding_[i / kWord] >> i % kWord : 0; }

 private:
  // i / row_, by one multiplication.
  SD_INLINE int64_t row_of(uint64_t i) const { return static_cast<__uint128_t>(i + 1) * reciprocal_ >> 64; }
  SD_INLINE const T* at(int64_t i) const { return first_ + i + row_of(i) * gap_; }
  SD_INLINE int64_t left_in_row(int64_t i) const { return (row_of(i) + 1) * row_ - i; }
  SD_INLINE bool is_one_run(int64_t i, int count) const {
    return __builtin_expect(count <= left_in_row(i), 1);
  }

  __attribute__((noinline)) void gather(int64_t i, int count, T* to) const {
    for (int64_t done = 0, run; done < count; done += run) {
      run = std::min(left_in_row(i + done), count - done);
      std::memcpy(to + done, at(i + done), run * sizeof(T));
    }
  }

  const T* const first_;
  const int64_t row_, gap_;
  const uint64_t reciprocal_;
  const uint32_t* const padding_;
};

}  // namespace structdrop
