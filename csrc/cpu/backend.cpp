// The CPU backend: the steps of the definition, a tile at a time, while that tile is in cache.
#include <memory>
#include <numeric>

#include "dilation.h"
#include "interleaved.h"
#include "planar.h"

namespace structdrop {
namespace {

// An array of zeros for each thread, with a cache line between them.
template <class T> class Scratch {
 public:
  Scratch(int threads, int64_t size) : stride_(size + 64 / sizeof(T)), data_(new T[threads * stride_]()) {}
  T* operator[](int thread) const { return data_.get() + thread * stride_; }

 private:
  const int64_t stride_;
  const std::unique_ptr<T[]> data_;
};

// Fills the masks and scales, and y too if `apply`.
template <class Steps>
void make_masks(const Job& job, const Method& method, const std::vector<Pass>& passes, bool apply) {
  using W = typename Steps::W;
  const Tiling tiling(job, method.salient || !passes.empty() || method.rescale == Rescale::kPlane);
  const Steps steps(job, tiling);
  const Dilation dilation(job, tiling, passes);
  const Odds odds(method);
  const Scratch<uint32_t> buffers(tiling.threads, 2 * dilation.buffer_size());
  const Scratch<W> inverses(tiling.threads, 2 * tiling.channels);
  const Scratch<int64_t> counts(tiling.threads, tiling.channels), totals(tiling.threads, 1);

  if (!is_counted(method.rescale)) *job.scale.at<W>(0, 0) = scale_of<W>(method.rescale, 0, 0, odds.rate);
  tiling.for_each([&](const Tile& tile, int thread) {
    uint32_t* bits = buffers[thread] + dilation.margin();
    if (method.salient) steps.inverse_means(tile, inverses[thread]);
    steps.seeds(tile, *method.key, odds.threshold, method.salient ? inverses[thread] : nullptr, bits);
    steps.keep_mask(tile, dilation.grow(bits, bits + dilation.buffer_size()), odds.everything,
                    counts[thread]);
    const int64_t* dropped = counts[thread];
    if (method.rescale == Rescale::kPlane) {
      W* scales = job.scale.at<W>(tile.sample, tile.channel);
      for (int64_t c = 0; c < tile.channels; ++c)
        scales[c] = scale_of<W>(Rescale::kPlane, job.size, dropped[c], 0);
    } else {
      *totals[thread] += std::accumulate(dropped, dropped + tile.channels, int64_t{0});
    }
    if (apply) Steps::apply_mask(job, tile);
  });

  if (method.rescale == Rescale::kBatch) {
    int64_t dropped = 0;
    for (int thread = 0; thread < tiling.threads; ++thread) dropped += *totals[thread];
    *job.scale.at<W>(0, 0) = scale_of<W>(Rescale::kBatch, job.samples * job.channels * job.size, dropped, 0);
  }
}

template <class Steps> struct Tag {
  using type = Steps;
};

template <class Body> void with_steps(const Job& job, Body body) {
  with_dtype(job.dtype, [&](auto element) {
    using T = decltype(element);
    job.interleaved ? body(Tag<Interleaved<T>>{}) : body(Tag<Planar<T>>{});
  });
}

}  // namespace

int64_t drop(const Job& whole, const Method& method, const std::vector<Pass>& passes, void*) {
  const bool in_one_sweep = !method.shared && method.rescale != Rescale::kBatch;
  const Job job = merge_samples(method.shared ? shared_masks(whole) : whole);
  with_steps(job,
             [&](auto tag) { make_masks<typename decltype(tag)::type>(job, method, passes, in_one_sweep); });
  if (!in_one_sweep) apply_mask(whole);
  return 0;
}

void apply_mask(const Job& whole) {
  const Job job = merge_samples(whole);
  with_steps(job, [&](auto tag) {
    Tiling(job, false).for_each([&](const Tile& tile, int) { decltype(tag)::type::apply_mask(job, tile); });
  });
}

}  // namespace structdrop
