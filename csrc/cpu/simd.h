// Vectors, and the few operations on them that differ between processors.
//
// The templates here are the portable code. avx2.h and avx512.h overload them where intrinsics do better.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <type_traits>

#include "../philox.h"

namespace structdrop {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

template <class T> struct VectorOf {
  typedef T type __attribute__((vector_size(kLanes * sizeof(T))));
};
template <class T> using Vector = typename VectorOf<T>::type;
using Words = Vector<uint32_t>;
using Floats = Vector<float>;
typedef uint16_t Halves __attribute__((vector_size(sizeof(Words))));     // twice as many lanes, of 16 bits
typedef uint64_t WordPairs __attribute__((vector_size(sizeof(Words))));  // half as many, of 64 bits

template <class To, class From> SD_INLINE Vector<To> convert(From v) {
  return __builtin_convertvector(v, Vector<To>);
}

SD_INLINE Words lane_numbers() {
  Words lanes;
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  return lanes;
}

SD_INLINE Floats magnitude(Floats v) { return Floats(Words(v) & 0x7FFFFFFFu); }
SD_INLINE Vector<double> magnitude(Vector<double> v) { return Vector<double>(Vector<uint64_t>(v) << 1 >> 1); }

// The first `count` lanes, and zeros after them.
template <class T> SD_INLINE Vector<T> load_raw(const T* from, int count) {
  Vector<T> v{};
  std::memcpy(&v, from, count * sizeof(T));
  return v;
}

template <class T> SD_INLINE void store_raw(T* to, Vector<T> v, int count) {
  std::memcpy(to, &v, count * sizeof(T));
}

// The first `count` halves, and zeros after them.
template <class T> SD_INLINE Halves load_halves(const T* from, int count) {
  Halves v{};
  std::memcpy(&v, from, count * sizeof(T));
  return v;
}

// The whole product of each low word with `b`.
template <class V> SD_INLINE V multiply_low(V a, uint32_t b) { return (a & 0xFFFFFFFFu) * b; }

// The low words of two vectors' pairs, in turn.
template <class V> SD_INLINE Words low_words(V even, V odd) {
  return Words((even & 0xFFFFFFFFu) | odd << 32);
}

template <class V> SD_INLINE auto sum_lanes(V v) {
  auto sum = v[0];
  for (int lane = 1; lane < kLanes; ++lane) sum += v[lane];
  return sum;
}

// Bit i is set where a[i] < b[i].
template <class V> SD_INLINE uint32_t bits_below(V a, V b) {
  return sum_lanes(Words(a < b) & (1u << lane_numbers()));
}

// Bit i is set where a[i] >= b[i], which NaN is not.
template <class V> SD_INLINE uint32_t bits_at_least(V a, V b) {
  return sum_lanes(convert<uint32_t>(a >= b) & (1u << lane_numbers()));
}

// The sign bits of a word's elements, which fill these vectors of Floats or Halves.
template <class V, int kCount> SD_INLINE uint32_t sign_bits(const V (&vectors)[kCount]) {
  uint32_t bits = 0;
  for (int i = 0; i < kCount; ++i) {
    const Words words = Words(vectors[i]), lanes = lane_numbers();
    const Words signs = std::is_same_v<V, Halves> ? ((words >> 15 & 1) | words >> 31 << 1) << 2 * lanes
                                                  : words >> 31 << lanes;
    bits |= sum_lanes(signs) << i * kWord / kCount;
  }
  return bits;
}

// The high halves of two vectors' words, in turn.
template <class V> SD_INLINE Halves high_halves(V even, V odd) {
  return Halves(even >> 16 | (odd & 0xFFFF0000u));
}

// NaN stays NaN.
template <class V> SD_INLINE V at_most(float bound, V v) { return bound < v ? V{} + bound : v; }

// In each lane, the sum of the lanes up to it.
template <class V> SD_INLINE V running_sums(V v) {
  for (int lane = 1; lane < kLanes; ++lane) v[lane] += v[lane - 1];
  return v;
}

// The last lane's value in every lane.
template <class V> SD_INLINE V last_lane(V v) { return v[kLanes - 1] - V{}; }

// All ones in the lanes that are zero, and a bit for each of those lanes.
template <class V> SD_INLINE Words lanes_of_zeros(V v) { return convert<uint32_t>(v == 0); }
template <class V> SD_INLINE uint32_t bits_of_zeros(V v) {
  return sum_lanes(lanes_of_zeros(v) & (1u << lane_numbers()));
}

// Zero in the lanes where `dropped` is not.
SD_INLINE Floats zero_where(Words dropped, Floats v) { return dropped == 0 ? v : Floats{}; }
SD_INLINE Vector<double> zero_where(Words dropped, Vector<double> v) {
  return Vector<double>(Vector<int64_t>(v) & convert<int64_t>(dropped == 0));
}

// Zero in lane i where bit `first + i` is set.
template <class V> SD_INLINE V zero_bits(uint32_t dropped, V v, int first = 0) {
  return zero_where(dropped & (1u << first << lane_numbers()), v);
}

// Zero in half i where bit i is set.
template <class V> SD_INLINE V zero_halves(uint32_t dropped, V halves) {
  V bits;
  for (int half = 0; half < 2 * kLanes; ++half) bits[half] = 1u << half;
  return halves & V((static_cast<uint16_t>(dropped) & bits) == 0);
}

// Stores each lane's four words side by side. Lane i goes to place `group_of_lane(i)`, as x86 unpacks.
constexpr int group_of_lane(int lane) { return lane % 4 * (kLanes / 4) + lane / 4; }
template <class V> SD_INLINE void store_groups(uint32_t* to, const V (&words)[4]) {
  for (int lane = 0; lane < kLanes; ++lane)
    for (int k = 0; k < 4; ++k) to[4 * group_of_lane(lane) + k] = words[k][lane];
}

// The same for each lane's lowest byte.
template <class V> SD_INLINE void store_group_bytes(uint8_t* to, V bytes) {
  for (int lane = 0; lane < kLanes; ++lane) to[group_of_lane(lane)] = static_cast<uint8_t>(bytes[lane]);
}

// In each lane, bit k is set where draw k of its group is below the limit.
template <class V> SD_INLINE V group_bits_below(const V (&words)[4], V limit) {
  V bits{};
#pragma GCC unroll 8
  for (int k = 0; k < kGroup; ++k) bits |= V(draw_of(words, k) < limit) & (1u << k);
  return bits;
}

// Draw k of each lane's group, as a float.
template <class V> SD_INLINE Floats float_draw(const V (&words)[4], int k) {
  return convert<float>(draw_of(words, k));
}

// The draws of kLanes adjacent elements as floats, from half as many words.
template <class T> SD_INLINE Floats load_draws(const T* words) {
  Vector<T> twice;
  for (int lane = 0; lane < kLanes; ++lane) twice[lane] = words[lane / 2];
  return convert<float>((lane_numbers() & 1) == 0 ? twice : twice << 16 | twice >> 16);
}

template <class V> SD_INLINE Words widen_halves(V halves) { return convert<uint32_t>(halves); }
template <class V> SD_INLINE Vector<uint16_t> narrow_words(V words) { return convert<uint16_t>(words); }

template <class V> SD_INLINE Floats from_float16(V halves) {
  const Words bits = widen_halves(halves), rest = bits & 0x7FFFu;
  const Words subnormal = Words(convert<float>(Vector<int32_t>(rest)) * 0x1p-24f);
  const Words normal = (rest << 13) + (112u << 23), special = rest << 13 | 0x7F800000u;
  return Floats((rest < 0x400u ? subnormal : rest < 0x7C00u ? normal : special) | (bits & 0x8000u) << 16);
}

template <class V> SD_INLINE Vector<uint16_t> to_float16(V v) {
  const Words rest = Words(magnitude(v));
  // Floats near 0.5 lie 2^-24 apart, as float16's subnormals do, so the addition rounds to one of those.
  const Words subnormal = Words(Floats(rest) + 0.5f) - 0x3F000000u;
  const Words normal = (rest - (112u << 23) + 0xFFFu + (rest >> 13 & 1)) >> 13;
  const Words special = 0x7C00u | (Words(rest > 0x7F800000u) & 0x200u);
  const Words bits = rest < (113u << 23) ? subnormal : rest < (143u << 23) ? normal : special;
  return narrow_words(bits | (Words(v) >> 16 & 0x8000u));
}

}  // namespace structdrop

