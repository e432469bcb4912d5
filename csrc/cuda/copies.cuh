// A tile's way into shared memory and out again.
#pragma once

#include "tile.cuh"

namespace structdrop {

// The same kWidth elements in shared memory and in global memory.
template <class T, int kWidth> struct CopyPointers {
  using V = Packed<T, kWidth>;
  V* shared;
  V* global;

  SD_DEVICE CopyPointers(T* shared, T* global)
      : shared(reinterpret_cast<V*>(shared)), global(reinterpret_cast<V*>(global)) {}
};

// The walks below give a thread its share of a tile. Each calls visit(first, end, stride, pointers_of), which
// is to move pointers_of(i) for i from `first` to `end`, `stride` apart.

// Vectors go in the order of the slabs, so that they too meet each bank once.
template <int kWidth, class Tile, class T, class Visit>
SD_DEVICE void walk_slabs(const Tile& tile, T* global, int64_t step, Visit visit) {
  const Tiling& tiling = tile.tiling;
  const int within = threadIdx.x % kWarp * kWidth, n = threadIdx.x / kWarp * kWarp + within % kWarp;
  const int column = n & (tiling.planes - 1), top = (n >> tiling.planes_log2) * kGroup;
  if (column >= tile.planes) return;
  // In bytes, so that each address takes one product.
  char* const start = reinterpret_cast<char*>(global + column);
  const int64_t global_row = held(step * Tile::kBytes);
  const int shared_row = tiling.planes * Tile::kBytes;
#pragma unroll 1
  for (int k = within / kWarp, left = kGroup / kWidth; left; k += kWidth, --left) {
    const int address = shared_address(Tile::in_slabs(n, k) * Tile::kBytes - (top + k) * shared_row);
    visit(top + k, tile.size, tiling.team * kGroup, [&](int row) {
      return CopyPointers<T, kWidth>(shared_at<T>(address + row * shared_row),
                                     reinterpret_cast<T*>(start + static_cast<uint32_t>(row) * global_row));
    });
  }
}

// Single elements go in the order of global memory, so that a warp's are adjacent there.
template <class Tile, class T, class Visit>
SD_DEVICE void walk_interleaved(const Tile& tile, T* global, int64_t step, Visit visit) {
  visit(tile.own, tile.size, tile.tiling.team, [&](int row) {
    const int executor = Tile::in_slabs((row >> 3 << tile.tiling.planes_log2) + tile.lane, row & 7);
    return CopyPointers<T, 1>(tile.shared + executor, global + row * step + tile.lane);
  });
}

// Such a tile has one plane, since a plane's rows do not lie end to end.
template <int kWidth, class Tile, class T, class Visit>
SD_DEVICE void walk_rows(const Tile& tile, T* global, int64_t step, Visit visit) {
  const int64_t row = tile.first ? tile.first / tile.job.row : 0, gap = step - tile.job.row;
  const int column = static_cast<int>(tile.first - row * tile.job.row);
  global += row * step + column;
  visit(threadIdx.x * kWidth, tile.size, blockDim.x * kWidth, [&](int i) {
    return CopyPointers<T, kWidth>(tile.shared + i, global + i + tile.tiling.row.quotient(column + i) * gap);
  });
}

// One run of memory: vectors, and single elements before the first of them and after the last.
template <int kWidth, class Tile, class T, class Visit>
SD_DEVICE void walk_run(const Tile& tile, T* global, int64_t skew, Visit visit) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(global);
  const bool alike = ((address ^ tile.misalignment) | skew) % kAccess == 0;
  const int length = tile.planes * tile.size, to_boundary = static_cast<int>(-address % kAccess / sizeof(T));
  const int head = alike && to_boundary < length ? to_boundary : length, body = (length - head) & -kWidth;
  visit(head + threadIdx.x * kWidth, head + body, blockDim.x * kWidth,
        [&](uint32_t i) { return CopyPointers<T, kWidth>(tile.shared + i, global + i); });
  visit(threadIdx.x, length - body, blockDim.x, [&](int i) {
    i += i < head ? 0 : body;
    return CopyPointers<T, 1>(tile.shared + i, global + i);
  });
}

