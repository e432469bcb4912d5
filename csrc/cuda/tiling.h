// How a job is cut into tiles, one for each block of threads.
//
// A tile is a span of each plane of a strip. The block copies it to shared memory as it lies, 16 bytes
// at a time whatever the size of a plane. There, a team of threads works on each plane.
#pragma once

#include <algorithm>

#include "../geometry.h"
#include "../philox.h"

// What bench/test_settings.py varies. A thread's groups are at most 8, whose mask fills 64 bits.
#ifndef SD_THREADS
#define SD_THREADS 128
#endif
#ifndef SD_GROUPS_A_THREAD
#define SD_GROUPS_A_THREAD 8
#endif

namespace structdrop {

struct Tiling {
  int planes_log2, team_log2;
  int span;               // elements of each plane
  bool whole_groups;      // whether every group is contiguous and aligned, so that it moves as one vector
  int64_t strips, spans;  // in a sample, and in a plane
  // Shared memory holds x, then a partial sum for each warp and plane, then two buffers of mask words.
  int sums_offset, bits_offset, bytes;

  SD_INLINE int planes() const { return 1 << planes_log2; }
  SD_INLINE int team() const { return 1 << team_log2; }
  int threads() const { return planes() * team(); }
  int64_t blocks(const Job& job) const { return job.samples * strips * spans; }
};

constexpr int kWarp = 32;
constexpr int kAccess = 16;  // bytes

inline int ceil_log2(int64_t value) {
  int log2 = 0;
  while (int64_t{1} << log2 < value) ++log2;
  return log2;
}

template <class T> bool is_aligned(const View& view) {
  return (reinterpret_cast<uintptr_t>(view.data) | (view.sample | view.channel) * sizeof(T)) % kAccess == 0;
}

template <class T> class Tiler {
 public:
  static constexpr int kThreads = SD_THREADS, kGroupsAThread = SD_GROUPS_A_THREAD / (sizeof(T) == 8 ? 2 : 1);

  explicit Tiler(const Job& job) : job_(job) {}

  // Tiles that hold whole planes and their masks. They fit only if `bytes` is within the limit.
  Tiling whole_planes(int limit) const {
    const int size = static_cast<int>(std::min<int64_t>(job_.size, 8 * int64_t{limit}));  // no more could fit
    // Interleaved rows are a 32-byte sector wide at least, or half of one where nothing else fits.
    const int narrowest = job_.interleaved && job_.x.data ? ceil_log2(32 / sizeof(T)) : 0;
    const Tiling tiling = with_span(size, narrowest, true);
    return tiling.bytes <= limit || narrowest == 0 ? tiling : with_span(size, narrowest - 1, true);
  }

  // Tiles of at most kGroupsAThread groups a thread, or as many words for a kernel that sees only masks.
  Tiling pieces(int elements = kGroup) const {
    const int planes_log2 =
        job_.interleaved ? std::min(ceil_log2(job_.channels), ceil_log2(256 / sizeof(T))) : 0;
    const int span = kThreads * kGroupsAThread * elements >> planes_log2;
    return with_span(static_cast<int>(std::min<int64_t>(job_.size, span)), planes_log2, false, elements);
  }

 private:
  Tiling with_span(int span, int least_planes_log2, bool holds_masks, int elements = kGroup) const {
    Tiling tiling{};
    const int team_log2 = ceil_log2(divide_up(span, elements * kGroupsAThread));
    // A planar tile is copied as one run, so it has one plane unless they lie end to end.
    const bool one_run =
        !job_.x.data || (!job_.row && job_.x.channel == span && (!job_.y.data || job_.y.channel == span));
    const int most_planes_log2 =
        job_.interleaved || (one_run && span == job_.size) ? ceil_log2(job_.channels) : 0;
    tiling.planes_log2 =
        std::min(std::max(ceil_log2(kThreads) - team_log2, least_planes_log2), most_planes_log2);
    // Two blocks of 512 threads on a multiprocessor hide each other's waits, as one of 1,024 cannot.
    tiling.team_log2 = std::clamp(team_log2, std::max(5 - tiling.planes_log2, 0), 9 - tiling.planes_log2);
    tiling.span = span;
    tiling.whole_groups = !job_.interleaved && job_.size % kGroup == 0 && (job_.row || is_aligned<T>(job_.x));
    tiling.strips = divide_up<int64_t>(job_.channels, tiling.planes());
    tiling.spans = divide_up<int64_t>(job_.size, span);

    // x sits in shared memory as far past a 16-byte boundary as it does in global memory.
    const int x_bytes = job_.x.data ? tiling.planes() * span * static_cast<int>(sizeof(T)) + kAccess : 0;
    tiling.sums_offset = divide_up(x_bytes, kAccess) * kAccess;
    const int sums = tiling.planes() * std::min(tiling.team(), tiling.threads() / kWarp);
    tiling.bits_offset = tiling.sums_offset + sums * static_cast<int>(sizeof(Wide<T>));
    tiling.bytes = tiling.bits_offset + (holds_masks ? 2 * tiling.planes() * words_in(span) * 4 : 0);
    return tiling;
  }

  const Job& job_;
};

}  // namespace structdrop
