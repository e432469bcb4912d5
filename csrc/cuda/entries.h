// The backend's functions, as job.h declares them. Whoever includes this has defined `Gpu`.
#pragma once

#include "launches.h"
#include "rows.cuh"
#include "signals.cuh"
#include "tokens.cuh"

namespace structdrop {

constexpr int kTokenThreads = 256;

int64_t drop(const Job& job, const Method& method, const std::vector<Pass>& passes, void* workspace) {
  int64_t needed = 0;
  with_dtype(job.dtype, [&](auto element) {
    needed = Launches<decltype(element), Gpu>(job.executor).drop(job, method, passes, workspace);
  });
  return needed;
}

void apply_mask(const Job& job) {
  with_dtype(job.dtype,
             [&](auto element) { Launches<decltype(element), Gpu>(job.executor).apply_mask(job); });
}

int64_t drop_rows(const CausalJob& job, const Method& method, const std::vector<Pass>&, void* workspace) {
  int64_t needed = 0;
  with_dtype(job.dtype, [&](auto element) {
    needed = launch_rows<decltype(element)>(Gpu(job.executor), job, method, workspace);
  });
  return needed;
}

void drop_signals(const CausalJob& job, const Method& method) {
  with_dtype(job.dtype,
             [&](auto element) { launch_signals<decltype(element)>(Gpu(job.executor), job, method); });
}

void find_padding(const PaddingJob& job) {
  const int64_t blocks = divide_up<int64_t>(words_in(job.tokens * job.row), kTokenThreads);
  Gpu(job.executor).launch(padding_kernel<>, job.samples * blocks, kTokenThreads, 0, job, blocks);
}

template <class T, class Other>
void launch_copy(const TokenJob& job, const DotProducts& products, const bool* dropped) {
  constexpr int kWidth = kAccess / sizeof(T);
  const bool by_vectors = job.channels % kWidth == 0 && is_aligned<T>(job.x) && is_aligned<T>(job.y) &&
                          is_aligned<Other>(products.other);
  Gpu(job.executor)
      .launch(by_vectors ? copy_tokens_kernel<T, Other, kWidth> : copy_tokens_kernel<T, Other, 1>,
              divide_up<int64_t>(job.samples * job.tokens * kWarp, kTokenThreads), kTokenThreads, 0, job,
              products, dropped);
}

void copy_tokens(const TokenJob& job, const DotProducts& products, const bool* dropped) {
  with_dtype(job.dtype, [&](auto element) {
    using T = decltype(element);
    (products.wide ? launch_copy<T, Wide<T>> : launch_copy<T, T>)(job, products, dropped);
  });
}

void choose_tokens(const TokenJob& job, const TokenSampling& sampling) {
  with_dtype(job.dtype, [&](auto element) {
    Gpu(job.executor)
        .launch(choose_tokens_kernel<decltype(element)>, job.samples * words_in(job.tokens), kTokenThreads,
                kTokenThreads * sizeof(int), job, sampling);
  });
}

}  // namespace structdrop
