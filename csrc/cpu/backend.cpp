// y = s * kept * scale, where kept = not dilate(draw < seed_rate * min(|s| / mean|s|, max_saliency)).
//
// s is x or relu(x + residual), and seeds are uniform unless the method is salient. The CPU backend runs all
// the steps on one tile at a time, while that tile is in cache.
#include <cmath>
#include <numeric>

#include "../padding.h"
#include "dilation.h"
#include "interleaved.h"
#include "narrow.h"
#include "pages.h"
#include "planar.h"
#include "tokens.h"

namespace structdrop {
namespace {

// The job that is left once y holds the ReLU's output: it is masked there, while it is still in the cache.
Job after_the_relu(Job job) {
  if (!job.relu) return job;
  job.x = job.y;
  job.relu = false;
  job.residual = nullptr;
  return job;
}

// Writes a tile of y, with the job's epilogue.
template <class Steps> void write_output(const Job& job, const Tile& tile) {
  switch (job.epilogue) {
    case Epilogue::kNone:
      return Steps::apply_mask(job, tile);
    case Epilogue::kAddRelu:
      return Steps::template apply_with<Epilogue::kAddRelu>(job, tile);
    case Epilogue::kGate:
      return Steps::template apply_with<Epilogue::kGate>(job, tile);
  }
}

// Fills the masks and scales, and y too if it `applies` them. A ReLU comes first if the seeds depend on it.
template <class Steps>
void make_masks(const Job& job, const Method& method, const std::vector<Pass>& passes, bool applies) {
  using W = typename Steps::W;
  const Tiling tiling(job, method.salient || !passes.empty() || method.rescale == Rescale::kPlane);
  const Steps steps(job, tiling);
  const Dilation dilation(job, tiling, passes);
  const Scratch<uint32_t> buffers(tiling.threads, 2 * dilation.buffer_size());
  const Scratch<W> inverses(tiling.threads, 2 * tiling.channels);
  const Scratch<int64_t> counts(tiling.threads, tiling.channels), totals(tiling.threads, 1);

  const Job applying = after_the_relu(job);
  const bool relu_first = job.relu && method.salient;
  const float bound = static_cast<float>(method.max_saliency);
  const auto seeds =
      method.salient && std::isfinite(bound) ? &Steps::template seeds<true> : &Steps::template seeds<false>;

  if (!is_counted(method.rescale))
    *job.scale.at<W>(0, 0) = scale_of<W>(method.rescale, 0, 0, method.seed_rate.value());
  tiling.for_each([&](const Tile& tile, int thread) {
    const Seeding seeding(job, method, tile.sample);
    uint32_t* bits = buffers[thread] + dilation.margin();
    if (relu_first) Steps::rectify(job, tile, false);
    if (method.salient) steps.inverse_means(tile, inverses[thread]);
    (steps.*seeds)(tile, *method.key, method.draws_for(tile.plane(job)), seeding.threshold, bound,
                   method.salient ? inverses[thread] : nullptr, bits);
    steps.keep_mask(tile, dilation.grow(bits, bits + dilation.buffer_size()), seeding.everything, relu_first,
                    counts[thread]);
    const int64_t* dropped = counts[thread];
    if (method.rescale == Rescale::kPlane) {
      W* scales = job.scale.at<W>(tile.sample, tile.channel);
      for (int64_t c = 0; c < tile.channels; ++c)
        scales[c] = scale_of<W>(Rescale::kPlane, job.count(tile.sample), dropped[c], 0);
    } else {
      *totals[thread] += std::accumulate(dropped, dropped + tile.channels, int64_t{0});
    }
    if (!applies) return;
    if (job.relu && !relu_first) Steps::rectify(job, tile, true);
    write_output<Steps>(applying, tile);
  });

  if (method.rescale == Rescale::kBatch) {
    int64_t dropped = 0;
    for (int thread = 0; thread < tiling.threads; ++thread) dropped += *totals[thread];
    *job.scale.at<W>(0, 0) = scale_of<W>(Rescale::kBatch, total_count(job), dropped, 0);
  }
}

template <class Steps> struct Tag {
  using type = Steps;
};

template <class Body> void with_steps(const Job& job, Body body) {
  with_dtype(job.dtype, [&](auto element) {
    using T = decltype(element);
    if (is_narrow(job)) return body(Tag<Narrow<T>>{});
    if (job.interleaved) return body(Tag<Interleaved<T>>{});
    job.row || job.padding ? body(Tag<Planar<SequencePlane<T>>>{}) : body(Tag<Planar<FlatPlane<T>>>{});
  });
}

void prepare(const Job& job) {
  with_dtype(job.dtype, [&](auto element) {
    const int64_t bytes = job.samples * job.channels * job.size * sizeof(element);
    prepare_output(job.x, job.y, bytes);
    if (job.passed) prepare_output(job.x, View{job.passed}, bytes);
  });
}

}  // namespace

int64_t drop(const Job& whole, const Method& method, const std::vector<Pass>& passes, void*) {
  const bool applies = whole.y.data != nullptr;
  const bool in_one_sweep = applies && method.independent_planes;
  const bool writes_y = in_one_sweep || (whole.relu && method.salient);
  Job job = method.shared() ? shared_masks(whole) : whole;
  if (writes_y)
    prepare(job);
  else
    job.y = View{};
  if (!writes_y && !method.salient) job.row = 0;  // x is not read either, so whole planes can take turns
  job = merge_samples(job);
  with_steps(job,
             [&](auto tag) { make_masks<typename decltype(tag)::type>(job, method, passes, in_one_sweep); });
  if (applies && !in_one_sweep) apply_mask(writes_y ? after_the_relu(whole) : whole);
  return 0;
}

void apply_mask(const Job& whole) {
  const Job job = merge_samples(whole), applying = after_the_relu(job);
  prepare(job);
  with_steps(job, [&](auto tag) {
    using Steps = typename decltype(tag)::type;
    Tiling(job, false).for_each([&](const Tile& tile, int) {
      if (job.relu) Steps::rectify(job, tile, true);
      write_output<Steps>(applying, tile);
    });
  });
}

void find_padding(const PaddingJob& job) {
  const int64_t size = job.tokens * job.row;
  in_parallel(threads_for(job.samples * size, job.executor.threads), job.samples, [&](int64_t sample, int) {
    TokenCounts counts{};
    for (int64_t token = 0; token < job.tokens; ++token) count_token(job, sample, token, counts);
    store_count_and_rate(job, sample, counts);
    for (int64_t word = 0; word < words_in(size); ++word) store_padding(job, sample, word);
  });
}

void copy_tokens(const TokenJob& job, const DotProducts& products, const bool* dropped) {
  with_dtype(job.dtype, [&](auto element) {
    prepare_output(job.x, job.y, job.samples * job.tokens * job.channels * sizeof(element));
    copy_tokens<decltype(element)>(job, products, dropped);
  });
}

void choose_tokens(const TokenJob& job, const TokenSampling& sampling) {
  with_dtype(job.dtype, [&](auto element) { choose_tokens<decltype(element)>(job, sampling); });
}

}  // namespace structdrop
