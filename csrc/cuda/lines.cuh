// How a block of threads holds and works on lines, for the causal form of "NCL".
//
// A line is a piece of a signal. The block copies some lines to shared memory, where each begins a word of
// mask however it lay in global memory. A team of adjacent threads works on each line, and a thread takes a
// whole word's elements at a time.
#pragma once

#include "slots.cuh"

namespace structdrop {

// Shared memory begins with a number for each warp, by which a team's warps add up.
constexpr int kScanBytes = 512 / kWarp * sizeof(double);

// The host works these out.
struct LineTiling {
  int lines, team_log2;  // in a block, and the threads for each
  int pitch;             // bytes from a line's slots to the next one's
  bool by_vectors;       // whether copies take 16 bytes at a time, or one element
  int copiers_log2;      // the threads that copy a line together

  int threads() const { return lines << team_log2; }
  int bytes() const { return lines * pitch; }
};

// For lines of `length` elements, of which a block could use `most_lines`.
template <class T> LineTiling tile_lines(int length, int64_t most_lines, int team_log2, bool by_vectors) {
  const int threads_log2 = std::clamp(ceil_log2(most_lines) + team_log2, 5, ceil_log2(SD_THREADS));
  LineTiling tiling{1 << std::max(threads_log2 - team_log2, 0), team_log2};
  // Eight threads access shared memory at once. If they are of several lines, this keeps their banks apart.
  int accesses = words_in(length) * sizeof(Slot<T>) / kAccess;
  const int team = 1 << team_log2;
  while (team < 8 && accesses % (2 * team) != team) ++accesses;
  tiling.pitch = accesses * kAccess;
  tiling.by_vectors = by_vectors;
  const int copies = by_vectors ? length * sizeof(T) / kAccess : length;
  tiling.copiers_log2 = std::min(ceil_log2(copies), ceil_log2(tiling.threads()));
  return tiling;
}

// What the threads before one in its team give, and what the whole team does.
template <class V> struct Scan {
  V before, total;
};

template <class T> class Lines {
 public:
  SD_DEVICE Lines(const LineTiling& tiling, char* memory)
      : team(1 << tiling.team_log2),
        line(threadIdx.x >> tiling.team_log2),
        member(threadIdx.x & (team - 1)),
        slots(reinterpret_cast<Slot<T>*>(memory + line * tiling.pitch)),
        tiling_(tiling),
        memory_(memory) {}

  // Fills the first `count` lines from x, where they are `stride` apart. Zeros complete a line's last group.
  SD_DEVICE void load(T* x, int64_t stride, int count, int length) const {
    __syncthreads();
    walk(x, stride, count, length, CopyIn<4>{});
#pragma unroll 1
    for (int i = length + member; i < ((length + kGroup - 1) & -kGroup); i += team) *element(slots, i) = T{};
    finish_copies();
    __syncthreads();
  }

  // Writes the first `count` lines to y.
  SD_DEVICE void store(T* y, int64_t stride, int count, int length) const {
    __syncthreads();
    walk(y, stride, count, length, CopyOut{});
  }

  // Joins the team's values, in a fixed order. Joining 0 must change nothing. The whole block calls it.
  template <class V, class Join> SD_DEVICE Scan<V> scan(V value, Join join) const {
    Scan<V> scan{0, value};
#pragma unroll 1
    for (int distance = 1; distance < team && distance < kWarp; distance *= 2) {
      const V other = __shfl_xor_sync(~0u, scan.total, distance);
      if (member & distance) scan.before = join(other, scan.before);
      scan.total = join(other, scan.total);
    }
    if (team <= kWarp) return scan;
    V* const of_warps = reinterpret_cast<V*>(shared_memory()) + (threadIdx.x - member) / kWarp;
    __syncthreads();
    if (member % kWarp == 0) of_warps[member / kWarp] = scan.total;
    __syncthreads();
    scan.total = 0;
#pragma unroll 1
    for (int warp = 0; warp < team / kWarp; ++warp) {
      if (warp == member / kWarp) scan.before = join(scan.total, scan.before);
      scan.total = join(scan.total, of_warps[warp]);
    }
    return scan;
  }

  template <class V> SD_DEVICE Scan<V> sum(V value) const {
    return scan(value, [](V a, V b) { return a + b; });
  }

  const int team, line, member;  // the team's size and line, and the thread's place in it
  Slot<T>* const slots;          // of that line

 private:
  static SD_DEVICE T* element(Slot<T>* slots, int i) {
    return reinterpret_cast<T*>(slots[i >> 5].groups) + (i & (kWord - 1));
  }

  // Gives a thread its share of the first `count` lines, as the walks of copies.cuh do for a tile.
  template <class Visit>
  SD_DEVICE void walk(T* tensor, int64_t stride, int count, int length, Visit visit) const {
    tiling_.by_vectors ? walk_by<kAccess / sizeof(T)>(tensor, stride, count, length, visit)
                       : walk_by<1>(tensor, stride, count, length, visit);
  }

  template <int kWidth, class Visit>
  SD_DEVICE void walk_by(T* tensor, int64_t stride, int count, int length, Visit visit) const {
    const int copiers = 1 << tiling_.copiers_log2, at_once = blockDim.x >> tiling_.copiers_log2;
    // In bytes, so that each address takes one product.
    const int64_t global_pitch = held(stride * sizeof(T));
    const int first = threadIdx.x >> tiling_.copiers_log2;
#pragma unroll 1
    for (int i = (threadIdx.x & (copiers - 1)) * kWidth; i < length; i += copiers * kWidth) {
      char* const here = reinterpret_cast<char*>(element(reinterpret_cast<Slot<T>*>(memory_), i));
      char* const there = reinterpret_cast<char*>(tensor + i);
      visit(first, count, at_once, [&](int line) {
        return CopyPointers<T, kWidth>(
            reinterpret_cast<T*>(here + line * tiling_.pitch),
            reinterpret_cast<T*>(there + static_cast<uint32_t>(line) * global_pitch));
      });
    }
  }

  const LineTiling& tiling_;
  char* const memory_;
};

}  // namespace structdrop
