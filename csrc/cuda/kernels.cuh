// The kernels: one for planes that fit in shared memory, and one for each step for those that do not.
#pragma once

#include "steps.cuh"

namespace structdrop {

using Count = unsigned long long;  // the type that atomicAdd takes

// More than any plane that fits in shared memory needs.
struct Passes {
  static constexpr int kMost = 12;
  int count;
  Pass each[kMost];
};

template <class Tile> SD_DEVICE Bits<int64_t> mask_of(const View& mask, const Tile& tile) {
  return {mask.at<uint32_t>(tile.sample, tile.channel, tile.first >> 5), mask.step, tile.size};
}

SD_DEVICE void add_to_total(Count* total, int dropped) {
  dropped = sum_over_warp(dropped);
  if (threadIdx.x % kWarp == 0 && dropped) atomicAdd(total, static_cast<Count>(dropped));
}

// With no y, it stops at the mask. Rescale::kBatch then finds its count added to `total`.
template <class T, bool kWholeGroups, bool kRelu>
SD_KERNEL whole_layer_kernel(const Job job, const Method method, const Passes passes, const Tiling tiling,
                             Count* total) {
  using W = Wide<T>;
  const Tile<T, kWholeGroups, kRelu> tile(job, tiling);
  const Odds odds(job, method, tile.sample);
  const uint64_t key = *method.key;
  if (job.x.data) tile.load();
  const W inverse = method.salient ? inverse_mean(part_of_mean(tile, job.count(tile.sample))) : 0;

  // Words lie as the threads that work on them do, so that a warp meets each bank once.
  const int words = words_in(tile.size);
  uint32_t* buffer = reinterpret_cast<uint32_t*>(shared_memory() + tiling.bits_offset);
  Bits<int> bits{buffer + tile.lane * (kWholeGroups ? words : 1), kWholeGroups ? 1 : tiling.planes(),
                 tile.size};
  uint32_t* spare = bits.first + (words << tiling.planes_log2);
  store_bytes(tile, bits, [&](int group) { return seeds(tile, group, method, key, odds, inverse); });
  __syncthreads();

  for (int i = 0; i < passes.count; ++i) {
    const Bits<int> grown{spare, bits.step, bits.size};
    tile.for_own(words, [&](int word) { grown[word] = bits.dilated(word, passes.each[i]); });
    spare = bits.first;
    bits = grown;
    __syncthreads();
  }

  const Bits<int64_t> mask = mask_of(job.mask, tile);
  int dropped = 0;
  tile.for_own(words, [&](int word) { dropped += __popc(mask[word] = bits[word] & ~tile.padding(word)); });
  dropped = tile.sum(dropped);

  const bool speaks_for_plane = tile.live && tile.member == 0;
  if (method.rescale == Rescale::kBatch) return add_to_total(total, speaks_for_plane ? dropped : 0);
  const W scale =
      scale_of<W>(method.rescale, static_cast<int>(job.count(tile.sample)), dropped, odds.seed_rate);
  if (speaks_for_plane && (method.rescale == Rescale::kPlane || tile.plane() == 0))
    *job.scale.at<W>(tile.sample, tile.channel) = scale;

  if (!job.y.data) return;
  if (kRelu) {
    __syncthreads();  // every thread has counted its words
    tile.for_own(tile.groups(), [&](int group) {
      mask_group(tile, group, bits.byte(group) = gate_of_group(tile, group, bits.byte(group)), scale);
    });
    tile.store();
    // Here the gate is the mask.
    return tile.for_own(words, [&](int word) { mask[word] = bits[word]; });
  }
  tile.for_own(tile.groups(), [&](int group) { mask_group(tile, group, bits.byte(group), scale); });
  tile.store();
}

// Each tile's part of its planes' means, as [spans, planes].
template <class T, bool kWholeGroups, bool kRelu>
SD_KERNEL partial_mean_kernel(const Job job, const Tiling tiling, Wide<T>* parts) {
  const Tile<T, kWholeGroups, kRelu> tile(job, tiling);
  tile.load();
  const Wide<T> part = part_of_mean(tile, job.count(tile.sample));
  if (tile.live && tile.member == 0) parts[tile.span * job.samples * job.channels + tile.plane()] = part;
}

// A warp sums each plane's parts, and leaves the inverse of their sum in place of the first.
template <class W> SD_KERNEL inverse_mean_kernel(W* parts, int64_t planes, int64_t spans) {
  const int64_t plane = thread_in_grid() / kWarp;
  const int member = threadIdx.x % kWarp;
  double mean = 0;
  for (int64_t span = member; plane < planes && span < spans; span += kWarp)
    mean += parts[span * planes + plane];
  mean = sum_over_warp(mean);
  if (plane < planes && member == 0) parts[plane] = inverse_mean(static_cast<W>(mean));
}

// With y, the seeds are the whole mask and the scale needs no count, so it applies them.
template <class T, bool kWholeGroups, bool kRelu>
SD_KERNEL seed_kernel(const Job job, const Method method, const Tiling tiling, const Wide<T>* inverses) {
  using W = Wide<T>;
  const Tile<T, kWholeGroups, kRelu> tile(job, tiling);
  const Odds odds(job, method, tile.sample);
  const uint64_t key = *method.key;
  const W inverse = method.salient && tile.live ? inverses[tile.plane()] : 0;
  const W scale = scale_of<W>(method.rescale, 1, 0, odds.seed_rate);
  if (job.x.data) tile.load();
  store_bytes(tile, mask_of(job.mask, tile), [&](int group) {
    uint32_t byte = seeds(tile, group, method, key, odds, inverse);
    if (!job.y.data) return byte;
    if (kRelu) byte = gate_of_group(tile, group, byte);  // here the gate is the mask
    mask_group(tile, group, byte, scale);
    return byte;
  });
  if (!is_counted(method.rescale) && thread_in_grid() == 0) *job.scale.at<W>(0, 0) = scale;
  if (job.y.data) tile.store();
}

// One pass from `source`, which is laid out as the mask is. The last is given `counts`, and adds to them.
template <class Index, bool kAlongPlanes> SD_KERNEL dilate_kernel(const Job job, const Tiling tiling,
                                                                  const Pass pass, uint32_t* source,
                                                                  Count* counts, bool by_plane) {
  const Tile<float, kAlongPlanes> tile(job, tiling);
  const int64_t offset = tile.sample * job.mask.sample + tile.channel * job.mask.channel;
  const Bits<Index> bits{source + offset, static_cast<Index>(job.mask.step), static_cast<Index>(job.size)};
  const Bits<int64_t> grown = mask_of(job.mask, tile);
  const Index first = static_cast<Index>(tile.first >> 5);
  int dropped = 0;
  tile.for_own(words_in(tile.size), [&](int word) {
    dropped += __popc(grown[word] = bits.dilated(first + word, pass) & ~tile.padding(word));
  });
  if (!counts) return;
  if (!by_plane) return add_to_total(counts, dropped);
  dropped = tile.sum(dropped);
  if (tile.live && tile.member == 0) atomicAdd(counts + tile.plane(), static_cast<Count>(dropped));
}

template <class W> SD_KERNEL scale_kernel(const Job job, const Count* dropped, bool by_plane) {
  const int64_t i = thread_in_grid();
  if (i >= (by_plane ? job.samples * job.channels : 1)) return;
  const int64_t count = by_plane ? job.count(i / job.channels) : total_count(job);
  job.scale.at<W>(0, 0)[i] = scale_of<W>(Rescale::kPlane, count, static_cast<int64_t>(dropped[i]), 0);
}

template <class T, bool kWholeGroups, bool kRelu> SD_KERNEL apply_kernel(const Job job, const Tiling tiling) {
  const Tile<T, kWholeGroups, kRelu> tile(job, tiling);
  const Bits<int64_t> mask = mask_of(job.mask, tile);
  const Wide<T> scale = tile.live ? *job.scale.at<Wide<T>>(tile.sample, tile.channel) : 0;
  // A thread's bytes are fetched first, so that it waits for them and for x at once.
  uint64_t bytes = 0;
  for (int i = 0; i < Tiler<T>::kGroupsAThread; ++i) {
    const int group = tile.member + (i << tiling.team_log2);
    if (tile.live && group < tile.groups()) bytes |= uint64_t{mask.byte(group)} << 8 * i;
  }
  tile.load();
  const auto apply = [&](int group, uint32_t byte) {
    mask_group(tile, group, byte, scale);
    bytes >>= 8;
    return byte;
  };
  if (kRelu) {
    store_bytes(tile, mask_of(job.gate, tile), [&](int group) {
      return apply(group, gate_of_group(tile, group, static_cast<uint32_t>(bytes)));
    });
  } else {
    tile.for_own(tile.groups(), [&](int group) { apply(group, static_cast<uint32_t>(bytes)); });
  }
  tile.store();
}

}  // namespace structdrop