#if defined(__AVX512F__)
#include "avx512.h"
#elif defined(__AVX2__)
#include "avx2.h"
#endif

namespace structdrop {

// Elements as they are stored, and a vector of those as numbers.
template <class T> SD_INLINE auto* bits_of(T* elements) {
  if constexpr (std::is_class_v<T>)
    return &elements->bits;
  else
    return elements;
}
template <class V, class T> SD_INLINE V widen(V raw, T) { return raw; }
SD_INLINE Floats widen(Vector<uint16_t> raw, Float16) { return from_float16(raw); }
SD_INLINE Floats widen(Vector<uint16_t> raw, BFloat16) { return Floats(widen_halves(raw) << 16); }

template <class T> SD_INLINE auto load(const T* from, int count = kLanes) {
  using Bits = std::decay_t<decltype(*bits_of(from))>;
  return widen(count == kLanes ? load_raw<Bits>(bits_of(from), kLanes) : load_raw(bits_of(from), count), T{});
}

template <class T, class V, class = std::enable_if_t<std::is_arithmetic_v<T>>>
SD_INLINE void store(T* to, V v, int count = kLanes) {
  count == kLanes ? store_raw<T>(to, v, kLanes) : store_raw(to, v, count);
}
SD_INLINE void store(Float16* to, Floats v, int count = kLanes) { store(&to->bits, to_float16(v), count); }
// Each word's high half is its bfloat16, rounded to even. A NaN here has a low half of zero, so it cannot
// round to infinity.
SD_INLINE Words round_to_bfloat16(Floats v) { return Words(v) + 0x7FFFu + (Words(v) >> 16 & 1); }
SD_INLINE void store(BFloat16* to, Floats v, int count = kLanes) {
  store(&to->bits, narrow_words(round_to_bfloat16(v) >> 16), count);
}

// The two halves of a word are widened where they lie, so nothing moves between lanes.
SD_INLINE Halves scale_bfloat16(Halves halves, float scale) {
  const Words low = round_to_bfloat16(Floats(Words(halves) << 16) * scale);
  const Words high = round_to_bfloat16(Floats(Words(halves) & 0xFFFF0000u) * scale);
  return high_halves(low, high);
}

// The numbers that would be loaded, once these were stored as T.
template <class V, class T> SD_INLINE V rounded(V v, T) { return v; }
SD_INLINE Floats rounded(Floats v, Float16) { return from_float16(to_float16(v)); }
SD_INLINE Floats rounded(Floats v, BFloat16) { return Floats(round_to_bfloat16(v) & 0xFFFF0000u); }

// Sets y to relu(x + residual), and returns that. The sum is rounded as torch's is, and NaN stays NaN.
template <class T, class V> SD_INLINE V rectify_vector(V x, const T* residual, T* y, int64_t i, int count) {
  V sum = residual ? x + load(residual + i, count) : x;
  // A sum of two 16-bit numbers that is not zero does not round to zero, so the store alone may round it.
  sum = sum < 0 ? V{} : sum;
  store(y + i, sum, count);
  return sum;
}

// Calls body(i, count) for each vector of `length` lanes. All but the last get a constant count.
template <class Body> SD_INLINE void for_vectors(int64_t length, Body body) {
  int64_t i = 0;
  for (; i + kLanes <= length; i += kLanes) body(i, kLanes);
  if (i < length) body(i, static_cast<int>(length - i));
}

// Starts fetching as many elements as one vector of counters serves.
template <class T> SD_INLINE void prefetch_groups(const T* first) {
  for (size_t i = 0; i < kLanes * kGroup; i += 64 / sizeof(T)) __builtin_prefetch(first + i, 0, 2);
}

// How many draws are below a threshold once they are rounded to floats, as the definition compares them.
inline uint32_t draws_below(float threshold) {
  if (!(threshold > 0)) return 0;
  threshold = std::min(threshold, 0x1p32f);
  const uint32_t halfway = std::ceil((double{std::nextafter(threshold, 0.0f)} + threshold) / 2);
  return halfway + (static_cast<float>(halfway) < threshold);
}

// A vector's words, each in the low half of 64 bits, where processors multiply them. The high halves may hold
// anything. Words stay so through all of Philox's rounds, which shortens its chain of dependent instructions.
struct SpreadWords {
  WordPairs even, odd;