// Takes 16 bytes at a time where `view` is aligned, and so is a tensor that lies `skew` bytes from it.
template <bool kMayHaveRows, class Tile, class Visit>
SD_DEVICE void walk(const Tile& tile, const View& view, int64_t skew, Visit visit) {
  using T = typename Tile::T;
  constexpr int kWidth = kAccess / sizeof(T);
  T* const global = tile.corner(view);
  const auto aligned = [&](int64_t row) {
    return (reinterpret_cast<uintptr_t>(global) | skew | (view.step | row) * sizeof(T)) % kAccess == 0;
  };
  if constexpr (Tile::kInterleaved) {
    aligned(tile.planes) ? walk_slabs<kWidth>(tile, global, view.step, visit)
                         : walk_interleaved(tile, global, view.step, visit);
  } else if (kMayHaveRows && tile.by_rows()) {
    aligned(tile.job.row) ? walk_rows<kWidth>(tile, global, view.step, visit)
                          : walk_rows<1>(tile, global, view.step, visit);
  } else {
    walk_run<kWidth>(tile, global, skew, visit);
  }
}

// relu(x + residual) must pass through registers, so a thread asks for several vectors before it uses any.
template <class Tile> SD_DEVICE void load_rectified(const Tile& tile) {
  const int64_t skew = tile.tiling.to_residual;
  walk<false>(tile, tile.job.x, skew, [&](int first, int end, int stride, auto pointers_of) {
    using V = typename decltype(pointers_of(0))::V;
    constexpr int kInFlight = sizeof(V) == kAccess ? 4 : 1;
#pragma unroll 1
    for (int i = first; i < end; i += kInFlight * stride) {
      V xs[kInFlight], residuals[kInFlight] = {};
      for (int j = 0; j < kInFlight; ++j) {
        if (i + j * stride >= end) continue;
        const V* x = pointers_of(i + j * stride).global;
        xs[j] = *x;
        if (tile.job.residual)
          residuals[j] = *reinterpret_cast<const V*>(reinterpret_cast<const char*>(x) + skew);
      }
      for (int j = 0; j < kInFlight; ++j)
        if (i + j * stride < end) *pointers_of(i + j * stride).shared = V::add_relu(xs[j], residuals[j]);
    }
  });
}

// A walk's `visit` for copying to shared memory. The copies have landed after finish_copies().
// Under 4 bytes they must pass through registers, and a thread asks for kInFlight before it waits for any.
template <int kInFlight> struct CopyIn {
  template <class PointersOf>
  SD_DEVICE void operator()(int first, int end, int stride, PointersOf pointers_of) const {
    using V = typename decltype(pointers_of(0))::V;
    if constexpr (sizeof(V) >= 4) {
#pragma unroll 1
      for (int i = first; i < end; i += stride) start_copy(pointers_of(i).shared, pointers_of(i).global);
    } else {
#pragma unroll 1
      for (int i = first; i < end; i += kInFlight * stride) {
        V xs[kInFlight];
        for (int j = 0; j < kInFlight; ++j)
          if (i + j * stride < end) xs[j] = *pointers_of(i + j * stride).global;
        for (int j = 0; j < kInFlight; ++j)
          if (i + j * stride < end) *pointers_of(i + j * stride).shared = xs[j];
      }
    }
  }
};

struct CopyOut {
  template <class PointersOf>
  SD_DEVICE void operator()(int first, int end, int stride, PointersOf pointers_of) const {
#pragma unroll 1
    for (int i = first; i < end; i += stride) {
      const auto pointers = pointers_of(i);
      *pointers.global = *pointers.shared;
    }
  }
};

template <class Tile> SD_DEVICE void start_copies(const Tile& tile) {
  walk<true>(tile, tile.job.x, 0, CopyIn<1>{});
}

// Brings the layer's input to shared memory. Any copies that the thread started earlier land too.
template <class Tile> SD_DEVICE void load(const Tile& tile) {
  tile.job.relu ? load_rectified(tile) : start_copies(tile);
  finish_copies();
  __syncthreads();
}

template <class Tile> SD_DEVICE void store(const Tile& tile) {
  __syncthreads();
  walk<true>(tile, tile.job.y, 0, CopyOut{});
}

}  // namespace structdrop
