// How a tile lies in shared memory, and how a thread reads and writes its groups there.
//
// A planar tile lies as it does in global memory, and as far past a 16-byte boundary.
//
// An interleaved one is a series of slabs. A slab holds the 32 groups that a warp works on at once, as 8 rows
// of 32 elements, with a group in each column. So however many planes the strip has, no two threads want the
// same bank, and a group's elements are a constant distance apart.
#pragma once

#include "packed.cuh"
#include "team.cuh"

namespace structdrop {

template <class Element, Access kHow> class Tile : public Team<kHow == Access::kWhole> {
 public:
  using T = Element;
  using W = Wide<T>;
  static constexpr bool kInterleaved = kHow == Access::kInterleaved, kMayBePadded = !kInterleaved;
  static constexpr int kBytes = sizeof(T);
  // The elements in one access.
  static constexpr int kWidth = kHow == Access::kWhole ? kGroup : kHow == Access::kHalves ? kGroup / 2 : 1;

  SD_DEVICE Tile(const Job& job, const Tiling& tiling, Extent extent)
      : Team<kHow == Access::kWhole>(job, tiling, extent) {
    const bool aligned = kInterleaved || kHow == Access::kWhole || by_rows();
    misalignment = aligned ? 0 : reinterpret_cast<uintptr_t>(corner(job.x)) % kAccess;
    shared = reinterpret_cast<T*>(shared_memory() + misalignment);
    pitch_ = kGroup * kBytes * (kInterleaved ? tiling.planes : 1);
    plane_ = shared_address(kInterleaved ? in_slabs(threadIdx.x, 0) * kBytes - this->member * pitch_
                                         : misalignment + this->lane * tiling.span * kBytes);
  }

  SD_DEVICE bool by_rows() const { return !kInterleaved && kHow != Access::kHalves && this->job.row; }

  // Where the tile begins in global memory. By rows, where its plane does.
  SD_DEVICE T* corner(const View& view) const {
    if (kInterleaved) return view.at<T>(this->sample, 0, this->first) + this->first_channel;
    return view.at<T>(this->sample, this->first_channel) + (by_rows() ? 0 : this->first);
  }

  // The place of element k of the n-th group of an interleaved tile, counting across planes first.
  static SD_DEVICE int in_slabs(int n, int k) {
    return (n & -kWarp) * kGroup + k * kWarp + (n & (kWarp - 1));
  }

  // Calls body(group, k, x) with the thread's own elements, where x is an array of them that begins at
  // element k of a group. It is the whole group, except that a plane's last few come an access at a time.
  template <class Body> SD_DEVICE void for_own_elements(Body body) const {
    const int whole = this->size >> 3;
    const int next = this->for_own(whole, [&](int group) {
      W x[kGroup];
      read(group, 0, x);
      body(group, 0, x);
    });
    const int rest = kHow != Access::kWhole && next == whole ? this->size & 7 : 0;
#pragma unroll 1
    for (int k = 0; k < rest; k += kWidth) {
      W x[kWidth];
      read(whole, k, x);
      body(whole, k, x);
    }
  }

  template <int kCount> SD_DEVICE void read(int group, int k, W (&x)[kCount]) const {
    for (int i = 0; i < kCount; i += kWidth) Part{at(group, k + i)}.unpack(x + i);
  }

  template <int kCount> SD_DEVICE void write(int group, int k, const W (&y)[kCount]) const {
    for (int i = 0; i < kCount; i += kWidth) at(group, k + i) = Part::pack(y + i);
  }

  T* shared;
  int misalignment;  // of `shared`, in bytes

 private:
  using Part = Packed<T, kWidth>;

  // Only for the thread's own groups.
  SD_DEVICE Part& at(int group, int k) const {
    return *shared_at<Part>(plane_ + group * pitch_ + k * kBytes * (kInterleaved ? kWarp : 1));
  }

  int plane_, pitch_;  // the thread's group g is at the address plane_ + g * pitch_
};

}  // namespace structdrop