  SD_INLINE SpreadWords operator^(SpreadWords other) const { return {even ^ other.even, odd ^ other.odd}; }
  SD_INLINE SpreadWords operator^(uint32_t word) const { return {even ^ word, odd ^ word}; }
};

// Replaces each lane's counter with its random words.
SD_INLINE void philox_lanes(uint64_t key, Words (&words)[4]) {
  SpreadWords spread[4];
  for (int k = 0; k < 4; ++k) spread[k] = {WordPairs(words[k]), WordPairs(words[k]) >> 32};
  philox(key, spread, [](SpreadWords a, uint32_t b, SpreadWords& high, SpreadWords& low) {
    low = {multiply_low(a.even, b), multiply_low(a.odd, b)};
    high = {low.even >> 32, low.odd >> 32};
  });
  for (int k = 0; k < 4; ++k) words[k] = low_words(spread[k].even, spread[k].odd);
}

// The random words of the counters (groups[i], runs[i], plane + planes[i]), as the per-token form numbers
// them.
SD_INLINE void draw_row_words(uint64_t key, Words groups, Words runs, uint64_t plane, Words planes,
                              Words (&words)[4]) {
  words[0] = groups;
  words[1] = runs;
  words[2] = static_cast<uint32_t>(plane) + planes;
  words[3] = static_cast<uint32_t>(plane >> 32) - Words(words[2] < planes);
  philox_lanes(key, words);
}

// The random words of the counters (group + groups[i], plane + planes[i]).
SD_INLINE void draw_words(uint64_t key, uint64_t group, Words groups, uint64_t plane, Words planes,
                          Words (&words)[4]) {
  const Words low = static_cast<uint32_t>(group) + groups;
  draw_row_words(key, low, static_cast<uint32_t>(group >> 32) - Words(low < groups), plane, planes, words);
}

}  // namespace structdrop

#define SD_LAMBDA __attribute__((always_inline))
// A step on a whole tile is compiled once, not into each caller. That keeps the build short.
#define SD_STEP __attribute__((noinline))
