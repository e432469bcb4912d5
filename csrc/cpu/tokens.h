// Attention Dropout: y = x, with zeros for the tokens in top_k(gumbel_noise - x @ weight).
#pragma once

#include "../token_sampling.h"
#include "tiles.h"

namespace structdrop {

// Copies one token, and returns its product with `other`.
template <class T, class Other> Wide<T> copy_and_dot(const T* x, const Other* other, T* y, int64_t channels) {
  Vector<Wide<T>> even{}, odd{};
  for_vectors(channels, [&](int64_t c, int count) SD_LAMBDA {
    const auto raw = load(bits_of(x + c), count);
    store(bits_of(y + c), raw, count);
    std::swap(even, odd);
    even += widen(raw, T{}) * load(other + c, count);
  });
  return sum_lanes(even + odd);
}

// y = dropped ? 0 : x, and dots = sum(x * other) over each token's channels.
template <class T> void copy_tokens(const TokenJob& job, const DotProducts& products, const bool* dropped) {
  const int threads = threads_for(job.samples * job.tokens * job.channels, job.executor.threads);
  in_parallel(threads, job.samples * job.tokens, [&](int64_t index, int) {
    const int64_t sample = index / job.tokens, token = index % job.tokens;
    const T* x = job.x.at<T>(sample, token);
    T* y = job.y.at<T>(sample, token);
    const bool zero = dropped && dropped[index];
    if (products.dots) {
      static_cast<Wide<T>*>(products.dots)[index] =
          products.wide ? copy_and_dot(x, products.other.at<Wide<T>>(sample, token), y, job.channels)
                        : copy_and_dot(x, products.other.at<T>(sample, token), y, job.channels);
    } else if (!zero) {
      std::memcpy(y, x, job.channels * sizeof(T));
    }
    if (zero) std::memset(y, 0, job.channels * sizeof(T));
  });
}

// dropped = top_k(gumbel_noise - scores), with k = max(floor(p * real tokens), 1), and y[dropped] = 0.
template <class T> void choose_tokens(const TokenJob& job, const TokenSampling& sampling) {
  using W = Wide<T>;
  using Candidate = std::pair<W, int64_t>;
  const int threads = threads_for(job.samples * job.tokens * job.channels, job.executor.threads);
  const Scratch<Candidate> scratch(threads, job.tokens);
  in_parallel(threads, job.samples, [&](int64_t sample, int thread) {
    const int64_t first = sample * job.tokens;
    Candidate *candidates = scratch[thread], *end = candidates;
    int64_t real = 0;
    for (int64_t token = 0; token < job.tokens; ++token) {
      const W score = static_cast<const W*>(sampling.scores)[first + token];
      const bool candidate = (!sampling.real || sampling.real[first + token]) && ++real > sampling.prefix;
      if (candidate) *end++ = {priority(score, *sampling.key, sample, token), token};
      static_cast<W*>(sampling.logits)[first + token] = candidate ? -score : -INFINITY;
      sampling.dropped[first + token] = false;
    }
    Candidate* last =
        candidates + std::min<int64_t>(tokens_to_drop(sampling.p.value(), real), end - candidates);
    std::nth_element(candidates, last, end, [](const Candidate& a, const Candidate& b) {
      return goes_first(a.first, a.second, b.first, b.second);
    });
    for (const Candidate* chosen = candidates; chosen < last; ++chosen) {
      sampling.dropped[first + chosen->second] = true;
      std::memset(job.y.at<T>(sample, chosen->second), 0, job.channels * sizeof(T));
    }
  });
}

}  // namespace structdrop
