// Adjacent elements, which a thread loads and stores as one.
#pragma once

#include <type_traits>

#include "tiling.h"

namespace structdrop {

SD_DEVICE float widen(float x) { return x; }
SD_DEVICE double widen(double x) { return x; }
SD_DEVICE void narrow(float x, float& to) { to = x; }
SD_DEVICE void narrow(double x, double& to) { to = x; }

template <class T, int kWidth> struct alignas(kWidth * sizeof(T) < kAccess ? kWidth * sizeof(T) : kAccess)
    Packed {
  using W = Wide<T>;

  // 16-bit elements stay two to a register, where one instruction serves both.
  static constexpr bool kPaired = sizeof(T) == 2 && kWidth > 1;
  static constexpr int kParts = kPaired ? kWidth / 2 : kWidth;
  std::conditional_t<kPaired, uint32_t, T> parts[kParts];

  SD_DEVICE void unpack(W* to) const {
    for (int i = 0; i < kParts; ++i) {
      if constexpr (kPaired) {
        widen_pair(parts[i], to + 2 * i, T{});
      } else {
        to[i] = widen(parts[i]);
      }
    }
  }

  static SD_DEVICE Packed pack(const W* from) {
    Packed packed;
    for (int i = 0; i < kParts; ++i) {
      if constexpr (kPaired) {
        packed.parts[i] = narrow_pair(from + 2 * i, T{});
      } else {
        narrow(from[i], packed.parts[i]);
      }
    }
    return packed;
  }

  // relu(a + b). The sum is rounded as torch's is, and NaN stays NaN.
  static SD_DEVICE Packed add_relu(Packed a, const Packed& b) {
    if constexpr (kPaired && kAddsPairs<T>) {
      for (int i = 0; i < kParts; ++i) a.parts[i] = add_relu_pair(a.parts[i], b.parts[i], T{});
      return a;
    } else {
      W sums[kWidth], others[kWidth];
      a.unpack(sums), b.unpack(others);
      for (int k = 0; k < kWidth; ++k) sums[k] = sums[k] + others[k] < 0 ? 0 : sums[k] + others[k];
      return pack(sums);
    }
  }
};

}  // namespace structdrop
