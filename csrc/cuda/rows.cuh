// The per-token form of Tokens and AttentionMap, in one launch: y = x * mask * count / kept, row by row.
//
// A team keeps a row in registers, and loads the next while it works on it. So x is read once, and y may be
// x. A row that is too long for that is read again in each step, and its draws are made again.
#pragma once

#include "../per_token.h"
#include "row_team.cuh"

namespace structdrop {

// The rows of one team, as row_plan.h describes them.
struct Stretch {
  int sample, channel, run;
  int64_t first;
  int rows;  // 0 or less if there are none

  // Adjacent teams take the same rows of adjacent heads, which lie together in Tokens.
  SD_DEVICE Stretch(const CausalJob& job, const Method& method, const RowPlan& plan, uint64_t key,
                    uint32_t team) {
    const int own = lesser(team, plan.all_teams - 1), before = plan.channels.quotient(own);
    channel = own % plan.channels;
    sample = plan.stretches.quotient(before);
    const int phase = phase_of(key, method.first_sample + sample, job.run);
    const int index = plan.stretch.quotient(phase) + before % plan.stretches;
    run = plan.stretches_a_run.quotient(index);
    const int skipped = index % plan.stretches_a_run * plan.stretch.value;
    const int64_t begin = int64_t{run} * job.run + skipped - phase;
    const int64_t end = lesser(begin + lesser(plan.stretch.value, job.run - skipped), job.rows);
    first = begin > 0 ? begin : 0;
    rows = team < plan.all_teams ? static_cast<int>(end - first) : 0;
  }

