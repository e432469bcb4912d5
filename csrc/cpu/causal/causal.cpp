// ProbDropBlock's causal forms on a CPU: one sweep, which threads may share anywhere along a sequence.
#include "../pages.h"
#include "rows.h"
#include "signals.h"

namespace structdrop {
namespace {

// Lays the sequences end to end, and gives each thread an equal part.
template <template <class> class Sweep, class... Options>
void share_out(const CausalJob& job, const Method& method, const Options&... options) {
  with_dtype(job.dtype, [&](auto element) {
    const int64_t elements = job.samples * job.channels * job.rows * job.row;
    const int threads = threads_for(elements, job.executor.threads);
    prepare_output(job.x, job.y, elements * sizeof(element));
    Sweep<decltype(element)> steps(job, method, threads, options...);
    const int64_t length = steps.length(), total = steps.sequences() * length;
    in_parallel(threads, threads, [&](int64_t part, int thread) {
      const int64_t end = total * (part + 1) / threads;
      for (int64_t at = total * part / threads; at < end;) {
        const int64_t begin = at % length, count = std::min(length - begin, end - at);
        steps.sweep(at / length, begin, begin + count, thread);
        at += count;
      }
    });
  });
}

}  // namespace

int64_t drop_rows(const CausalJob& job, const Method& method, const std::vector<Pass>& passes, void*) {
  share_out<RowSweep>(job, method, passes);
  return 0;
}

void drop_signals(const CausalJob& job, const Method& method) { share_out<SignalSweep>(job, method); }

}  // namespace structdrop
