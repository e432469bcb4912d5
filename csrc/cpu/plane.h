// A span of one plane of the input, read a vector at a time. `i` counts its elements in row-major order.
#pragma once

#include "../geometry.h"
#include "simd.h"

namespace structdrop {

// Some elements of one plane. The first of them begins a word of mask.
struct Span {
  int64_t sample, channel, first, size;
};

template <class Element> class FlatPlane {
 public:
  using T = Element;
  static constexpr bool kPadded = false, kStrided = false;

  FlatPlane(const Job&, const View& view, Span span, T*)
      : first_(view.at<T>(span.sample, span.channel) + span.first) {}

  SD_INLINE Vector<Wide<T>> read(int64_t i, int count) const { return load(first_ + i, count); }

 private:
  const T* const first_;
};

// One of several interleaved planes.
template <class Element> class StridedPlane {
 public:
  using T = Element;
  static constexpr bool kPadded = false, kStrided = true;

  StridedPlane(const Job&, const View& view, Span span, T*)
      : first_(view.at<T>(span.sample, span.channel, span.first)), step_(view.step) {}

  SD_INLINE Vector<Wide<T>> read(int64_t i, int count) const {
    Vector<std::decay_t<decltype(*bits_of(first_))>> raw{};
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes; ++lane)
      if (lane < count) raw[lane] = *bits_of(first_ + (i + lane) * step_);
    return widen(raw, T{});
  }

 private:
  const T* const first_;
  const int64_t step_;
};

// It may be padded, and its rows may lie apart. Then they are first copied together, into `spare`.
template <class Element> class SequencePlane {
 public:
  using T = Element;
  static constexpr bool kPadded = true, kStrided = false;

  SD_INLINE SequencePlane(const Job& job, const View& view, Span span, T* spare)
      : first_(job.row ? gather(view, job.row, span, spare)
                       : view.at<T>(span.sample, span.channel) + span.first) {}

  SD_INLINE Vector<Wide<T>> read(int64_t i, int count) const { return load(first_ + i, count); }

 private:
  SD_STEP static const T* gather(const View& view, int64_t row, Span span, T* to) {
    constexpr int64_t kLine = 64 / sizeof(T);
    const int64_t step = view.step, ahead = (span.size / row + 1) * step;
    const T* from = view.at<T>(span.sample, span.channel, span.first / row);
    for (int64_t done = 0, column = span.first % row; done < span.size; from += step, column = 0) {
      const int64_t end = std::min(row, column + span.size - done);
      for (; column + kLine <= end; column += kLine, done += kLine) {
        std::memcpy(to + done, from + column, kLine * sizeof(T));
        __builtin_prefetch(from + column + ahead, 0, 2);  // the plane's next span
      }
      if (column < end) std::memcpy(to + done, from + column, (end - column) * sizeof(T));
      done += end - column;
    }
    return to;
  }

  const T* const first_;
};

}  // namespace structdrop
