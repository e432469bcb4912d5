// The kernels: one for planes that fit in shared memory, and one for each step for those that do not.
#pragma once

#include "dilation.cuh"
#include "steps.cuh"

namespace structdrop {

using Count = unsigned long long;  // the type that atomicAdd takes

SD_DEVICE void add_to_total(Count* total, int dropped) {
  dropped = sum_over_warp(dropped);
  if (threadIdx.x % kWarp == 0 && dropped) atomicAdd(total, static_cast<Count>(dropped));
}

// Whether a kernel that both draws and applies a mask must store it. With a ReLU, the gate takes its place.
SD_DEVICE bool stores_mask(const Job& job) { return !job.relu || !job.y.data; }

// y = s * kept * scale, where kept = not dilate(draw < seed_rate * min(|s| / mean|s|, max_saliency)).
//
// s is x or relu(x + residual), and seeds are uniform unless the method is salient. Without y it writes only
// the mask and the scale. For Rescale::kBatch it writes the mask, and adds its dropped elements to `total`.
template <class T, Access kHow> SD_KERNEL whole_layer_kernel(const Job job, const Method method,
                                                             SD_INDEXED Dilations dilations,
                                                             const Tiling tiling, Count* total) {
  using W = Wide<T>;
  const Tile<T, kHow> tile(job, tiling, Extent::kWholePlanes);
  const Seeding seeding(job, method, tile.kMayBePadded ? tile.sample : 0);
  const uint64_t key = *method.key;
  if (job.x.data) load(tile);
  const W inverse = method.salient ? inverse_mean(part_of_mean(tile)) : 0;

  const int words = words_in(tile.size);
  Bits bits = tile.bits_at(tiling.bits_offset), spare = tile.bits_at(tiling.spare_offset);
  draw_seeds(tile, method, key, seeding, inverse, bits);
  __syncthreads();
#pragma unroll 1
  for (int i = 0; i < dilations.count; ++i) {
    uint32_t* const grown = spare.words;
    dilations.each[i].run(tile, SharedPlane{bits, words}, [&](int word, uint32_t set) { grown[word] = set; });
    spare.words = bits.words, bits.words = grown;
    __syncthreads();
  }

  const MaskWords mask = tile.words_of(job.mask);
  int count = tile.size, dropped = 0;
  with_padding(tile, [&](auto padding) {
    if (padding.kAny) count = static_cast<int>(job.count(tile.sample));
    tile.for_own(words, [&](int word) {
      const uint32_t real = bits[word] & tile.within(word) & ~padding[word];
      dropped += __popc(real);
      if (stores_mask(job)) mask[word] = real;
    });
  });
  if (method.rescale == Rescale::kBatch) return add_to_total(total, dropped);
  const W scale = scale_of<W>(method.rescale, count, tile.sum(dropped), seeding.seed_rate);
  if (method.rescale == Rescale::kPlane ? tile.leads() : (blockIdx.x | threadIdx.x) == 0)
    job.scale.at<W>(0, 0)[tile.plane()] = scale;
  if (job.y.data) apply(tile, bits, scale, spare);
}

// parts[span, plane] = sum(|x|) / count, over the tile. A plane's parts sum to its mean.
template <class T, Access kHow>
SD_KERNEL partial_mean_kernel(const Job job, const Tiling tiling, Wide<T>* parts) {
  const Tile<T, kHow> tile(job, tiling, Extent::kPieces);
  load(tile);
  const Wide<T> part = part_of_mean(tile);
  if (tile.leads()) parts[tile.span * job.samples * job.channels + tile.plane()] = part;
}

// parts[0, plane] = 1 / sum(parts[:, plane]), with a warp for each plane.
template <class W> SD_KERNEL inverse_mean_kernel(W* parts, int64_t planes, int spans) {
  const int64_t plane = thread_in_grid() / kWarp;
  const int member = threadIdx.x % kWarp;
  double mean = 0;
  for (int64_t span = member; plane < planes && span < spans; span += kWarp)
    mean += parts[span * planes + plane];
  mean = sum_over_warp(mean);
  if (plane < planes && member == 0) parts[plane] = inverse_mean(static_cast<W>(mean));
}

// seeds = draw < seed_rate * min(|x| / mean|x|, max_saliency), or draw < seed_rate unless salient.
//
// Given y, it also writes y = x * ~seeds * scale. That is all of Dropout, which has no blocks to grow.
template <class T, Access kHow>
SD_KERNEL seed_kernel(const Job job, const Method method, const Tiling tiling, const Wide<T>* inverses) {
  using W = Wide<T>;
  const Tile<T, kHow> tile(job, tiling, Extent::kPieces);
  const Seeding seeding(job, method, tile.kMayBePadded ? tile.sample : 0);
  const uint64_t key = *method.key;
  const W inverse = method.salient && tile.live ? inverses[tile.plane()] : 0;
  const W scale = scale_of<W>(method.rescale, 1, 0, seeding.seed_rate);
  if (!is_counted(method.rescale) && thread_in_grid() == 0) *job.scale.at<W>(0, 0) = scale;
  if (job.x.data) load(tile);
  const Bits bits = tile.bits_at(tiling.bits_offset);
  draw_seeds(tile, method, key, seeding, inverse, bits);
  __syncthreads();
  if (stores_mask(job)) store_bits(tile, bits, job.mask);
  if (job.y.data) apply(tile, bits, scale, tile.bits_at(tiling.spare_offset));
}

// mask = the OR of `source` moved by each of the pass's shifts: one pass of dilation.
//
// `source` has the mask's layout. The last pass is given `counts`, and adds its dropped elements to them.
template <class Index, bool kAlong> SD_KERNEL dilate_kernel(const Job job, const Tiling tiling,
                                                            SD_INDEXED Dilation<Index> dilation,
                                                            uint32_t* source, Count* counts, bool by_plane) {
  const Team<kAlong> team(job, tiling, Extent::kPieces);
  const int64_t offset = team.sample * job.mask.sample + team.channel * job.mask.channel;
  const MaskWords mask = team.words_of(job.mask);
  int dropped = 0;
  const GlobalPlane<Index> plane{source + offset, kAlong ? 1 : static_cast<Index>(job.mask.step),
                                 words_in(static_cast<Index>(job.size))};
  with_padding(team, [&](auto padding) {
    dilation.run(team, plane, [&](int word, uint32_t set) {
      dropped += __popc(mask[word] = set & team.within(word) & ~padding[word]);
    });
  });
  if (!counts) return;
  if (!by_plane) return add_to_total(counts, dropped);
  dropped = team.sum(dropped);
  if (team.leads()) atomicAdd(counts + team.plane(), static_cast<Count>(dropped));
}

// scale = count / (count - dropped), for each plane or for the whole batch.
template <class W> SD_KERNEL scale_kernel(const Job job, const Count* dropped, bool by_plane) {
  const int64_t i = thread_in_grid();
  if (i >= (by_plane ? job.samples * job.channels : 1)) return;
  const int64_t count = by_plane ? job.count(i / job.channels) : total_count(job);
  job.scale.at<W>(0, 0)[i] = scale_of<W>(Rescale::kPlane, count, static_cast<int64_t>(dropped[i]), 0);
}

// y = s * mask * scale, where s is x or relu(x + residual). Padding is copied unchanged.
template <class T, Access kHow> SD_KERNEL apply_kernel(const Job job, const Tiling tiling) {
  const Tile<T, kHow> tile(job, tiling, Extent::kPieces);
  const Wide<T> scale = tile.live ? *job.scale.at<Wide<T>>(tile.sample, tile.channel) : 0;
  const MaskWords mask = tile.words_of(job.mask);
  const Bits bits = tile.bits_at(tiling.bits_offset);
  tile.for_own(words_in(tile.size), [&](int word) { start_copy(&bits[word], &mask[word]); });
  load(tile);
  apply(tile, bits, scale, tile.bits_at(tiling.spare_offset));
}

}  // namespace structdrop
