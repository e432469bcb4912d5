// The threads that work on one row of the per-token form: how they load it, store it and exchange its bits.
#pragma once

#include <cstring>

#include "elements.cuh"
#include "row_plan.h"

namespace structdrop {

// A round is the kVectors * team vectors that a team holds at once. Adjacent threads hold adjacent ones.
template <class T, int kVectors, RowKind kKind> class RowTeam {
 public:
  static constexpr bool kLong = kKind == RowKind::kLong, kPlain = kKind == RowKind::kPlain;
  using Index = std::conditional_t<kLong, int64_t, int>;
  static constexpr int kWidth = kAccess / sizeof(T);
  using Vector = Packed<T, kWidth>;

  // One thread's part of a round.
  struct Held {
    Vector vectors[kVectors];
  };

  SD_DEVICE RowTeam(const RowPlan& plan, uint32_t* workspace)
      : member(threadIdx.x & plan.member_bits),
        number(blockIdx.x * plan.teams + (threadIdx.x >> plan.team_log2)),
        plan_(plan),
        strings_((kLong ? workspace : reinterpret_cast<uint32_t*>(shared_memory() + plan.strings_offset)) +
                 static_cast<Index>(kLong ? blockIdx.x : threadIdx.x >> plan.team_log2) * kRowStrings *
                     static_cast<Index>(plan.string_words)) {}

  // Calls body(start) with the first element of each round.
  template <class Body> SD_DEVICE void for_rounds(Index row, Body body) const {
    if constexpr (kLong) {
#pragma unroll 1
      for (Index start = 0; start < row; start += kVectors * plan_.team * kWidth) body(start);
    } else {
      body(0);
    }
  }

  // Calls body(k, first) for each of this thread's vectors in a round, with its first element.
  template <class Body> SD_DEVICE void for_vectors(Index start, Body body) const {
#pragma unroll
    for (int k = 0; k < kVectors; ++k) body(k, start + (k * plan_.team + member) * kWidth);
  }

  // Calls body(word) for this thread's own among a row's words of mask.
  template <class Body> SD_DEVICE void for_words(Index words, Body body) const {
#pragma unroll 1
    for (Index word = member; word < words; word += plan_.team) {
      body(word);
      if (!kLong) break;  // a round has fewer words than the team has threads
    }
  }

  // Zeros stand for the elements from `size` on.
  SD_DEVICE Held load(const T* row, Index start, Index size) const {
    Held held{};
    if (kPlain || plan_.by_vectors) {
      for_vectors(start, [&](int k, Index first) {
        if (first < size) held.vectors[k] = *reinterpret_cast<const Vector*>(row + first);
      });
    } else {
      for_vectors(start, [&](int k, Index first) {
        T elements[kWidth];
        for (int j = 0; j < kWidth; ++j) elements[j] = first + j < size ? row[first + j] : T{};
        memcpy(&held.vectors[k], elements, sizeof elements);
      });
    }
    return held;
  }

  // The whole warp calls it.
  SD_DEVICE void store(T* row, Index start, Index size, const Held& held) const {
    if (kPlain || plan_.by_vectors) {
      for_vectors(start, [&](int k, Index first) {
        if (first < size) *reinterpret_cast<Vector*>(row + first) = held.vectors[k];
      });
      return;
    }
    // Single elements pass through shared memory, so that adjacent threads store adjacent ones.
    const int lanes = lesser(plan_.team, kWarp), lane = member & (lanes - 1);
    Vector* const staged =
        reinterpret_cast<Vector*>(shared_memory() + kRowSums * kRowSumBytes) + (threadIdx.x - lane);
    for_vectors(start, [&](int k, Index first) {
      staged[lane] = held.vectors[k];
      __syncwarp();
      first -= lane * kWidth;
      for (int j = 0, i = lane; j < kWidth; ++j, i += lanes)
        if (first + i < size) row[first + i] = reinterpret_cast<const T*>(staged)[i];
      __syncwarp();
    });
  }

  SD_DEVICE uint32_t* string(RowString which) const {
    return strings_ + which * static_cast<Index>(plan_.string_words);
  }

  // The bits of the vector that begins at `first`. Those above them may hold anything.
  static SD_DEVICE uint32_t bits_at(const uint32_t* string, Index first) {
    return reinterpret_cast<const uint8_t*>(string)[first >> 3] >> in_group(first);
  }

  // The whole warp calls it. Threads that share a group join their bits.
  SD_DEVICE void set_bits(RowString which, Index first, uint32_t bits) const {
    bits <<= in_group(first);
    for (int distance = 1; distance < kGroup / kWidth; distance *= 2)
      bits |= __shfl_xor_sync(~0u, bits, distance);
    if (in_group(first) == 0) reinterpret_cast<uint8_t*>(string(which))[first >> 3] = bits;
  }

  // Where a vector begins within its group.
  static SD_DEVICE int in_group(Index first) { return first & (kGroup - kWidth); }

  // Makes what each thread has written visible to its team. The whole warp or team calls it.
  SD_DEVICE void sync() const { plan_.team > kWarp ? __syncthreads() : __syncwarp(); }

  // The sum over the team, in a fixed order. It is called as `sync` is, and has that effect too.
  template <class V> SD_DEVICE V sum(RowSum which, V value) const {
    if (plan_.team < kWarp) {
#pragma unroll
      for (int distance = 1; distance < kWarp / 2 && distance < plan_.team; distance *= 2)
        value += __shfl_xor_sync(~0u, value, distance);
    } else {
      value = sum_over_warp(value);
    }
    if (plan_.team <= kWarp) return __syncwarp(), value;
    V* const of_warps = reinterpret_cast<V*>(shared_memory() + which * kRowSumBytes);
    const int lane = threadIdx.x % kWarp;
    if (lane == 0) of_warps[threadIdx.x / kWarp] = value;
    __syncthreads();
    return sum_over_warp(lane * kWarp < plan_.team ? of_warps[lane] : 0);
  }

  const int member;       // the thread's place in its team
  const uint32_t number;  // of the team, in the grid

 private:
  const RowPlan& plan_;
  uint32_t* const strings_;
};

}  // namespace structdrop
