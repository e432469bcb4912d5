// A thread's place in its block's tile, and the tile's way into shared memory and out again.
#pragma once

#include "tiling.h"

namespace structdrop {

SD_DEVICE float widen(float x) { return x; }
SD_DEVICE double widen(double x) { return x; }
SD_DEVICE void narrow(float x, float& to) { to = x; }
SD_DEVICE void narrow(double x, double& to) { to = x; }

SD_DEVICE int64_t thread_in_grid() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

template <class V> SD_DEVICE V sum_over_warp(V value) {
  for (int distance = 1; distance < kWarp; distance *= 2) value += __shfl_xor_sync(~0u, value, distance);
  return value;
}

struct alignas(kAccess) Bytes16 {
  uint32_t words[4];
};

// With kRelu, what it loads is relu(x + residual).
template <class T, bool kWholeGroups, bool kRelu = false> class Tile {
 public:
  using W = Wide<T>;

  SD_DEVICE Tile(const Job& job, const Tiling& tiling) : job_(job), tiling_(tiling) {
    const uint32_t strip = blockIdx.x / static_cast<uint32_t>(tiling.spans);
    span = blockIdx.x - strip * static_cast<uint32_t>(tiling.spans);
    sample = strip / static_cast<uint32_t>(tiling.strips);
    first_channel_ = (strip - sample * tiling.strips) << tiling.planes_log2;
    first = int64_t{span} * tiling.span;
    size = static_cast<int>(job.size - first < tiling.span ? job.size - first : tiling.span);
    planes_ = static_cast<int>(job.channels - first_channel_ < tiling.planes() ? job.channels - first_channel_
                                                                               : tiling.planes());

    // A warp spreads along a plane if groups are vectors. Otherwise that would make it wait on the same
    // banks of shared memory, so it spreads across planes.
    const int thread = threadIdx.x;
    lane = kWholeGroups ? thread >> tiling.team_log2 : thread & (tiling.planes() - 1);
    member = kWholeGroups ? thread & (tiling.team() - 1) : thread >> tiling.planes_log2;
    live = lane < planes_;
    channel = first_channel_ + lane;

    const int misalignment =
        job.interleaved || job.row ? 0 : reinterpret_cast<uintptr_t>(corner(job.x)) % kAccess;
    shared_ = reinterpret_cast<T*>(shared_memory() + misalignment);
    plane_ = shared_ + lane * (job.interleaved ? 1 : tiling.span);
    step_ = job.interleaved ? tiling.planes() : 1;
    padding_ = !kRelu && job.padding ? job.padding + sample * words_in(job.size) + (first >> 5) : nullptr;
  }

  SD_DEVICE int64_t plane() const { return sample * job_.channels + channel; }

  // The padding of one word of the tile, and of one group.
  SD_DEVICE uint32_t padding(int word) const { return padding_ ? padding_[word] : 0; }
  SD_DEVICE uint32_t padding_of_group(int group) const {
    return padding_ ? reinterpret_cast<const uint8_t*>(padding_)[group] : 0;
  }

  // Calls body(i) for this thread's own among `count` things of its plane.
  template <class Body> SD_DEVICE void for_own(int count, Body body) const {
    if (live)
      for (int i = member; i < count; i += tiling_.team()) body(i);
  }

  SD_DEVICE int groups() const { return (size + kGroup - 1) >> 3; }

  // A bit for each element of a group that lies within the plane.
  SD_DEVICE uint32_t within(int group) const {
    const int left = size - group * kGroup;
    return kWholeGroups ? 0xFF : (1u << (left < kGroup ? left : kGroup)) - 1;
  }

  SD_DEVICE void load() const {
    if constexpr (kRelu) return load_rectified();
    for_each_piece(
        corner(job_.x), job_.x.step, [](T* shared, const T* global) { start_copy(shared, global); },
        [](T* shared, const T* global) { *shared = *global; });
    finish_copies();
    __syncthreads();
  }

  SD_DEVICE void store() const {
    __syncthreads();
    for_each_piece(
        corner(job_.y), job_.y.step,
        [](const T* shared, T* global) {
          *reinterpret_cast<Bytes16*>(global) = *reinterpret_cast<const Bytes16*>(shared);
        },
        [](const T* shared, T* global) { *global = *shared; });
  }

  // Zeros stand past the plane's end.
  SD_DEVICE void read(int group, W (&x)[kGroup]) const {
    if (kWholeGroups) {
      const Group raw = reinterpret_cast<const Group*>(plane_)[group];
      for (int k = 0; k < kGroup; ++k) x[k] = widen(raw.elements[k]);
    } else {
      for (int k = 0; k < kGroup; ++k) x[k] = 0;
      for_each_element(group, [&](int k, const T& element) { x[k] = widen(element); });
    }
  }

  SD_DEVICE void write(int group, const W (&y)[kGroup]) const {
    if (kWholeGroups) {
      Group raw;
      for (int k = 0; k < kGroup; ++k) narrow(y[k], raw.elements[k]);
      reinterpret_cast<Group*>(plane_)[group] = raw;
    } else {
      for_each_element(group, [&](int k, T& element) { narrow(y[k], element); });
    }
  }

  // The sum over a plane's team, in a fixed order. The whole block calls it, with a barrier between calls.
  template <class V> SD_DEVICE V sum(V value) const {
    const int near = kWholeGroups ? 1 : tiling_.planes(), far = kWholeGroups ? tiling_.team() : kWarp;
    int summed_log2 = 0;
    for (int distance = near; distance < far && distance < kWarp; distance *= 2, ++summed_log2)
      value += __shfl_xor_sync(~0u, value, distance);
    const int parts = tiling_.team() >> summed_log2;
    if (parts == 1) return value;
    V* sums = reinterpret_cast<V*>(shared_memory() + tiling_.sums_offset) + lane;
    if ((member & ((1 << summed_log2) - 1)) == 0) sums[member >> summed_log2 << tiling_.planes_log2] = value;
    __syncthreads();
    value = 0;
    for (int part = 0; part < parts; ++part) value += sums[part << tiling_.planes_log2];
    return value;
  }

  int64_t sample, channel, first;  // `first` is the element of a plane at which the tile begins
  int span, size;                  // the tile's number within a plane, and its length
  int lane, member;                // the thread's plane within the strip, and its place in that plane's team
  bool live;                       // whether that plane exists

 private:
  struct alignas(kAccess) Group {
    T elements[kGroup];
  };
  static constexpr int kVector = kAccess / sizeof(T);

  struct alignas(kAccess) Vector {
    T elements[kVector];
  };

  // The sum is rounded as torch's is. NaN stays NaN.
  static SD_DEVICE T rectified(T x, const T* residual) {
    const W sum = residual ? widen(x) + widen(*residual) : widen(x);
    narrow(sum < 0 ? 0 : sum, x);
    return x;
  }

  // relu(x + residual) must pass through registers, so it is no asynchronous copy.
  SD_DEVICE void load_rectified() const {
    const auto one = [&](T* shared, const T* x) { *shared = rectified(*x, job_.residual_of(x)); };
    const auto vector = [&](T* shared, const T* x) {
      const T* residual = job_.residual_of(x);
      Vector values = *reinterpret_cast<const Vector*>(x);
      if (residual && reinterpret_cast<uintptr_t>(residual) % kAccess == 0) {
        const Vector others = *reinterpret_cast<const Vector*>(residual);
        for (int k = 0; k < kVector; ++k)
          values.elements[k] = rectified(values.elements[k], &others.elements[k]);
      } else {
        for (int k = 0; k < kVector; ++k)
          values.elements[k] = rectified(values.elements[k], residual ? residual + k : nullptr);
      }
      *reinterpret_cast<Vector*>(shared) = values;
    };
    for_each_piece(corner(job_.x), job_.x.step, vector, one);
    __syncthreads();
  }

  // By rows, the start of the plane.
  SD_DEVICE T* corner(const View& view) const {
    return view.at<T>(sample, first_channel_, job_.row ? 0 : first);
  }

  template <class Body> SD_DEVICE void for_each_element(int group, Body body) const {
    T* elements = plane_ + group * kGroup * step_;
    const int count = size - group * kGroup;
    if (count >= kGroup) {
      for (int k = 0; k < kGroup; ++k) body(k, elements[k * step_]);
    } else {
      for (int k = 0; k < kGroup - 1; ++k)
        if (k < count) body(k, elements[k * step_]);
    }
  }

  // Pairs the tile's places in shared and global memory, as 16-byte vectors where both are aligned.
  template <class MoveVector, class MoveOne>
  SD_DEVICE void for_each_piece(T* global, int64_t step, MoveVector vector, MoveOne scalar) const {
    const uintptr_t address = reinterpret_cast<uintptr_t>(global);
    if (job_.interleaved) {
      const bool aligned = (address | (step | planes_ | tiling_.planes()) * sizeof(T)) % kAccess == 0;
      aligned ? for_each_interleaved<kVector>(global, step, vector)
              : for_each_interleaved<1>(global, step, scalar);
      return;
    }
    if (!kRelu && job_.row) {
      const bool aligned = (address | (step | job_.row) * sizeof(T)) % kAccess == 0;
      aligned ? for_each_by_rows<kVector>(global, step, vector) : for_each_by_rows<1>(global, step, scalar);
      return;
    }
    const int length = planes_ * size, threads = blockDim.x;
    const int to_boundary = static_cast<int>(-address % kAccess / sizeof(T));
    const bool alike = (address ^ reinterpret_cast<uintptr_t>(shared_)) % kAccess == 0;
    const int head = alike && to_boundary < length ? to_boundary : length;
    const int tail = head + (length - head) / kVector * kVector;
    for (int i = head + threadIdx.x * kVector; i < tail; i += threads * kVector)
      vector(shared_ + i, global + i);
    for (int i = threadIdx.x; i < head; i += threads) scalar(shared_ + i, global + i);
    for (int i = tail + threadIdx.x; i < length; i += threads) scalar(shared_ + i, global + i);
  }

  template <int kWidth, class Move>
  SD_DEVICE void for_each_interleaved(T* global, int64_t step, Move move) const {
    const int start = threadIdx.x * kWidth, column = start & (tiling_.planes() - 1);
    const int rows_at_once = tiling_.team() * kWidth;
    if (column >= planes_) return;
    for (int row = start >> tiling_.planes_log2; row < size; row += rows_at_once)
      move(shared_ + (row << tiling_.planes_log2) + column, global + row * step + column);
  }

  // Such a tile has one plane, since a plane's rows do not lie end to end.
  template <int kWidth, class Move>
  SD_DEVICE void for_each_by_rows(T* global, int64_t step, Move move) const {
    const int64_t row = first ? first / job_.row : 0;
    const uint32_t column = static_cast<uint32_t>(first - row * job_.row),
                   length = static_cast<uint32_t>(job_.row);
    global += row * step + column;
    for (int i = threadIdx.x * kWidth; i < size; i += blockDim.x * kWidth)
      move(shared_ + i, global + i + (column + i) / length * (step - length));
  }

  const Job& job_;
  const Tiling& tiling_;
  int64_t first_channel_;
  int planes_, step_;
  T *shared_, *plane_;
  const uint32_t* padding_;
};

}  // namespace structdrop
