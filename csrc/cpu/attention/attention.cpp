// The CPU's attention. Each plane goes to one thread, so that no sum depends on the number of threads.
#include <atomic>
#include <deque>

#include "backward.h"
#include "forward.h"

namespace structdrop {
namespace {

// Padding makes some planes quicker than others, so each thread takes the next one when it is free.
template <class Worker, class Planes, class... Arguments>
void for_each_plane(const Planes& job, const Arguments&... arguments) {
  const int64_t planes = job.samples * job.heads;
  const int threads =
      std::min<int64_t>(threads_for(planes * job.queries * job.keys * 8, job.threads), planes);
  // Made here, since a failure to allocate could not be thrown out of a thread.
  std::deque<Worker> workers;
  for (int thread = 0; thread < threads; ++thread) workers.emplace_back(job, arguments...);
  std::atomic<int64_t> next{0};
  in_parallel(threads, threads, [&](int64_t worker, int) {
    for (int64_t plane = next++; plane < planes; plane = next++) workers[worker](plane);
  });
}

}  // namespace

void draw_uniform_blocks(const AttentionPlanes& planes, const BlockDraw& draw) {
  for_each_plane<UniformMasks>(planes, draw, Window(planes, draw));
}

void attend(const AttentionJob& job, const BlockDraw* draw) {
  if (!draw) return for_each_plane<Forward>(job);
  if (job.by_rows) return for_each_plane<Forward>(job, *draw);
  for_each_plane<Forward>(job, *draw, Window(job, *draw));
}

void attend_backward(const AttentionJob& job, const AttentionGradients& gradients) {
  for_each_plane<Backward>(job, gradients);
}

}  // namespace structdrop
