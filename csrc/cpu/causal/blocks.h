// How the causal form's seeds grow into blocks: along their row, and down to later rows.
#pragma once

#include "../dilation.h"

namespace structdrop {

// The passes that grow seeds along rows of this length.
inline std::vector<Pass> passes_along(int64_t row, Reach reach) {
  std::vector<Pass> passes;
  for (const int64_t direction : {1, -1}) {
    const int64_t distance = std::min(direction > 0 ? reach.after : reach.before, row - 1);
    for (int64_t reached = 0; reached < distance;) {
      Pass& pass = passes.emplace_back(Pass{row, 0, 0, {}});
      // Each shift lays another copy of the blocks so far against their end.
      for (const int64_t so_far = reached; reached < distance && pass.count < kMostShifts; ++pass.count) {
        reached = std::min(reached + so_far + 1, distance);
        pass.shifts[pass.count] = direction * (reached - so_far);
      }
    }
  }
  return passes;
}

// Joins each token's seeds with those of the tokens just before it, at a cost that does not grow with their
// number (van Herk's algorithm).
//
// Tokens are counted off in rounds as long as a block. The tokens that reach one are the start of its own
// round and the end of the last. So it keeps the OR of this round so far, and of each end of the last round.
class EarlierSeeds {
 public:
  // A token has `width` words, and a block is `block` tokens long.
  static int64_t memory_for(int64_t width, int64_t block) { return (block + 2) * width; }

  EarlierSeeds(int64_t width, int64_t block, uint32_t* memory)
      : width_(width), block_(block), so_far_(memory), slots_(memory + width) {
    std::fill_n(memory, memory_for(width, block), 0);
  }

  // Replaces the seeds of the next tokens with all the seeds that reach them.
  SD_STEP void join(uint32_t* __restrict bits, int64_t tokens) {
    const int64_t width = width_;
    uint32_t* __restrict so_far = so_far_;
    for (int64_t token = 0; token < tokens; ++token, bits += width) {
      // Slots up to this one have this round's seeds. Each later one has the last round's, from there on.
      uint32_t* __restrict slot = slots_ + turn_ * width;
      const uint32_t* __restrict rest_of_last = slot + width;
      const uint32_t same_round = turn_ ? ~0u : 0;
      for (int64_t w = 0; w < width; ++w) {
        slot[w] = bits[w];
        so_far[w] = (so_far[w] & same_round) | bits[w];
        bits[w] = so_far[w] | rest_of_last[w];
      }
      if (++turn_ == block_) end_round();
    }
  }

 private:
  SD_INLINE void end_round() {
    const int64_t width = width_;
    for (int64_t turn = block_ - 2; turn > 0; --turn) {
      uint32_t* __restrict slot = slots_ + turn * width;
      const uint32_t* __restrict next = slot + width;
      for (int64_t w = 0; w < width; ++w) slot[w] |= next[w];
    }
    turn_ = 0;
  }

  const int64_t width_, block_;
  uint32_t *const so_far_, *const slots_;  // a slot for each token of a round, and one that stays empty
  int64_t turn_ = 0;
};

}  // namespace structdrop
