// Which kernels run, in what order. `Gpu` launches them: for real in backend.cu, on fibers in the tests.
#pragma once

#include <utility>

#include "kernels.cuh"

// From this offset on, dilation counts in 64 bits. A shift can reach past a plane's end.
#ifndef SD_FAR
#define SD_FAR (1 << 29)
#endif

// The instance of a kernel that suits the `tiling` at hand. Function templates cannot be passed.
#define SD_VARIANT(kernel)                                         \
  (tiling.access == Access::kWhole    ? kernel<T, Access::kWhole>  \
   : tiling.access == Access::kHalves ? kernel<T, Access::kHalves> \
   : tiling.access == Access::kSingly ? kernel<T, Access::kSingly> \
                                      : kernel<T, Access::kInterleaved>)

namespace structdrop {

template <class T, class Gpu> class Launches {
 public:
  using W = Wide<T>;

  explicit Launches(const Executor& executor) : gpu_(executor) {}

  int64_t drop(const Job& whole, const Method& method, const std::vector<Pass>& passes,
               void* workspace) const {
    const Job applying = merge_samples(whole);
    if (method.elementwise) {
      draw_seeds(applying, method, nullptr);
      return 0;
    }
    if (method.independent_planes && launch_whole_layer(applying, method, passes, nullptr)) return 0;

    Job masking = whole;
    masking.y = masking.gate = View{};
    if (!method.salient) masking.x = View{};
    masking = merge_samples(method.shared() ? shared_masks(masking) : masking);
    const int64_t planes = masking.samples * masking.channels;
    const int64_t scales = method.rescale == Rescale::kPlane ? planes : 1;
    const bool stepwise = !fits(masking, passes);
    const int64_t parts = stepwise && method.salient ? planes * Tiler<T>(masking).pieces().spans.value : 0;
    const int64_t spare_words = stepwise ? planes * words_in(masking.size) : 0;
    if (!workspace) return scales * sizeof(Count) + parts * sizeof(W) + spare_words * sizeof(uint32_t);

    Count* counts = static_cast<Count*>(workspace);
    W* means = reinterpret_cast<W*>(counts + scales);
    const bool counting = stepwise ? is_counted(method.rescale) : method.rescale == Rescale::kBatch;
    if (counting) gpu_.zero(counts, scales * sizeof(Count));
    if (stepwise) {
      make_masks_stepwise(masking, method, passes, means, reinterpret_cast<uint32_t*>(means + parts),
                          counting ? counts : nullptr);
    } else {
      launch_whole_layer(masking, method, passes, counts);
    }
    if (counting) launch_flat(scale_kernel<W>, scales, masking, counts, method.rescale == Rescale::kPlane);
    if (whole.y.data) apply_mask(whole);
    return 0;
  }

  void apply_mask(const Job& whole) const {
    const Job job = merge_samples(whole);
    const Tiling tiling = Tiler<T>(job).pieces();
    launch(SD_VARIANT(apply_kernel), tiling, job, tiling);
  }

 private:
  bool fits(const Job& job, const std::vector<Pass>& passes) const {
    return passes.size() <= Dilations::kMost &&
           Tiler<T>(job).whole_planes(gpu_.shared_bytes).bytes <= gpu_.shared_bytes;
  }

  bool launch_whole_layer(const Job& job, const Method& method, const std::vector<Pass>& passes,
                          Count* total) const {
    if (!fits(job, passes)) return false;
    const Tiling tiling = Tiler<T>(job).whole_planes(gpu_.shared_bytes);
    Dilations all{};
    for (const Pass& pass : passes) all.each[all.count++] = Dilation<int>(pass);
    launch(SD_VARIANT(whole_layer_kernel), tiling, job, method, all, tiling, total);
    return true;
  }

  void draw_seeds(const Job& job, const Method& method, W* means) const {
    const Tiling tiling = Tiler<T>(job).pieces();
    if (method.salient) {
      const int64_t planes = job.samples * job.channels;
      launch(SD_VARIANT(partial_mean_kernel), tiling, job, tiling, means);
      launch_flat(inverse_mean_kernel<W>, planes * kWarp, means, planes, tiling.spans.value);
    }
    launch(SD_VARIANT(seed_kernel), tiling, job, method, tiling, means);
  }

  void make_masks_stepwise(Job job, const Method& method, std::vector<Pass> passes, W* means, uint32_t* spare,
                           Count* counts) const {
    if (passes.empty()) passes.push_back(Pass{job.size, 0, 0, {}});  // it shifts nothing, but counts
    // Passes go back and forth between two masks, and the last ends in the real one.
    if (passes.size() % 2) exchange_mask(job, spare);
    draw_seeds(job, method, means);
    job.x = View{};
    job.row = 0;
    const bool small = !job.executor.far && std::max(job.size, words_in(job.size) * job.mask.step) < SD_FAR;
    for (const Pass& pass : passes) {
      exchange_mask(job, spare);
      Count* const last_counts = &pass == &passes.back() ? counts : nullptr;
      small ? dilate<int>(job, method, pass, spare, last_counts)
            : dilate<int64_t>(job, method, pass, spare, last_counts);
    }
  }

  template <class Index>
  void dilate(const Job& job, const Method& method, const Pass& pass, uint32_t* source, Count* counts) const {
    const Tiling tiling = Tiler<float>(job).pieces(kWord);
    launch(job.interleaved ? dilate_kernel<Index, false> : dilate_kernel<Index, true>, tiling, job, tiling,
           Dilation<Index>(pass), source, counts, method.rescale == Rescale::kPlane);
  }

  static void exchange_mask(Job& job, uint32_t*& spare) {
    spare = static_cast<uint32_t*>(std::exchange(job.mask.data, spare));
  }

  template <class Kernel, class... Arguments>
  void launch(Kernel kernel, const Tiling& tiling, Arguments... arguments) const {
    gpu_.launch(kernel, tiling.blocks, tiling.threads(), tiling.bytes, arguments...);
  }

  template <class Kernel, class... Arguments>
  void launch_flat(Kernel kernel, int64_t threads, Arguments... arguments) const {
    gpu_.launch(kernel, divide_up<int64_t>(threads, 128), 128, 0, arguments...);
  }

  const Gpu gpu_;
};

}  // namespace structdrop
