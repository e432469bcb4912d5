// Attention Dropout.
#pragma once

#include "../lottery.h"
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

template <class T> void copy_tokens(const TokenJob& job, const Products& products, const bool* dropped) {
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

template <class T> void choose_tokens(const TokenJob& job, const Lottery& lottery) {
  using W = Wide<T>;
  using Ticket = std::pair<W, int64_t>;
  const int threads = threads_for(job.samples * job.tokens * job.channels, job.executor.threads);
  const Scratch<Ticket> scratch(threads, job.tokens);
  in_parallel(threads, job.samples, [&](int64_t sample, int thread) {
    const int64_t first = sample * job.tokens;
    Ticket *tickets = scratch[thread], *end = tickets;
    int64_t real = 0;
    for (int64_t token = 0; token < job.tokens; ++token) {
      const W score = static_cast<const W*>(lottery.scores)[first + token];
      const bool candidate = (!lottery.real || lottery.real[first + token]) && ++real > lottery.prefix;
      if (candidate) *end++ = {priority(score, *lottery.key, sample, token), token};
      static_cast<W*>(lottery.logits)[first + token] = candidate ? -score : -INFINITY;
      lottery.dropped[first + token] = false;
    }
    Ticket* last = tickets + std::min<int64_t>(tokens_to_drop(lottery.p.value(), real), end - tickets);
    std::nth_element(tickets, last, end, [](const Ticket& a, const Ticket& b) {
      return goes_first(a.first, a.second, b.first, b.second);
    });
    for (const Ticket* ticket = tickets; ticket < last; ++ticket) {
      lottery.dropped[first + ticket->second] = true;
      std::memset(job.y.at<T>(sample, ticket->second), 0, job.channels * sizeof(T));
    }
  });
}

}  // namespace structdrop
