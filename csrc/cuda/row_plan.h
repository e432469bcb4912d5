// How the rows of the per-token form are shared among threads. The host works it out.
//
// A team of adjacent threads takes a stretch: the rows of one run in one plane, or some of them if the run
// is long. A thread holds the same few vectors of each row, so it draws once for the whole stretch.
#pragma once

#include <stdexcept>

#include "row_dilation.cuh"
#include "tiling.h"

namespace structdrop {

constexpr int kMostRowThreads = 512;
constexpr int kMostStretchRows = 8;  // so that a long run still gives many teams work

// The sums that a team takes over a row. Shared memory begins with a place for each warp's part of each.
enum RowSum { kVisibleSum, kMagnitudeSum, kDroppedSum, kRowSums };
constexpr int kRowSumBytes = kMostRowThreads / kWarp * sizeof(double);

// The strings of bits that a team keeps for a row.
enum RowString { kSeedBits, kDroppedBits, kVisibleBits, kRowStrings };

// Kernels are compiled for each.
enum class RowKind {
  kPlain,    // whole, aligned vectors of Tokens
  kGeneral,  // those of attention too, and rows that lie anywhere
  kLong,     // the same, but a team must go along a row in several rounds
};

// The vectors of 16 bytes that a thread holds at once, if it has 2 or 3 `parts` of a row. A part is a
// group, except in float64, where registers would not suffice.
template <class T> constexpr int vectors_in(int parts) { return sizeof(T) == 2 ? parts : 2 * parts; }

struct RowPlan {
  RowKind kind;
  int parts;
  bool by_vectors;      // whether rows are whole, aligned vectors
  int team, team_log2;  // a power of two within a warp, or else a whole block; the logarithm is rounded up
  int member_bits;      // those of a thread's number that are its place in the team
  int threads, teams;   // in a block
  uint32_t all_teams;
  Divisor channels;
  Divisor stretches, stretches_a_run;  // the most in a plane, and those of a whole run
  Divisor stretch;                     // the rows of a stretch, unless it ends a run or a plane
  RowDilation dilation;
  int64_t string_words;  // from each of a team's strings of bits to the next
  int strings_offset;    // in shared memory, unless rows are long: then they are in the workspace
  float inverse_row;

  int64_t blocks() const { return divide_up<int64_t>(all_teams, teams); }
  // Of a block.
  int64_t string_bytes() const { return teams * kRowStrings * string_words * sizeof(uint32_t); }
};

// The threads that hold a row. Side by side, their vectors make up a whole group at least.
template <class T> int64_t team_for(int64_t row, int parts) {
  constexpr int kWidth = kAccess / sizeof(T);
  const int64_t threads =
      std::max<int64_t>(divide_up<int64_t>(row, vectors_in<T>(parts) * kWidth), kGroup / kWidth);
  return threads <= kWarp ? 1 << ceil_log2(threads) : divide_up<int64_t>(threads, kWarp) * kWarp;
}

inline void cut_into_stretches(const CausalJob& job, RowPlan& plan) {
  const int per_run = divide_up(job.run, kMostStretchRows);
  plan.stretches_a_run = Divisor(per_run);
  plan.stretch = Divisor(divide_up(job.run, per_run));
  // Enough for any phase.
  const int64_t stretches = std::min(job.rows, divide_up<int64_t>(job.rows - 1, job.run) * per_run + 1);
  const int64_t teams = job.samples * job.channels * stretches;
  if (teams > INT_MAX - job.run)
    throw std::length_error("structdrop: the input has too many rows for one CUDA kernel launch");
  plan.stretches = Divisor(stretches);
  plan.channels = Divisor(job.channels);
  plan.all_teams = static_cast<uint32_t>(teams);
}

template <class T> RowPlan plan_rows(const CausalJob& job) {
  constexpr int kWidth = kAccess / sizeof(T);
  RowPlan plan{};
  plan.by_vectors =
      is_aligned<T>(job.x) && is_aligned<T>(job.y) && (job.row | job.x.step | job.y.step) % kWidth == 0;
  const bool plain = plan.by_vectors && !job.attention;
  // Plain rows take whichever number of parts leaves fewer of them empty.
  const int64_t with_two = team_for<T>(job.row, 2), with_three = team_for<T>(job.row, 3);
  const bool three = plain && with_three <= kMostRowThreads &&
                     (3 * with_three <= 2 * with_two || with_two > kMostRowThreads);
  const int64_t team = three ? with_three : with_two;
  plan.kind = team > kMostRowThreads ? RowKind::kLong : plain ? RowKind::kPlain : RowKind::kGeneral;
  plan.parts = three ? 3 : 2;
  plan.team = static_cast<int>(std::min<int64_t>(team, kMostRowThreads));
  plan.team_log2 = ceil_log2(plan.team);
  plan.member_bits = (1 << plan.team_log2) - 1;
  plan.threads = plan.team > kWarp ? plan.team : SD_THREADS;
  plan.teams = plan.threads / plan.team;
  cut_into_stretches(job, plan);
  plan.dilation = RowDilation(job.along_row, job.row);
  const int64_t round = plan.team * vectors_in<T>(plan.parts) * kWidth;
  plan.string_words = words_in(divide_up(job.row, round) * round) + 1;
  plan.strings_offset = kRowSums * kRowSumBytes + (plan.by_vectors ? 0 : plan.threads * kAccess);
  plan.inverse_row = static_cast<float>(1.0 / job.row);
  return plan;
}

}  // namespace structdrop