  // A bit for each of the rows, set if it is padding.
  SD_DEVICE uint32_t padded_rows(const CausalJob& job) const {
    uint32_t bits = 0;
    if (job.real)
      for (int i = 0; i < kMostStretchRows; ++i)
        bits |= uint32_t{i < rows && !job.is_real(sample, first + i)} << i;
    return bits;
  }
};

// The steps on a row, for one thread. The whole team calls each, and so does the rest of its warp.
template <class T, int kVectors, RowKind kKind> class RowSteps {
 public:
  using W = Wide<T>;
  using Team = RowTeam<T, kVectors, kKind>;
  using Index = typename Team::Index;
  using Held = typename Team::Held;
  static constexpr bool kLong = Team::kLong;

  struct Row {
    int64_t offset;  // in x
    Index size;      // 0 if the team has no row in this step
    Held held;       // unless kLong
  };

  SD_DEVICE RowSteps(const CausalJob& job, const Method& method, const RowPlan& plan, const Team& team,
                     const Stretch& stretch, uint64_t key)
      : job_(job),
        plan_(plan),
        team_(team),
        key_(key),
        run_(stretch.run),
        plane_(method.first_plane + stretch.sample * job.channels + stretch.channel),
        seeding_(method),
        limit_(method, seeding_),
        length_(static_cast<Index>(job.row)),
        words_(words_in(length_)),
        padding_(job.padding ? job.padding + int64_t{stretch.sample} * words_ : nullptr) {}

  SD_DEVICE Row start_loading(int64_t offset, bool exists) const {
    const Index size = exists ? length_ : 0;
    return {offset, size, kLong ? Held{} : load(offset, 0, size)};
  }

  // Before the first row.
  SD_DEVICE void prepare() {
    if (!kLong) draw(0);
    // The vectors may not cover all of the last word, or the word of zeros after it.
    if (team_.member == 0) team_.string(kSeedBits)[words_ - 1] = team_.string(kSeedBits)[words_] = 0;
    team_.sync();
  }

  // The mean of |x| over the elements that count. For attention, it marks those.
  SD_DEVICE W find_mean(const Row& row) {
    const W weight = plan_.inverse_row;  // dividing first keeps the sum from overflowing
    W sum = 0;
    if (!is_attention()) {
      count_ = length_;
      for_elements(row, [&](int, Index, auto& x) { add_magnitudes(sum, x, 0, weight); });
      return team_.sum(kMagnitudeSum, sum);
    }
    Index count = 0;
    for_elements(row, [&](int, Index first, auto& x) {
      const uint32_t padding = padding_at(first), visible = visible_among(x) & ~padding;
      add_magnitudes(sum, x, padding, weight);
      team_.set_bits(kVisibleBits, first, visible);
      count += __popc(visible);
    });
    count_ = team_.sum(kVisibleSum, count);
    return team_.sum(kMagnitudeSum, sum) / (count_ * weight);
  }

  SD_DEVICE void find_seeds(const Row& row, W mean) {
    for_elements(row, [&](int k, Index first, auto& x) {
      if (kLong && k == 0) draw(first - team_.member * kWidth);
      team_.set_bits(kSeedBits, first, seeds_among(x, limits_[k], normal_mean(mean)) & ~padding_at(first));
    });
    team_.sync();
  }

  // Grows the seeds into the row's mask, and returns its scale. A row that is not `real` loses nothing.
  SD_DEVICE W find_mask(const Row& row, W mean, bool real, Rescale rescale, uint32_t* mask) const {
    Index dropped = 0;
    team_.for_words(row.size ? words_ : 0, [&](Index word) {
      uint32_t bits = plan_.dilation.reached(team_.string(kSeedBits), words_, word) & can_seed(mean);
      bits = real ? (bits | seeding_.everything) & within_plane(word, length_) : 0;
      if (has_padding()) bits &= ~padding_[word];
      mask[word] = team_.string(kDroppedBits)[word] = bits;
      dropped += __popc(is_attention() ? bits & team_.string(kVisibleBits)[word] : bits);
    });
    return row_scale<W>(rescale, count_, team_.sum(kDroppedSum, dropped));
  }

  SD_DEVICE void apply(const Row& row, W scale, T* y) const {
    team_.for_rounds(length_, [&](Index start) {
      Held out;
      const auto with_padding = [&](bool padded) {
        for_elements_of_round(row, start, [&](int k, Index first, auto& x) {
          mask_and_scale(x, Team::bits_at(team_.string(kDroppedBits), first), padded ? padding_at(first) : 0,
                         scale);
          out.vectors[k] = Team::Vector::pack(x);
        });
      };
      has_padding() ? with_padding(true) : with_padding(false);
      team_.store(y, start, row.size, out);
    });
  }

 private:
  static constexpr int kWidth = Team::kWidth;

  SD_DEVICE bool is_attention() const { return !Team::kPlain && job_.attention; }
  SD_DEVICE bool has_padding() const { return !Team::kPlain && job_.padding; }

  // Calls body(k, first, x) with the elements of each of the thread's vectors.
  template <class Body> SD_DEVICE void for_elements_of_round(const Row& row, Index start, Body body) const {
    const Held held = kLong ? load(row.offset, start, row.size) : row.held;
    team_.for_vectors(start, [&](int k, Index first) {
      W x[kWidth];
      held.vectors[k].unpack(x);
      body(k, first, x);
    });
  }

  template <class Body> SD_DEVICE void for_elements(const Row& row, Body body) const {
    team_.for_rounds(length_, [&](Index start) { for_elements_of_round(row, start, body); });
  }

  SD_DEVICE Held load(int64_t offset, Index start, Index size) const {
    return team_.load(static_cast<const T*>(job_.x.data) + offset, start, size);
  }

  SD_DEVICE uint32_t padding_at(Index first) const {
    return has_padding() && first < length_ ? Team::bits_at(padding_, first) : 0;
  }

  // Works out the limits of a round.
  SD_DEVICE void draw(Index start) {
    team_.for_vectors(start, [&](int k, Index first) {
      uint32_t words[4];
      philox_at(key_, uint64_t{run_} << 32 | static_cast<uint32_t>(first >> 3), plane_, words);
      // A vector of less than a group moves its own words to the front.
      if (Team::in_group(first) & 4) words[0] = words[2], words[1] = words[3];
      if (Team::in_group(first) & 2) words[0] = words[1];
      for (int j = 0; j < kWidth; ++j) limits_[k][j] = limit_(static_cast<float>(draw_of(words, j)));
    });
  }

  const CausalJob& job_;
  const RowPlan& plan_;
  const Team& team_;
  const uint64_t key_;
  const uint32_t run_;
  const int64_t plane_;
  const Seeding seeding_;
  const SaliencyLimit limit_;
  const Index length_, words_;
  const uint32_t* const padding_;  // a bit for each padded key, or null
  float limits_[kVectors][kWidth];
  Index count_;  // of the row's elements that count
};

// y = x * kept * count / sum(kept) for each row, where
// kept = not dilate(draw < seed_rate * min(|x| / mean|x|, max_saliency)).
template <class T, int kVectors, RowKind kKind>
SD_LARGE_KERNEL rows_kernel(const CausalJob job, const Method method, const RowPlan plan,
                            uint32_t* workspace) {
  using W = Wide<T>;
  const uint64_t key = *method.key;
  const RowTeam<T, kVectors, kKind> team(plan, workspace);
  const Stretch stretch(job, method, plan, key, team.number);
  const auto first_row = [&](const View& view, auto element) {
    return view.at<decltype(element)>(stretch.sample, stretch.channel, stretch.first);
  };
  RowSteps<T, kVectors, kKind> steps(job, method, plan, team, stretch, key);
  auto next = steps.start_loading(first_row(job.x, T{}) - job.x.at<T>(0, 0), stretch.rows > 0);
  const uint32_t padded = stretch.padded_rows(job);
  steps.prepare();

  T* y = first_row(job.y, T{});
  uint32_t* mask = first_row(job.mask, uint32_t{});
  W* saved_scale = first_row(job.scale, W{});
  // Teams that share a warp must take the same number of steps.
#pragma unroll 1
  for (int i = 0; __any_sync(~0u, i < stretch.rows);
       ++i, y += job.y.step, mask += job.mask.step, saved_scale += job.scale.step) {
    const auto row = next;
    next = steps.start_loading(row.offset + job.x.step, i + 1 < stretch.rows);
    const W mean = steps.find_mean(row);
    steps.find_seeds(row, mean);
    const W scale = steps.find_mask(row, mean, !(padded >> i & 1), method.rescale, mask);
    if (row.size && team.member == 0) *saved_scale = scale;
    steps.apply(row, scale, y);
  }
}

template <class T, class Gpu>
int64_t launch_rows(const Gpu& gpu, const CausalJob& job, const Method& method, void* workspace) {
  const RowPlan plan = plan_rows<T>(job);
  const bool is_long = plan.kind == RowKind::kLong;
  if (is_long && !workspace) return plan.blocks() * plan.string_bytes();
  constexpr int kTwo = vectors_in<T>(2), kThree = vectors_in<T>(3);
  const auto kernel = is_long                          ? rows_kernel<T, kTwo, RowKind::kLong>
                      : plan.kind == RowKind::kGeneral ? rows_kernel<T, kTwo, RowKind::kGeneral>
                      : plan.parts == 2                ? rows_kernel<T, kTwo, RowKind::kPlain>
                                                       : rows_kernel<T, kThree, RowKind::kPlain>;
  const int bytes = plan.strings_offset + (is_long ? 0 : static_cast<int>(plan.string_bytes()));
  gpu.launch(kernel, plan.blocks(), plan.threads, bytes, job, method, plan,
             static_cast<uint32_t*>(workspace));
  return 0;
}

}  // namespace structdrop
