// The machine: memory and its checks, the exchanges within a warp, number formats, and the scheduler.
#include "machine.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <deque>
#include <random>
#include <unordered_map>
#include <utility>
#include <vector>

namespace ptx {

// Mirrors `_Job` in __init__.py.
struct Job {
  Kernel kernel;
  const u64 *parameters, *storages;  // a storage is an address and a size
  u64 storage_count, registers, threads, shared, grid[3], reverse, races;
  u64 barriers, sector_bytes, useful_bytes, fault_line;
  char fault[256];
};

namespace {

// Who touched a byte, and after how many barriers. Blocks count from 1, so that 0 is nobody.
struct Touch {
  u32 block, tid, block_barriers, warp_barriers, line;
};
struct History {
  Touch write, reads[2];  // the last two threads that read it
};
constexpr u64 kPage = 256;
struct Region {
  u64 address, size;
  u8* data;
  // By pages, since a storage may be gigabytes of which little is touched. No aligned access spans two.
  std::unordered_map<u64, std::array<History, kPage>> history;
};

struct Copy {
  u32 target, bytes, group;
  u8 data[16];
};
struct CopyQueue {
  std::deque<Copy> pending;
  u32 committed;  // groups
};
struct Factors {
  float a[16][16], b[8][16];  // B is transposed
};

thread_local struct {
  Job* job;
  std::vector<Region> regions[2];
  std::unordered_map<u64, u32> sectors;  // for each instruction and sector, the bytes that a warp asked for
  u32 block, block_barriers, warp_barriers[32];
  std::vector<CopyQueue> copies;  // of each thread
  Factors posted, exchanged;
  bool has_factors;
} state;

template <class... Values>
[[noreturn]] void fault(const Thread& t, u32 line, const char* format, Values... values) {
  char* text = state.job->fault;
  int used = snprintf(text, 80, "block (%u, %u, %u), thread %u: ", t.ctaid[0], t.ctaid[1], t.ctaid[2], t.tid);
  snprintf(text + used, sizeof Job::fault - used, format, values...);
  state.job->fault_line = line;
  throw state.job;
}

bool ordered(const Touch& before, const Touch& now) {
  if (before.block != now.block) return before.block == 0;
  return before.tid == now.tid || before.block_barriers < now.block_barriers ||
         (before.tid / 32 == now.tid / 32 && before.warp_barriers < now.warp_barriers);
}

// Triton has several threads store one value to one place, so a store that changes nothing is no race.
void check_races(const Thread& t, u32 line, History* history, const u8* old, const u8* stored, u32 bytes) {
  const Touch now{state.block, t.tid, state.block_barriers, state.warp_barriers[t.tid / 32], line};
  auto require = [&](const Touch& before, const char* kind) {
    if (ordered(before, now)) return;
    fault(t, line, "race with a %s by thread %u of %s block, at PTX line %u", kind, before.tid,
          before.block == now.block ? "this" : "another", before.line);
  };
  for (u32 i = 0; i < bytes; i++) {
    History& h = history[i];
    if (!stored) {
      require(h.write, "store");
      if (h.reads[0].tid != now.tid || h.reads[0].block != now.block) h.reads[1] = h.reads[0];
      h.reads[0] = now;
    } else if (stored[i] != old[i]) {
      require(h.write, "store"), require(h.reads[0], "load"), require(h.reads[1], "load");
      h.write = now;
    } else if (!ordered(h.write, now)) {
      h.write = {};
    }
  }
}

// Runs a warp's lanes, one after another, through its exchanges to the next barrier or the end.
Wait run_warp(Thread* lanes) {
  Job& job = *state.job;
  u64 exchanged[32];
  Wait waits[32];
  do {
    for (u32 i = 0; i < 32; i++) {
      u32 lane = job.reverse ? 31 - i : i;
      lanes[lane].exchanged = exchanged;
      waits[lane] = job.kernel(lanes[lane]);
    }
    for (u32 lane = 0; lane < 32; lane++) {
      if (waits[lane] != waits[0] || (waits[0] != EXITED && lanes[lane].line != lanes[0].line))
        fault(lanes[lane], lanes[lane].line, "lane 0 stopped elsewhere, at PTX line %u", lanes[0].line);
      exchanged[lane] = lanes[lane].posted;
    }
    if (std::exchange(state.has_factors, false)) state.exchanged = state.posted;
    state.warp_barriers[lanes->tid / 32] += waits[0] == WARP_BARRIER;
  } while (waits[0] == WARP_EXCHANGE || waits[0] == WARP_BARRIER);
  for (auto [_, bytes] : state.sectors) job.sector_bytes += 32, job.useful_bytes += std::popcount(bytes);
  state.sectors.clear();
  return waits[0];
}

void run_block(u64 block, std::mt19937_64& garbage) {
  Job& job = *state.job;
  std::vector<u64> registers(job.threads * job.registers), shared(job.shared / 8 + 1);
  std::ranges::generate(registers, std::ref(garbage));
  std::ranges::generate(shared, std::ref(garbage));
  state.regions[SHARED] = {{SHARED_BASE, job.shared, (u8*)shared.data(), {}}};
  state.block = block + 1;
  state.copies.assign(job.threads, {});
  std::vector<Thread> threads(job.threads);
  for (u32 tid = 0; tid < job.threads; tid++) {
    Thread& t = threads[tid] = {registers.data() + tid * job.registers, job.parameters, 0, tid};
    for (u64 axis = 0, rest = block; axis < 3; rest /= job.grid[axis++])
      t.ctaid[axis] = rest % job.grid[axis], t.nctaid[axis] = job.grid[axis];
  }
  for (u32 warps = job.threads / 32;; state.block_barriers++, job.barriers++) {
    std::vector<u32> barriers(warps);  // the line at which each warp waits, or 0 once it has exited
    for (u32 i = 0; i < warps; i++) {
      u32 warp = job.reverse ? warps - 1 - i : i;
      barriers[warp] = run_warp(&threads[32 * warp]) == EXITED ? 0 : threads[32 * warp].line;
    }
    for (u32 warp = 0; warp < warps; warp++)
      if (barriers[warp] != barriers[0])
        fault(threads[32 * warp], threads[32 * warp].line, "warp 0 stopped at PTX line %u", threads[0].line);
    if (!barriers[0]) return;
  }
}

// Where half `half` of a thread's register lies in an 8 x 8 matrix, whose rows' addresses were exchanged.
u64 matrix_element(Thread& t, u32 matrix, bool transposed, u32 half) {
  u32 row = t.tid % 32 / 4, column = t.tid % 4 * 2 + half;
  if (transposed) std::swap(row, column);
  u64 address = t.exchanged[8 * matrix + row];
  if (address % 16) fault(t, t.line, "misaligned matrix row at %#lx", address);
  return address + 2 * column;
}

// Rounds to nearest even, in a 16-bit format with `fraction` bits after the point.
u64 to_half(double value, int fraction) {
  if (std::isnan(value)) return 0x7FFF;
  const int bias = (1 << (14 - fraction)) - 1;
  const u64 sign = std::signbit(value) << 15, infinity = u64(2 * bias + 1) << fraction;
  if (std::isinf(value)) return sign | infinity;
  int exponent = std::max(std::ilogb(value), 1 - bias);
  u64 significand = std::nearbyint(std::ldexp(std::fabs(value), fraction - exponent));
  return sign | std::min((u64(exponent + bias - 1) << fraction) + significand, infinity);
}

}  // namespace

u8* access(Thread& t, u32 line, Space space, u64 address, u32 bytes, const void* stored, bool atomic) {
  const char* name = space == GLOBAL ? "global" : "shared";
  if (address % bytes) fault(t, line, "misaligned %s access of %u bytes at %#lx", name, bytes, address);
  for (Region& region : state.regions[space]) {
    u64 offset = address - region.address;
    if (offset >= region.size || offset + bytes > region.size) continue;
    if (space == GLOBAL)
      state.sectors[u64(line) << 44 ^ address / 32] |= ((1ul << bytes) - 1) << address % 32;
    if (state.job->races && !atomic) {
      History* history = &region.history[address / kPage][address % kPage];
      check_races(t, line, history, region.data + offset, (const u8*)stored, bytes);
    }
    if (stored) memcpy(region.data + offset, stored, bytes);
    return region.data + offset;
  }
  fault(t, line, "out-of-bounds %s access of %u bytes at %#lx", name, bytes, address);
}

u32 shuffle(Thread& t, Shuffle mode, u32 b, u32 c, u32 members) {
  int lane = t.tid % 32, offset = b & 31, segment = c >> 8 & 31;
  int least = lane & segment, limit = least | (c & 31 & ~segment);
  int sources[] = {lane - offset, lane + offset, lane ^ offset, least | (offset & ~segment)};
  int source = (mode == UP ? sources[mode] >= limit : sources[mode] <= limit) ? sources[mode] : lane;
  if (!(members >> lane & members >> source & 1)) fault(t, t.line, "lane outside the mask %#x", members);
  return t.exchanged[source];
}

s64 reduce(Thread& t, Reduction kind, u32 members) {
  if (!(members >> t.tid % 32 & 1)) fault(t, t.line, "lane outside the mask %#x", members);
  const s64 identities[] = {0, INT64_MAX, INT64_MIN, -1, 0, 0, 0};
  s64 a = identities[kind];
  for (int lane = 0; lane < 32; lane++) {
    s64 b = t.exchanged[lane];
    s64 results[] = {a + b, std::min(a, b), std::max(a, b), a & b, a | b, a ^ b, a | b << lane};
    if (members >> lane & 1) a = results[kind];
  }
  return a;
}

u32 load_matrix(Thread& t, u32 matrix, bool transposed) {
  u16 halves[2];
  for (u32 i : {0, 1})
    halves[i] = *(u16*)access(t, t.line, SHARED, matrix_element(t, matrix, transposed, i), 2, nullptr);
  return std::bit_cast<u32>(halves);
}

void store_matrix(Thread& t, u32 matrix, bool transposed, u32 value) {
  for (u32 i : {0, 1})
    access(t, t.line, SHARED, matrix_element(t, matrix, transposed, i), 2, (u8*)&value + 2 * i);
}

void post_factors(Thread& t, bool bfloat, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  const u32 row = t.tid % 32 / 4, column = t.tid % 4 * 2, a[] = {a0, a1, a2, a3}, b[] = {b0, b1};
  const auto unpack = [=](u32 pair, float* to) {
    for (u32 i : {0, 1}) to[i] = (bfloat ? from_bf16 : from_f16)(pair >> 16 * i);
  };
  for (u32 i = 0; i < 4; i++) unpack(a[i], &state.posted.a[row + i % 2 * 8][column + i / 2 * 8]);
  for (u32 i = 0; i < 2; i++) unpack(b[i], &state.posted.b[row][column + i * 8]);
  state.has_factors = true;
}

// PTX leaves the order and the rounding of the sum open. Here it is rounded once.
u64 add_product(Thread& t, u32 element, u64 addend) {
  const float* a = state.exchanged.a[t.tid % 32 / 4 + element / 2 * 8];
  const float* b = state.exchanged.b[t.tid % 4 * 2 + element % 2];
  double sum = from_f32(addend);
  for (u32 k = 0; k < 16; k++) sum += double(a[k]) * b[k];
  return to_f32(sum);
}

// A copy may land at any time until it is awaited. So it stores twice: NaNs now, and the data then.
void start_copy(Thread& t, u32 line, u32 target, u64 source, u32 bytes, u32 read) {
  if (read > bytes) fault(t, line, "a copy of %u bytes reads %u", bytes, read);
  if (read && source % bytes) fault(t, line, "misaligned global copy of %u bytes at %#lx", bytes, source);
  CopyQueue& queue = state.copies[t.tid];
  Copy copy{target, bytes, queue.committed, {}};
  const u32 step = read == bytes ? bytes : 1;
  for (u32 i = 0; i < read; i += step)
    memcpy(copy.data + i, access(t, line, GLOBAL, source + i, step, nullptr), step);
  const u64 nans[] = {~0ul, ~0ul};
  access(t, line, SHARED, target, bytes, nans);
  queue.pending.push_back(copy);
}

void commit_copies(Thread& t) { state.copies[t.tid].committed++; }

void await_copies(Thread& t, u32 line, u32 groups_left) {
  auto& [pending, committed] = state.copies[t.tid];
  for (; !pending.empty() && pending[0].group + groups_left < committed; pending.pop_front())
    access(t, line, SHARED, pending[0].target, pending[0].bytes, pending[0].data);
}

float from_f32(u64 bits) { return std::bit_cast<float>(u32(bits)); }
double from_f64(u64 bits) { return std::bit_cast<double>(bits); }
double from_f16(u64 bits) { return std::bit_cast<_Float16>(u16(bits)); }
double from_bf16(u64 bits) { return from_f32(bits << 16); }
// A GPU's float32 arithmetic makes one NaN only, whose sign bit is clear. An x86's has it set.
u64 to_f32(float value) { return std::isnan(value) ? 0x7FFFFFFF : std::bit_cast<u32>(value); }
u64 to_f64(double value) { return std::bit_cast<u64>(value); }
u64 to_f16(double value) { return to_half(value, 10); }
u64 to_bf16(double value) { return to_half(value, 7); }
float flush(float value) { return std::fpclassify(value) == FP_SUBNORMAL ? 0 * value : value; }
double flush(double value) { return std::fpclassify(value) == FP_SUBNORMAL ? 0 * value : value; }

double extremum(double a, double b, bool largest) {
  if (a == b) return std::signbit(a) == largest ? b : a;  // -0 is less than +0
  return largest ? std::fmax(a, b) : std::fmin(a, b);
}

u64 saturate(double value, int bits, bool is_signed) {
  if (std::isnan(value)) return bits == 64 ? 1ul << 63 : 0;
  long double end = std::ldexp(1.0L, bits - is_signed);
  return __int128(std::clamp<long double>(value, is_signed ? -end : 0, end - 1));
}

u32 permute(u32 a, u32 b, u32 selector) {
  u32 result = 0;
  for (u32 i = 0; i < 4; i++, selector >>= 4) {
    s8 byte = (u64(b) << 32 | a) >> 8 * (selector & 7);
    result |= u32(u8(selector & 8 ? byte >> 7 : byte)) << 8 * i;
  }
  return result;
}

u64 extract(u64 value, u32 position, u32 length, u32 bits, bool is_signed) {
  position &= 255, length &= 255;
  u64 result = 0, sign = is_signed && length && value >> std::min(position + length - 1, bits - 1) & 1;
  for (u32 i = 0; i < bits; i++)
    result |= (i < length && position + i < bits ? value >> (position + i) & 1 : sign) << i;
  return result;
}

u64 insert(u64 field, u64 base, u32 position, u32 length, u32 bits) {
  for (u32 i = 0, at = position & 255; i < (length & 255) && at < bits; i++, at++)
    base = (base & ~(1ul << at)) | (field >> i & 1) << at;
  return base;
}

extern "C" void launch(Job* job) {
  state.job = job;
  for (const u64* each = job->storages; each < job->storages + 2 * job->storage_count; each += 2)
    state.regions[GLOBAL].push_back({each[0], each[1], (u8*)each[0], {}});
  std::mt19937_64 garbage(job->reverse);
  try {
    for (u64 i = 0, blocks = job->grid[0] * job->grid[1] * job->grid[2]; i < blocks; i++)
      run_block(job->reverse ? blocks - 1 - i : i, garbage);
  } catch (Job*) {  // the job holds the fault
  }
  state = {};
}

}  // namespace ptx
