// The kernels that work on tokens: Attention Dropout's two, and the one that finds padding.
#pragma once

#include "../token_sampling.h"
#include "../padding.h"
#include "tile.cuh"

namespace structdrop {

// padding = pack(not real), count = the real elements, and seed_rate = 1 - (1 - p) ** (1 / cover), by sample.
//
// Each thread fills one word of padding. A sample's first warp also computes the count and the seed rate.
template <int = 0> SD_KERNEL padding_kernel(const PaddingJob job, int64_t blocks_a_sample) {
  const int64_t sample = blockIdx.x / blocks_a_sample;
  const int64_t word = thread_in_grid() - sample * blocks_a_sample * blockDim.x;
  if (word < words_in(job.tokens * job.row)) store_padding(job, sample, word);
  if (word >= kWarp) return;
  TokenCounts counts{};
  for (int64_t token = word; token < job.tokens; token += kWarp) count_token(job, sample, token, counts);
  counts = {sum_over_warp(counts.real),
            {sum_over_warp(counts.reaching[0]), sum_over_warp(counts.reaching[1])}};
  if (word == 0) store_count_and_rate(job, sample, counts);
}

template <class T, int kWidth> struct alignas(kWidth == 1 ? sizeof(T) : kAccess) Piece {
  T elements[kWidth];
};

// y = dropped ? 0 : x, and dots = sum(x * other) over each token's channels.
//
// A warp takes one token, and a thread moves kWidth channels at a time.
template <class T, class Other, int kWidth>
SD_KERNEL copy_tokens_kernel(const TokenJob job, const DotProducts products, const bool* dropped) {
  const int64_t index = thread_in_grid() / kWarp, sample = index / job.tokens,
                token = index - sample * job.tokens;
  if (sample >= job.samples) return;
  const auto* x = reinterpret_cast<const Piece<T, kWidth>*>(job.x.at<T>(sample, token));
  auto* y = reinterpret_cast<Piece<T, kWidth>*>(job.y.at<T>(sample, token));
  const bool zero = dropped && dropped[index];
  Wide<T> dot = 0;
#pragma unroll 2
  for (int64_t i = threadIdx.x % kWarp; i * kWidth < job.channels; i += kWarp) {
    const Piece<T, kWidth> piece = x[i];
    if (products.dots) {
      const auto other =
          reinterpret_cast<const Piece<Other, kWidth>*>(products.other.at<Other>(sample, token))[i];
      for (int k = 0; k < kWidth; ++k) dot += widen(piece.elements[k]) * widen(other.elements[k]);
    }
    y[i] = zero ? Piece<T, kWidth>{} : piece;
  }
  dot = sum_over_warp(dot);
  if (products.dots && threadIdx.x % kWarp == 0) static_cast<Wide<T>*>(products.dots)[index] = dot;
}

// Bit i is lane i's flag.
SD_DEVICE uint32_t ballot(bool flag) { return sum_over_warp(uint32_t{flag} << threadIdx.x % kWarp); }

// dropped = top_k(gumbel_noise - scores), with k = max(floor(p * real tokens), 1), and y[dropped] = 0.
//
// A block ranks 32 tokens, one in each lane. Each of its warps compares them with part of the sample.
template <class T> SD_KERNEL choose_tokens_kernel(const TokenJob job, const TokenSampling sampling) {
  using W = Wide<T>;
  const int tokens = static_cast<int>(job.tokens), lane = threadIdx.x % kWarp, threads = blockDim.x;
  const int64_t sample = blockIdx.x / words_in(tokens), offset = sample * tokens;
  const int first = static_cast<int>(blockIdx.x - sample * words_in(tokens)) * kWarp, own = first + lane;
  const W* scores = static_cast<const W*>(sampling.scores) + offset;
  const auto is_real = [&](int token) {
    return token < tokens && (!sampling.real || sampling.real[offset + token]);
  };

  // `guarded` is how many tokens it takes to hold the prefix.
  int real = 0, guarded = 0;
  for (int start = 0; start < tokens; start += kWarp) {
    const uint32_t flags = ballot(is_real(start + lane));
    guarded += real + __popc(flags & lowest(lane)) < sampling.prefix;
    real += __popc(flags);
  }
  guarded = sum_over_warp(guarded);
  // NaN, for a token that is no candidate, goes before none.
  const auto priority_of = [&](int token) -> W {
    return is_real(token) && token >= guarded ? priority(scores[token], *sampling.key, sample, token) : NAN;
  };

  const W mine = priority_of(own);
  int rank = 0;
  for (int start = threadIdx.x - lane; start < tokens; start += threads) {
    const W offered = priority_of(start + lane);
    for (int distance = 0; distance < kWarp; ++distance)
      rank += goes_first(__shfl_xor_sync(~0u, offered, distance), start + (lane ^ distance), mine, own);
  }
  int* ranks = reinterpret_cast<int*>(shared_memory());
  ranks[threadIdx.x] = rank;
  __syncthreads();
  rank = 0;
  for (int part = lane; part < threads; part += kWarp) rank += ranks[part];

  const bool candidate = mine == mine, chosen = candidate && rank < tokens_to_drop(sampling.p.value(), real);
  if (threadIdx.x < kWarp && own < tokens) {
    sampling.dropped[offset + own] = chosen;
    static_cast<W*>(sampling.logits)[offset + own] = candidate ? -scores[own] : -INFINITY;
  }
  for (uint32_t left = ballot(chosen); left; left &= left - 1) {
    T* y = job.y.at<T>(sample, first + __popc(~left & (left - 1)));
    for (int64_t c = threadIdx.x; c < job.channels; c += threads) y[c] = T{};
  }
}

}  // namespace structdrop
