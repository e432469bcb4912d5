// Where a block's tile lies in the job, and which of its planes a thread works on.
#pragma once

#include "tiling.h"

namespace structdrop {

SD_DEVICE int64_t thread_in_grid() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

template <class V> SD_DEVICE V sum_over_warp(V value) {
  for (int distance = 1; distance < kWarp; distance *= 2) value += __shfl_xor_sync(~0u, value, distance);
  return value;
}

// A team's part of a mask in global memory.
struct MaskWords {
  uint32_t* first;
  int64_t step;

  SD_DEVICE uint32_t& operator[](uint32_t word) const { return first[word * step]; }
};

// The same in shared memory, where a group's bits can be had as a byte.
struct Bits {
  uint32_t* words;

  SD_DEVICE uint32_t& operator[](int word) const { return words[word]; }
  SD_DEVICE uint8_t& byte(int group) const { return reinterpret_cast<uint8_t*>(words)[group]; }
};

// Whether tiles hold whole planes. A kernel that knows so spends nothing on finding its span.
enum class Extent { kWholePlanes, kPieces };

// The threads that work on one plane of a tile. They are adjacent if kAlong. Otherwise a warp spreads across
// planes, which keeps accesses of less than a group out of each other's banks of shared memory.
template <bool kAlong> class Team {
 public:
  static constexpr bool kMayBePadded = true;  // a tile may know better

  SD_DEVICE Team(const Job& job, const Tiling& tiling, Extent extent) : job(job), tiling(tiling) {
    const bool whole = extent == Extent::kWholePlanes;
    const int block = blockIdx.x, strips_before = whole ? block : tiling.spans.quotient(block);
    span = whole ? 0 : block % tiling.spans;
    first = uint64_t{span} * static_cast<uint32_t>(tiling.span);
    size = whole || span + 1 < static_cast<uint32_t>(tiling.spans.value) ? tiling.span : tiling.last_span;
    sample = tiling.strips.quotient(strips_before);
    const int strip = strips_before % tiling.strips;
    first_channel = uint64_t{static_cast<uint32_t>(strip)} * static_cast<uint32_t>(tiling.planes);
    planes = strip + 1 < tiling.strips.value ? tiling.planes : tiling.last_planes;

    const int thread = threadIdx.x;
    lane = kAlong ? thread >> tiling.team_log2 : thread & (tiling.planes - 1);
    member = kAlong ? thread & (tiling.team - 1) : thread >> tiling.planes_log2;
    live = lane < planes;
    channel = first_channel | static_cast<uint32_t>(lane);
    own = live ? member : INT_MAX / 2;
  }

  SD_DEVICE int64_t plane() const { return sample * job.channels + channel; }
  SD_DEVICE bool leads() const { return own == 0; }

  // Calls body(i) for this thread's own among `count` things of its plane. Returns its first past those.
  template <class Body> SD_DEVICE int for_own(int count, Body body) const {
    int i = own;
#pragma unroll 1
    for (; i < count; i += tiling.team) body(i);
    return i;
  }

  // The tile's part of the plane's mask, in global memory.
  SD_DEVICE MaskWords words_of(const View& mask) const {
    const int64_t step = kAlong ? 1 : mask.step;
    return {mask.at<uint32_t>(sample, channel) + (first >> 5) * step, step};
  }

  // The same in one of the two buffers of shared memory.
  SD_DEVICE Bits bits_at(int offset) const {
    return {shared_at<uint32_t>(shared_address(offset + 4 * lane * tiling.plane_words))};
  }

  // The bits of one of the tile's words that lie within the plane.
  SD_DEVICE uint32_t within(int word) const { return shift_in(~0u, 0, size - word * kWord); }

  // The sum over the team, in a fixed order. The whole block calls it, with a barrier between calls.
  template <class V> SD_DEVICE V sum(V value) const {
    if (tiling.team_log2 == 0) return value;
    const int near = kAlong ? 1 : tiling.planes, far = kAlong ? tiling.team : kWarp;
    int summed_log2 = 0;
#pragma unroll 1
    for (int distance = near; distance < far && distance < kWarp; distance *= 2, ++summed_log2)
      value += __shfl_xor_sync(~0u, value, distance);
    const int parts = tiling.team >> summed_log2;
    if (parts == 1) return value;
    V* sums = reinterpret_cast<V*>(shared_memory() + tiling.sums_offset) + lane;
    if ((member & ((1 << summed_log2) - 1)) == 0) sums[member >> summed_log2 << tiling.planes_log2] = value;
    __syncthreads();
    value = 0;
#pragma unroll 1
    for (int part = 0; part < parts; part += 2)
      value += sums[part << tiling.planes_log2] + sums[(part + 1) << tiling.planes_log2];
    return value;
  }

  const Job& job;
  const Tiling& tiling;
  uint32_t sample, span;           // `span` is the tile's number within a plane
  int64_t first_channel, channel;  // of the strip, and of the team
  int64_t first;                   // the element of a plane at which the tile begins
  int planes, size;                // the tile's planes, and its length
  int lane, member;                // the team's plane within the strip, and the thread's place in the team
  bool live;                       // whether that plane exists
  int own;                         // `member` if it does, and otherwise past the end of any plane
};

}  // namespace structdrop
