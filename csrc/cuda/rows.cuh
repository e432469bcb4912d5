// The causal form of Tokens and AttentionMap, in one launch.
//
// A block of threads takes a band of one plane's rows, and goes down it some rows at a time. Of the rows that
// it has passed it keeps only the seeds, in a ring. A band begins with a halo: the last rows of the band
// before, whose seeds it draws again.
#pragma once

#include "lines.cuh"

namespace structdrop {

struct Bands {
  LineTiling tiling;
  Divisor channels, count;  // the planes of a sample, and the bands of a plane
  int64_t rows, halo;       // in a band, and how many of those are its halo. A plane's first band has none.
  Reach along_row;          // cut to the row's length
  int64_t ring_rows;        // a power of two
  int64_t bytes;            // of a block's lines and ring
  double inverse_row;
};

// The steps, for one thread and the row of its team.
template <class T, bool kShared> class Row {
 public:
  using W = Wide<T>;
  using Index = typename Lines<T, kShared>::Index;

  // `number` may be past the band's end.
  SD_DEVICE Row(const CausalJob& job, const Bands& bands, const Lines<T, kShared>& lines, int sample,
                int64_t number, bool exists)
      : job_(job),
        bands_(bands),
        lines_(lines),
        number_(number),
        length_(static_cast<Index>(job.row)),
        words_(words_in(length_)),
        exists_(exists),
        real_(exists && job.real && !job.real[sample * job.rows + number] ? 0 : ~0u),
        padding_(job.padding ? job.padding + int64_t{sample} * words_ : nullptr) {}

  // Marks the elements that count, and returns the inverse of their mean. The whole block calls it.
  SD_DEVICE W find_inverse_mean() {
    const W weight = static_cast<W>(bands_.inverse_row);  // dividing first keeps the sum from overflowing
    W part = 0;
    Index count = 0;
    lines_.for_own(exists_ ? words_ : 0, [&](Index word, Slot<T>& slot) {
      part += padding_ ? slot.sum(left(word), padding_[word], weight) : slot.sum(left(word), 0, weight);
      slot.counted = real(word) & (job_.attention ? slot.visible(left(word)) : ~0u);
      count += __popc(slot.counted);
    });
    count_ = lines_.sum(count).total;
    return inverse_mean(lines_.sum(part).total) * (count_ * weight);
  }

  SD_DEVICE void draw_seeds(const Method& method, uint64_t key, const Odds& odds, int64_t plane, W inverse,
                            uint32_t* ring) const {
    const uint32_t possible = inverse > 0 ? ~0u : 0;
    lines_.for_own(exists_ ? words_ : 0, [&](Index word, const Slot<T>& slot) {
      uint32_t seeds = 0, group = static_cast<uint32_t>(word * (kWord / kGroup));
      slot.template for_groups<false>(left(word), [&](int first, auto& x) {
        for (W& each : x) each = magnitude(each) * inverse;
        bound(x, method);
        seeds |= seeds_in_group(key, uint64_t{static_cast<uint32_t>(number_)} << 32 | group++, plane, x, odds)
                 << first;
      });
      ring[in_ring(0) + word] = ((seeds & possible) | odds.everything) & real(word);
    });
  }

  // From here on, a row of the halo has nothing to do.
  SD_DEVICE void leave_if(bool in_halo) { exists_ &= !in_halo; }

  // Joins the row's seeds with those of the earlier rows whose blocks reach it.
  SD_DEVICE void gather_seeds(const uint32_t* ring) const {
    const Index earlier = static_cast<Index>(lesser(bands_.halo, number_));
    lines_.for_own(exists_ ? words_ : 0, [&](Index word, Slot<T>& slot) {
      uint32_t seeds = 0;
#pragma unroll 1
      for (Index back = 0; back <= earlier; ++back) seeds |= ring[in_ring(back) + word];
      slot.seeds = seeds;
    });
  }

  // Grows those along the row, stores its mask and scale, and applies them. The whole block calls it.
  SD_DEVICE void drop(Rescale rescale, uint32_t* mask, W* saved_scale) const {
    Index dropped = 0;
    lines_.for_own(exists_ ? words_ : 0, [&](Index word, Slot<T>& slot) {
      mask[word] = slot.dropped = reached(word) & real(word);
      dropped += __popc(slot.dropped & slot.counted);
    });
    const W scale = scale_of<W, Index>(rescale, count_ ? count_ : 1, lines_.sum(dropped).total, 0);
    if (exists_ && lines_.member == 0) *saved_scale = scale;
    lines_.for_own(exists_ ? words_ : 0, [&](Index word, Slot<T>& slot) {
      padding_ ? slot.apply(left(word), slot.dropped, padding_[word], scale)
               : slot.apply(left(word), slot.dropped, 0, scale);
    });
  }

 private:
  // The row's elements from the start of a word on.
  SD_DEVICE Index left(Index word) const { return length_ - word * kWord; }

  SD_DEVICE uint32_t real(Index word) const {
    return real_ & lowest(left(word)) & ~(padding_ ? padding_[word] : 0);
  }

  // Where the ring holds the row that is `back` before this one.
  SD_DEVICE Index in_ring(Index back) const {
    return static_cast<Index>((number_ - back) & (bands_.ring_rows - 1)) * words_;
  }

  // The elements of a word that some block reaches. Of another word's seeds, only the nearest matters.
  SD_DEVICE uint32_t reached(Index word) const {
    const Index before = static_cast<Index>(bands_.along_row.before);
    const Index after = static_cast<Index>(bands_.along_row.after);
    const Slot<T>* slots = lines_.slots;
    uint32_t bits = smear_up(slots[word].seeds, after) | smear_down(slots[word].seeds, before);
#pragma unroll 1
    for (Index other = word - 1, reach = after; other >= 0 && reach > 0; --other, reach -= kWord) {
      const uint32_t seeds = slots[other].seeds;
      bits |= lowest(seeds ? reach - __clz(seeds) : 0);
    }
#pragma unroll 1
    for (Index other = word + 1, reach = before; other < words_ && reach > 0; ++other, reach -= kWord) {
      const uint32_t seeds = slots[other].seeds;
      bits |= ~lowest(seeds ? kWord - reach + __ffs(seeds) - 1 : kWord);
    }
    return bits;
  }

  const CausalJob& job_;
  const Bands& bands_;
  const Lines<T, kShared>& lines_;
  const int64_t number_;
  const Index length_, words_;
  bool exists_;
  const uint32_t real_;            // all ones, unless the row is padding
  const uint32_t* const padding_;  // a bit for each padded key, or null
  Index count_;                    // of the elements that count
};

template <class T, bool kShared>
SD_KERNEL rows_kernel(const CausalJob job, const Method method, const Bands bands, char* workspace) {
  using W = Wide<T>;
  using Index = typename Lines<T, kShared>::Index;
  char* const memory = kShared ? shared_memory() + kScanBytes : workspace + blockIdx.x * bands.bytes;
  const Lines<T, kShared> lines(bands.tiling, memory);
  uint32_t* const ring = reinterpret_cast<uint32_t*>(memory + static_cast<Index>(bands.tiling.bytes()));

  // Adjacent blocks take the same rows of adjacent heads, which lie together in Tokens.
  const int block = blockIdx.x, channel = block % bands.channels,
            bands_before = bands.channels.quotient(block);
  const int band = bands_before % bands.count, sample = bands.count.quotient(bands_before);
  const int64_t plane = method.first_plane + sample * job.channels + channel;
  const int64_t first = band * (bands.rows - bands.halo), end = lesser(first + bands.rows, job.rows);
  const int64_t past_halo = band ? first + bands.halo : 0;
  const Index length = static_cast<Index>(job.row);
  const Odds odds(method);
  const uint64_t key = *method.key;

#pragma unroll 1
  for (int64_t top = first; top < end; top += bands.tiling.lines) {
    const int count = static_cast<int>(lesser<int64_t>(end - top, bands.tiling.lines));
    const int in_halo = static_cast<int>(top < past_halo ? lesser<int64_t>(past_halo - top, count) : 0);
    const int64_t number = top + lines.line;
    Row<T, kShared> row(job, bands, lines, sample, number, lines.line < count);
    lines.load(job.x.at<T>(sample, channel, top), job.x.step, count, length);
    row.draw_seeds(method, key, odds, plane, row.find_inverse_mean(), ring);
    row.leave_if(lines.line < in_halo);
    __syncthreads();
    row.gather_seeds(ring);
    __syncthreads();
    row.drop(method.rescale, job.mask.at<uint32_t>(sample, channel, number),
             job.scale.at<W>(sample, channel, number));
    lines.store(job.y.at<T>(sample, channel, top), job.y.step, in_halo, count, length);
  }
}

template <class T> Bands cut_into_bands(const CausalJob& job) {
  constexpr int kMostWordsAThread = sizeof(T) == 2 ? 3 : 1;  // unless a whole block is too few for that
  constexpr int kEnoughBlocks = 2048;                        // to fill a large GPU twice
  const int64_t words = words_in(job.row);
  const int team_log2 = std::min(ceil_log2(divide_up<int64_t>(words, kMostWordsAThread)), 9);
  const bool by_vectors = is_aligned<T>(job.x) && is_aligned<T>(job.y) &&
                          (job.row | job.x.step | job.y.step) * sizeof(T) % kAccess == 0;
  Bands bands{tile_lines<T>(job.row, job.rows, team_log2, by_vectors), Divisor(job.channels)};
  const int64_t lines = bands.tiling.lines, halo = bands.halo = std::min(job.later_rows, job.rows - 1);
  // A longer band spends less on its halo, and a shorter one makes more blocks.
  const int64_t wanted =
      std::clamp(job.samples * job.channels * job.rows / kEnoughBlocks, 4 * halo, 16 * halo);
  bands.rows = divide_up(std::max<int64_t>(wanted, 1), lines) * lines;
  bands.count = Divisor(divide_up(job.rows - halo, bands.rows - halo));
  bands.along_row = {std::min(job.along_row.before, job.row), std::min(job.along_row.after, job.row)};
  bands.ring_rows = int64_t{1} << ceil_log2(std::min(halo + lines, job.rows));
  bands.bytes = bands.tiling.bytes() + divide_up<int64_t>(bands.ring_rows * words * 4, kAccess) * kAccess;
  bands.inverse_row = 1.0 / job.row;
  return bands;
}

// Where a block's lines and ring do not fit in shared memory, it keeps them in the workspace.
template <class T, class Gpu>
int64_t launch_rows(const Gpu& gpu, const CausalJob& job, const Method& method, void* workspace) {
  const Bands bands = cut_into_bands<T>(job);
  const int64_t blocks = job.samples * job.channels * bands.count.value;
  const bool fits = kScanBytes + bands.bytes <= gpu.shared_bytes;
  if (!fits && !workspace) return blocks * bands.bytes;
  gpu.launch(fits ? rows_kernel<T, true> : rows_kernel<T, false>, blocks, bands.tiling.threads(),
             kScanBytes + (fits ? static_cast<int>(bands.bytes) : 0), job, method, bands,
             static_cast<char*>(workspace));
  return 0;
}

}  // namespace structdrop
