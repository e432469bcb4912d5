// What Python hands to the CPU's attention. A plane is one head of one sample: queries by keys.
#pragma once

#include "../../job.h"

namespace structdrop {

// The shape of the probabilities, and their mask.
struct AttentionPlanes {
  int threads;
  int64_t samples, heads, queries, keys;
  View mask;
};

// All other tensors are float32, with adjacent channels or keys. A view's `channel` stride is from head to
// head, and its `step` from token to token.
struct AttentionJob : AttentionPlanes {
  int64_t group;  // how many heads of the query share one of the key and the value
  int64_t channels, value_channels;
  float softmax_scale;
  bool causal;   // whether a query sees only the keys up to its own place
  bool by_rows;  // whether each row has whole words of mask and its own scale, as in the per-token form
  View query, key, value;
  View bias;         // its data is null if there is none
  const bool* real;  // (N, T), or null if there is no padding
  View scale, out;
  float* log_sums;  // (N, heads, terms, T), as structdrop/_backends/attention.py describes them
};

// How a block layer's mask is drawn.
struct BlockDraw {
  Method method;
  std::vector<Pass> passes;
  int run;  // if the mask is by rows: how many of them share their draws
  // Otherwise:
  Reach rows;               // of a block
  const uint32_t* padding;  // a plane's bits for each sample, or null
  int64_t* dropped;         // gets each plane's count
};

// Those of the key and the value have a head for each of the query's.
struct AttentionGradients {
  View out, query, key, value;
};

// Fills the mask of DropBlock or BatchDropBlock.
void draw_uniform_blocks(const AttentionPlanes& planes, const BlockDraw& draw);
// With no `draw`, it reads the mask and the scale. With ProbDropBlock's, it writes the mask, and by rows the
// scale too. A plane's scale is known too late, so `out` is then left unscaled.
void attend(const AttentionJob& job, const BlockDraw* draw);
void attend_backward(const AttentionJob& job, const AttentionGradients& gradients);

}  // namespace structdrop
