// The chance of a seed, and the scale.
#pragma once

#include <cfloat>
#include <type_traits>

#include "job.h"

namespace structdrop {

// In the per-token form, a key with less than this probability counts as hidden from the query.
constexpr float kLeastVisible = 0x1p-100f;

struct Seeding {
  double seed_rate;
  float threshold;      // the seed rate, on the scale of a draw
  uint32_t everything;  // all ones if p == 1, which drops even what could not be a seed

  SD_INLINE Seeding(const Job& job, const Method& method, int64_t sample)
      : Seeding(method, job.padding ? sample : 0) {}

  SD_INLINE explicit Seeding(const Method& method, int64_t sample = 0)
      : seed_rate(method.seed_rate.value(sample)),
        threshold(static_cast<float>(seed_rate) * 4294967296.0f),
        everything(method.fraction && seed_rate == 1 ? ~0u : 0u) {}
};

// A subnormal mean counts as the least normal one.
template <class W> SD_INLINE W normal_mean(W mean) {
  const W least = static_cast<W>(sizeof(W) == sizeof(double) ? DBL_MIN : FLT_MIN);
  return mean > least ? mean : least;
}

// Zero, which gives no seeds, where the mean is zero or not finite.
template <class W> SD_INLINE W inverse_mean(W mean) { return mean > 0 ? 1 / normal_mean(mean) : 0; }

SD_INLINE bool is_counted(Rescale rescale) {
  return rescale == Rescale::kPlane || rescale == Rescale::kBatch;
}

// The real elements of all planes.
SD_INLINE int64_t total_count(const Job& job) {
  if (!job.counts) return job.samples * job.channels * job.size;
  int64_t count = 0;
  for (int64_t sample = 0; sample < job.samples; ++sample) count += job.counts[sample];
  return count * job.channels;
}

template <class W, class Index>
SD_INLINE W scale_of(Rescale rescale, Index count, Index dropped, double seed_rate) {
  if (is_counted(rescale))
    return static_cast<W>(count) / static_cast<W>(count > dropped ? count - dropped : 1);
  return rescale == Rescale::kExpected && seed_rate < 1 ? 1 / static_cast<W>(1 - seed_rate) : 1;
}

// One over the chance that no seed's block reaches an element of a signal, unless that could overflow.
template <class T>
SD_INLINE Wide<T> signal_scale(const CausalJob& job, const Method& method, const Seeding& seeding) {
  constexpr double kLeastKept = std::is_same_v<T, Float16> ? 0x1p-8 : 1e-30;
  double power = 1 - static_cast<double>(static_cast<float>(seeding.seed_rate)), kept = 1;
  for (int block = static_cast<int>(job.later_rows) + 1; block; block >>= 1, power *= power)
    if (block & 1) kept *= power;
  return is_counted(method.rescale) && kept > kLeastKept ? static_cast<Wide<T>>(1 / kept) : 1;
}

}  // namespace structdrop
