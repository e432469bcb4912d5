// The steps of the definition, on a tile and a mask that are in shared memory.
#pragma once

#include "../rates.h"
#include "copies.cuh"

namespace structdrop {

SD_DEVICE float magnitude(float x) { return fabsf(x); }
SD_DEVICE double magnitude(double x) { return fabs(x); }

// A word whose highest bit says whether x is zero: only then is its magnitude under the least subnormal.
SD_DEVICE uint32_t sign_if_zero(float x) { return __float_as_uint(fabsf(x) - FLT_TRUE_MIN); }
SD_DEVICE uint32_t sign_if_zero(double x) { return x == 0 ? ~0u : 0; }

// A bit for each element of a tile's planes, set for padding.
struct Padding : Bits {
  static constexpr bool kAny = true;
};

struct NoPadding {
  static constexpr bool kAny = false;
  SD_DEVICE uint32_t operator[](int) const { return 0; }
  SD_DEVICE uint32_t byte(int) const { return 0; }
};

// Calls `body` with the tile's bits of padding. Most jobs have none, and get code that never asks.
template <class Team, class Body> SD_DEVICE void with_padding(const Team& team, Body body) {
  const Job& job = team.job;
  if (!Team::kMayBePadded || !job.padding) return body(NoPadding{});
  body(Padding{{const_cast<uint32_t*>(job.padding) + team.sample * words_in(job.size) + (team.first >> 5)}});
}

template <class W, int kCount> SD_DEVICE constexpr int count_of(const W (&)[kCount]) { return kCount; }

// What the tile adds to its plane's mean of |x|. Dividing first keeps the sum from overflowing.
template <class Tile> SD_DEVICE typename Tile::W part_of_mean(const Tile& tile) {
  using W = typename Tile::W;
  W part = 0;
  with_padding(tile, [&](auto padding) {
    const W weight = padding.kAny ? 1 / static_cast<W>(tile.job.count(tile.sample))
                                  : static_cast<W>(tile.tiling.inverse_size);
    tile.for_own_elements([&](int group, int first, auto& x) {
      const uint32_t skipped = padding.byte(group) >> first;
      for (int k = 0; k < count_of(x); ++k) part += magnitude(skipped >> k & 1 ? 0 : x[k]) * weight;
    });
  });
  return tile.sum(part);
}

template <class W, int kCount> SD_DEVICE void bound(W (&saliencies)[kCount], const Method& method) {
  for (W& each : saliencies) each = fminf(static_cast<float>(each), static_cast<float>(method.max_saliency));
}

// A bit for each seed among the first elements of a group. An element's chance is its weight, which is not
// NaN, times the seed rate.
template <class W, int kCount> SD_DEVICE uint32_t seeds_in_group(uint64_t key, uint64_t group, uint64_t plane,
                                                                 const W (&weights)[kCount],
                                                                 const Seeding& seeding) {
  uint32_t words[4], byte = 0;
  philox_at(key, group, plane, words);
  // Shifting in a sign takes one instruction, where compare, select and OR take three.
  for (int k = kCount - 1; k >= 0; --k) {
    const float excess =
        static_cast<float>(draw_of(words, k)) - static_cast<float>(weights[k]) * seeding.threshold;
    byte = shift_in(__float_as_uint(excess), byte, 1);
  }
  return byte;
}

// Sets the bits of seeds. Those past the plane's end may hold anything.
template <class Tile> SD_DEVICE void draw_seeds(const Tile& tile, const Method& method, uint64_t key,
                                                const Seeding& seeding, typename Tile::W inverse, Bits bits) {
  const int64_t plane = method.draws_for(tile.plane());
  const int groups = (tile.size + kGroup - 1) >> 3;
  const auto seeds = [&](int group, const auto& weights) {
    // A plane's later tiles begin at multiples of a power of two, so nothing would carry.
    return seeds_in_group(key, tile.first >> 3 | static_cast<uint32_t>(group), plane, weights, seeding);
  };
  if (method.salient) {
    // With no inverse there are no seeds. x may then hold a NaN, whose sign says nothing.
    const uint32_t possible = held(inverse > 0 ? 0xFF : 0);
    const auto draw = [&](int group, auto& x, auto bounded) {
      tile.read(group, 0, x);
      for (auto& each : x) each = magnitude(each) * inverse;
      if (decltype(bounded)::value) bound(x, method);
      bits.byte(group) = (seeds(group, x) & possible) | seeding.everything;
    };
    // A square map with an odd side ends in a group of one element, which needs far less work.
    const bool ends_in_one = Tile::kWidth == 1 && (tile.size & 7) == 1;
    const auto draw_whole_groups = [&](auto bounded) {
      return tile.for_own(groups - ends_in_one, [&](int group) {
        typename Tile::W x[kGroup];
        draw(group, x, bounded);
      });
    };
    // Maps mostly have no bound, and get a loop that spends nothing on one.
    const int next =
        method.bounded ? draw_whole_groups(std::true_type{}) : draw_whole_groups(std::false_type{});
    typename Tile::W last[Tile::kWidth];
    if (ends_in_one && next == groups - 1) draw(next, last, std::true_type{});
  } else {
    const float ones[kGroup] = {1, 1, 1, 1, 1, 1, 1, 1};
    tile.for_own(groups, [&](int group) { bits.byte(group) = seeds(group, ones) | seeding.everything; });
  }
  with_padding(tile, [&](auto padding) {
    if (padding.kAny) tile.for_own(groups, [&](int group) { bits.byte(group) &= ~padding.byte(group); });
  });
}

// Writes out the tile's words of a mask or a gate.
template <class Tile> SD_DEVICE void store_bits(const Tile& tile, Bits bits, const View& mask) {
  const MaskWords to = tile.words_of(mask);
  tile.for_own(words_in(tile.size), [&](int word) { to[word] = bits[word] & tile.within(word); });
}

// Masks and scales the tile, and stores it. With a ReLU it stores the gate too, which it gathers in `spare`.
template <class Tile> SD_DEVICE void apply(const Tile& tile, Bits bits, typename Tile::W scale, Bits spare) {
  const auto mask = [&](auto padding, auto gated) {
    tile.for_own_elements([&](int group, int first, auto& x) {
      const uint32_t passed = padding.byte(group) >> first, dropped = bits.byte(group) >> first & ~passed;
      uint32_t zeros = 0;
      for (int k = count_of(x) - 1; k >= 0; --k) {
        x[k] = dropped >> k & 1 ? 0 : x[k];
        zeros = shift_in(sign_if_zero(x[k]), zeros, 1);
        x[k] = passed >> k & 1 ? x[k] : x[k] * scale;
      }
      if (decltype(gated)::value) spare.byte(group) = (first ? spare.byte(group) : 0) | zeros << first;
      tile.write(group, first, x);
    });
  };
  if (tile.job.relu) {
    mask(NoPadding{}, std::true_type{});
  } else {
    with_padding(tile, [&](auto padding) { mask(padding, std::false_type{}); });
  }
  store(tile);
  if (tile.job.relu) store_bits(tile, spare, tile.job.gate);
}

}  // namespace structdrop
