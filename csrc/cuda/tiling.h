// How a job is cut into tiles, one for each block of threads.
//
// A tile is a span of each plane of a strip. The block copies it to shared memory, 16 bytes at a time
// whatever the size of a plane. There, a team of threads works on each plane.
#pragma once

#include <algorithm>

#include "../geometry.h"
#include "../philox.h"
#include "divisor.h"

// What bench/test_settings.py varies. The groups are of 4-byte elements; other types take as many bytes.
#ifndef SD_THREADS
#define SD_THREADS 128
#endif
#ifndef SD_GROUPS_A_THREAD
#define SD_GROUPS_A_THREAD 8
#endif

namespace structdrop {

constexpr int kWarp = 32;
constexpr int kAccess = 16;  // bytes

// How a thread gets at a group in shared memory. Kernels are compiled for each.
enum class Access {
  kWhole,        // planes are whole, aligned groups
  kHalves,       // they are whole, aligned halves of groups, as at 14x14
  kSingly,       // they lie anywhere
  kInterleaved,  // channels are adjacent
};

// Mask words that may be read on either side of a buffer in shared memory.
constexpr int kGuardWords = 2;

// The host works these out, since on a small map that would be much of what each thread does.
struct Tiling {
  Access access;
  int planes, planes_log2, last_planes;  // in a strip, and in a sample's last
  int team, team_log2;                   // threads for each plane
  int span, last_span;                   // elements of each plane in a tile, and in a plane's last
  Divisor strips, spans;                 // in a sample, and in a plane
  Divisor row;                           // the job's, if it has rows
  // Shared memory holds x, then a partial sum for each warp and plane, then two buffers of mask words.
  int sums_offset, bits_offset, spare_offset, bytes;
  int plane_words;      // in a buffer. It is odd, so that planes begin in different banks.
  int64_t to_residual;  // bytes from x to the residual, or 0
  double inverse_size;  // of a plane
  int64_t blocks;

  int threads() const { return planes * team; }
};

template <class T> bool is_aligned(const View& view, size_t bytes = kAccess) {
  return (reinterpret_cast<uintptr_t>(view.data) | (view.sample | view.channel) * sizeof(T)) % bytes == 0;
}

template <class T> class Tiler {
 public:
  explicit Tiler(const Job& job) : job_(job) {}

  // Tiles that hold whole planes. They fit only if `bytes` is within the limit.
  Tiling whole_planes(int limit) const {
    const int size = static_cast<int>(std::min<int64_t>(job_.size, 8 * int64_t{limit}));  // no more could fit
    if (!job_.interleaved || !job_.x.data) return with_span(size, 0);
    // Memory is fastest in pieces of 64 bytes, but a multiprocessor needs several blocks to hide their waits.
    const auto with_rows_of = [&](int bytes) { return with_span(size, ceil_log2(bytes / sizeof(T))); };
    if (const Tiling wide = with_rows_of(64); wide.bytes <= limit / 3) return wide;
    if (const Tiling narrow = with_rows_of(32); narrow.bytes <= limit) return narrow;
    return with_rows_of(16);
  }

  // Tiles of at most kGroupsAThread groups a thread, or as many words for a kernel that sees only masks.
  Tiling pieces(int elements = kGroup) const {
    const int planes_log2 =
        job_.interleaved ? std::min(ceil_log2(job_.channels), ceil_log2(256 / sizeof(T))) : 0;
    const int span = kThreads * kGroupsAThread * elements >> planes_log2;
    return with_span(static_cast<int>(std::min<int64_t>(job_.size, span)), planes_log2, elements);
  }

 private:
  static constexpr int kBytes = sizeof(T);
  static constexpr int kThreads = SD_THREADS, kGroupsAThread = SD_GROUPS_A_THREAD * 4 / kBytes;

  Access access() const {
    if (job_.interleaved) return Access::kInterleaved;
    if (job_.size % kGroup == 0 && (job_.row || is_aligned<T>(job_.x))) return Access::kWhole;
    const bool halves = job_.size % kGroup == kGroup / 2 && !job_.row &&
                        is_aligned<T>(job_.x, std::min(kAccess, kGroup / 2 * kBytes));
    return halves ? Access::kHalves : Access::kSingly;
  }

  Tiling with_span(int span, int least_planes_log2, int elements = kGroup) const {
    Tiling tiling{access()};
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
    tiling.planes = 1 << tiling.planes_log2;
    tiling.team = 1 << tiling.team_log2;
    tiling.span = span;
    tiling.inverse_size = 1 / static_cast<Wide<T>>(job_.size);
    count_blocks(tiling);
    if (job_.residual)
      tiling.to_residual = static_cast<const char*>(job_.residual) - static_cast<const char*>(job_.x.data);

    tiling.sums_offset = job_.x.data ? x_bytes(tiling) : 0;
    const int sums = tiling.planes * std::min(tiling.team, tiling.threads() / kWarp);
    tiling.plane_words = elements == kGroup ? words_in(span) | 1 : 0;
    const int buffer_bytes = 4 * (tiling.planes * tiling.plane_words + 2 * kGuardWords);
    const int buffers_offset = tiling.sums_offset + sums * static_cast<int>(sizeof(Wide<T>));
    tiling.bits_offset = buffers_offset + 4 * kGuardWords;
    tiling.spare_offset = tiling.bits_offset + buffer_bytes;
    tiling.bytes = buffers_offset + 2 * buffer_bytes;
    return tiling;
  }

  void count_blocks(Tiling& tiling) const {
    const int64_t strips = divide_up<int64_t>(job_.channels, tiling.planes);
    const int64_t spans = divide_up<int64_t>(job_.size, tiling.span);
    tiling.last_planes = static_cast<int>(job_.channels - (strips - 1) * tiling.planes);
    tiling.last_span = static_cast<int>(job_.size - (spans - 1) * tiling.span);
    tiling.blocks = job_.samples * strips * spans;
    tiling.strips = Divisor(strips);
    tiling.spans = Divisor(spans);
    tiling.row = Divisor(job_.row);
  }

  // For the layouts that tile.cuh describes.
  int x_bytes(const Tiling& tiling) const {
    if (job_.interleaved)
      return divide_up(tiling.planes * divide_up(tiling.span, kGroup), kWarp) * kWarp * kGroup * kBytes;
    // With room to begin past a 16-byte boundary, and to read the whole of the last group.
    return (divide_up((tiling.planes * tiling.span + kGroup) * kBytes, kAccess) + 1) * kAccess;
  }

  const Job& job_;
};

}  // namespace structdrop
