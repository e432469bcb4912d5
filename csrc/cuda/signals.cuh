// The causal form of "NCL", in one launch.
//
// A team of threads goes along each signal, a word for each thread at a time. From piece to piece it carries
// the running sum and count, and how far the last block reaches.
#pragma once

#include "lines.cuh"

namespace structdrop {

// The sum of |x| over some of a signal's real elements, and their number.
struct RunningSum {
  double sum;
  int64_t count;
};

// The elements of a word that its own seeds drop.
SD_DEVICE uint32_t smear_up(uint32_t seeds, int64_t reach) {
  const int within = static_cast<int>(lesser<int64_t>(reach, kWord - 1));
#pragma unroll 1
  for (int grown = 0; grown < within; grown = 2 * grown + 1)
    seeds |= seeds << lesser(grown + 1, within - grown);
  return seeds;
}

// The seeds of a word, from the sum over all that comes before it.
template <class T> SD_DEVICE uint32_t seeds_in_signal(const Slot<T>& slot, int size, uint32_t real,
                                                      RunningSum before, const Method& method, uint64_t key,
                                                      const Seeding& seeding, int64_t group, int64_t plane) {
  using W = Wide<T>;
  constexpr W kLargestInverse = static_cast<W>(1 / (sizeof(W) == sizeof(double) ? DBL_MIN : FLT_MIN));
  // Dividing by the most that the count can reach keeps the sum from overflowing.
  const W weight = 1 / static_cast<W>(before.count + kWord);
  W sum = static_cast<W>(before.sum * weight), count = static_cast<W>(before.count);
  uint32_t seeds = 0;
  slot.template for_groups<false>(size, [&](int first, auto& x) {
    for (int k = 0; k < kGroup; ++k) {
      if (real >> first >> k & 1) sum += magnitude(x[k]) * weight, ++count;
      // As inverse_mean() has it, but with one division. A sum that is NaN stays so, until fmaxf gives 0.
      const W inverse = lesser(kLargestInverse, count * weight / sum);
      x[k] = fmaxf(static_cast<float>(magnitude(x[k]) * inverse), 0);
    }
    bound(x, method);
    seeds |= seeds_in_group(key, group++, plane, x, seeding) << first;
  });
  return (seeds | seeding.everything) & real;
}

// y = x * kept * (1 - seed_rate) ** -B, where a seed at t drops t to t + B - 1. An element is a seed if
// draw < seed_rate * min(|x| / running_mean|x|, max_saliency).
template <class T> SD_KERNEL_FOR(T)
signals_kernel(const CausalJob job, const Method method, const LineTiling tiling, Divisor strips) {
  using W = Wide<T>;
  const Lines<T> lines(tiling, shared_memory() + kScanBytes);
  const int block = blockIdx.x, sample = strips.quotient(block);
  const int64_t first_channel = int64_t{block % strips} * tiling.lines, channel = first_channel + lines.line;
  const int signals = static_cast<int>(lesser<int64_t>(job.channels - first_channel, tiling.lines));
  const int64_t plane = method.first_plane + sample * job.channels + channel;
  const int64_t reach = lesser(job.later_rows, job.rows);
  const Seeding seeding(method);
  const uint64_t key = *method.key;
  const W scale = signal_scale<T>(job, method, seeding);
  if (block == 0 && threadIdx.x == 0) *job.scale.at<W>(0, 0) = scale;
  Slot<T>& slot = lines.slots[lines.member];

  RunningSum passed{};
  int64_t dropped_until = 0;  // the end of the last block that began in an earlier piece
#pragma unroll 1
  for (int64_t start = 0; start < job.rows; start += lines.team * kWord) {
    const int length = static_cast<int>(lesser<int64_t>(job.rows - start, lines.team * kWord));
    const int size = lines.line < signals ? length - lines.member * kWord : 0;  // from the thread's word on
    const int64_t position = start + lines.member * kWord, word = position >> 5;
    const uint32_t padding = job.padding && size > 0 ? job.padding[sample * words_in(job.rows) + word] : 0;
    const uint32_t real = lowest(size) & ~padding;
    lines.load(job.x.at<T>(sample, first_channel) + start, job.x.channel, signals, length);

    const W part = slot.sum(size, padding, W{1} / kWord);
    const Scan<double> sums = lines.sum(static_cast<double>(part) * kWord);
    const Scan<int> counts = lines.sum(__popc(real));
    const RunningSum before{passed.sum + sums.before, passed.count + counts.before};
    passed = {passed.sum + sums.total, passed.count + counts.total};
    const uint32_t seeds =
        seeds_in_signal(slot, size, real, before, method, key, seeding, position >> 3, plane);

    // Of the seeds before a word, only the last matters. These are counted from 1, within the piece.
    const Scan<int> last = lines.scan(seeds ? (lines.member + 1) * kWord - __clz(seeds) : 0,
                                      [](int a, int b) { return a > b ? a : b; });
    const int64_t until = last.before ? start + last.before + reach : dropped_until;
    if (last.total) dropped_until = start + last.total + reach;
    const uint32_t dropped = (smear_up(seeds, reach) | lowest(until - position)) & real;

    if (size > 0) job.mask.at<uint32_t>(sample, channel)[word] = dropped;
    slot.apply(size, dropped, padding, scale);
    lines.store(job.y.at<T>(sample, first_channel) + start, job.y.channel, signals, length);
  }
}

template <class T, class Gpu>
void launch_signals(const Gpu& gpu, const CausalJob& job, const Method& method) {
  // A warp for each signal, or more where that would leave a large GPU idle, within 48 KB of shared memory.
  constexpr int kEnoughThreadsLog2 = 17;
  const int most_log2 =
      std::clamp(kEnoughThreadsLog2 - ceil_log2(job.samples * job.channels), 5, 10 - ceil_log2(sizeof(T)));
  const int team_log2 = std::min(ceil_log2(words_in(job.rows)), most_log2);
  const bool by_vectors = is_aligned<T>(job.x) && is_aligned<T>(job.y) && job.rows * sizeof(T) % kAccess == 0;
  const LineTiling tiling = tile_lines<T>(kWord << team_log2, job.channels, team_log2, by_vectors);
  const Divisor strips(divide_up<int64_t>(job.channels, tiling.lines));
  gpu.launch(signals_kernel<T>, job.samples * strips.value, tiling.threads(), kScanBytes + tiling.bytes(),
             job, method, tiling, strips);
}

}  // namespace structdrop
