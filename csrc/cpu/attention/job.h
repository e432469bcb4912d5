// What Python hands to the CPU's attention. A plane is one head of one sample: queries by keys.
#pragma once

#include "../../job.h"

namespace structdrop {

// All tensors are float32, with adjacent channels or keys. A view's `channel` stride is from head to head,
// and its `step` from token to token.
struct AttentionJob {
  int threads;
  int64_t samples, heads, group;  // `group` heads of the query share one of the key and the value
  int64_t queries, keys, channels, value_channels;
  float softmax_scale;
  bool causal;
  View query, key, value;
  View bias;         // its data is null if there is none
  const bool* real;  // (N, T), or null if there is no padding
  View mask, scale, out;
  float* log_sums;  // (N, heads, terms, T), as structdrop/_backends/attention.py describes them
};

// How ProbDropBlock's mask is drawn.
struct SalientDraw {
  const uint64_t* key;
  Chance seed_rate;  // with padding, one for each sample
  bool fraction;
  std::vector<Pass> passes;
  Reach rows;               // of a block
  const uint32_t* padding;  // a plane's bits for each sample, or null
  int64_t* dropped;         // gets each plane's count
};

// Those of the key and the value have a head for each of the query's.
struct AttentionGradients {
  View out, query, key, value;
};

// With no `draw`, it reads the mask and the scale. With one, it writes the mask and leaves `out` unscaled.
void attend(const AttentionJob& job, const SalientDraw* draw);
void attend_backward(const AttentionJob& job, const AttentionGradients& gradients);

}  // namespace structdrop
