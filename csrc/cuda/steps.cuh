// The steps of the definition, as one thread takes them.
#pragma once

#include <type_traits>

#include "../rates.h"
#include "tile.cuh"

namespace structdrop {

SD_DEVICE float magnitude(float x) { return fabsf(x); }
SD_DEVICE double magnitude(double x) { return fabs(x); }

// What the tile adds to its plane's mean of |x|. Dividing first keeps the sum from overflowing.
template <class Tile> SD_DEVICE typename Tile::W part_of_mean(const Tile& tile, int64_t count) {
  using W = typename Tile::W;
  const W weight = 1 / static_cast<W>(count);
  W part = 0;
  tile.for_own(tile.groups(), [&](int group) {
    W x[kGroup];
    tile.read(group, x);
    if (const uint32_t padding = tile.padding_of_group(group))
      for (int k = 0; k < kGroup; ++k) x[k] = padding >> k & 1 ? 0 : x[k];
    for (int k = 0; k < kGroup; ++k) part += magnitude(x[k]) * weight;
  });
  return tile.sum(part);
}

// A group's byte of seeds, with none in padding or past the plane's end.
template <class Tile> SD_DEVICE uint32_t seeds(const Tile& tile, int group, const Method& method,
                                               uint64_t key, const Odds& odds, typename Tile::W inverse) {
  uint32_t words[4];
  philox_at(key, (tile.first >> 3) + group, method.draws_for(tile.plane()), words);
  uint32_t byte = 0;
  // Shifting in a sign takes one instruction, where compare, select and OR take three.
  const auto add = [&](int k, float weight) {
    byte = byte << 1 | __float_as_uint(static_cast<float>(draw_of(words, k)) - weight * odds.threshold) >> 31;
  };
  if (!method.salient) {
    for (int k = kGroup - 1; k >= 0; --k) add(k, 1);
  } else {
    typename Tile::W x[kGroup];
    tile.read(group, x);
    for (int k = kGroup - 1; k >= 0; --k) add(k, static_cast<float>(magnitude(x[k]) * inverse));
    byte = inverse > 0 ? byte : 0;  // x may then hold a NaN, whose sign says nothing
  }
  return (byte | odds.everything) & tile.within(group) & ~tile.padding_of_group(group);
}

// One plane's mask, in shared or global memory.
template <class Index> struct Bits {
  uint32_t* first;
  Index step, size;

  SD_DEVICE uint32_t& operator[](Index word) const { return first[word * step]; }
  SD_DEVICE uint8_t& byte(Index group) const {
    return reinterpret_cast<uint8_t*>(&(*this)[group >> 2])[group & 3];
  }
  SD_DEVICE uint32_t or_zero(Index word) const {
    using Unsigned = std::make_unsigned_t<Index>;
    return static_cast<Unsigned>(word) < static_cast<Unsigned>(words_in(size)) ? (*this)[word] : 0;
  }

  // One word after one pass.
  SD_DEVICE uint32_t dilated(Index word, const Pass& pass) const {
    const Index period = static_cast<Index>(pass.period), margin = static_cast<Index>(pass.margin);
    // On the outermost axis a plane is one line, and zeros stand beyond its ends already.
    if (period == size && !margin) return grow((*this)[word], word, pass, [](Index) { return ~0u; });
    const Lines<Index> lines(word, period);
    return grow((*this)[word] & (margin ? lines.reached(0, margin) : ~0u), word, pass,
                [&](Index shift) { return lines.reached(shift, margin); });
  }

  template <class Reached>
  SD_DEVICE uint32_t grow(uint32_t grown, Index word, const Pass& pass, Reached reached) const {
    // Unrolled, since an index unknown to the compiler would move the shifts to local memory.
#pragma unroll
    for (int i = 0; i < kMostShifts; ++i) {
      if (i == pass.count) break;
      const Index shift = static_cast<Index>(pass.shifts[i]);
      const Move<Index> move(shift);
      grown |= move.join(or_zero(word + move.offset), or_zero(word + move.offset + 1)) & reached(shift);
    }
    return grown & within_plane(word, size);
  }
};

// Fills every byte of the tile's words, so that none is left unset past the plane's end.
template <class Tile, class Index, class Draw>
SD_DEVICE void store_bytes(const Tile& tile, const Bits<Index>& bits, Draw draw) {
  tile.for_own(4 * words_in(tile.size),
               [&](int group) { bits.byte(group) = group < tile.groups() ? draw(group) : 0; });
}

// A group's byte of the gate: what is dropped, and what the ReLU made zero.
template <class Tile> SD_DEVICE uint32_t gate_of_group(const Tile& tile, int group, uint32_t dropped) {
  typename Tile::W x[kGroup];
  tile.read(group, x);
  for (int k = 0; k < kGroup; ++k) dropped |= x[k] == 0 ? 1u << k : 0;
  return dropped & tile.within(group);
}

template <class Tile>
SD_DEVICE void mask_group(const Tile& tile, int group, uint32_t dropped, typename Tile::W scale) {
  typename Tile::W x[kGroup];
  tile.read(group, x);
  if (const uint32_t padding = tile.padding_of_group(group)) {
    for (int k = 0; k < kGroup; ++k) x[k] = padding >> k & 1 ? x[k] : (dropped >> k & 1 ? 0 : x[k]) * scale;
  } else {
    for (int k = 0; k < kGroup; ++k) x[k] = (dropped >> k & 1 ? 0 : x[k]) * scale;
  }
  tile.write(group, x);
}

}  // namespace structdrop
