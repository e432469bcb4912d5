// The Python module of a native backend. It is linked with either the CPU kernels or the CUDA ones.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <stdexcept>
#include <tuple>

#include "job.h"

namespace py = pybind11;
using namespace structdrop;

namespace {

using ViewArgument = std::array<int64_t, 4>;
using JobArgument =
    std::tuple<int, bool, std::array<int64_t, 3>, std::array<ViewArgument, 4>, int, int, int64_t>;
using MethodArgument = std::tuple<int64_t, double, int64_t, bool, bool, int, bool>;
using PassArgument = std::tuple<int, int64_t, int64_t, std::vector<int64_t>>;

View to_view(const ViewArgument& view) {
  return {reinterpret_cast<void*>(view[0]), view[1], view[2], view[3]};
}

Job to_job(const JobArgument& argument) {
  const auto& [dtype, interleaved, shape, views, threads, device, stream] = argument;
  return {static_cast<Dtype>(dtype),
          interleaved,
          shape[0],
          shape[1],
          shape[2],
          to_view(views[0]),
          to_view(views[1]),
          to_view(views[2]),
          to_view(views[3]),
          threads,
          device,
          reinterpret_cast<void*>(stream)};
}

Method to_method(const MethodArgument& argument) {
  const auto& [key, rate, live_rate, salient, fraction, rescale, shared] = argument;
  return {reinterpret_cast<const uint64_t*>(key),
          rate,
          reinterpret_cast<const double*>(live_rate),
          salient,
          fraction,
          static_cast<Rescale>(rescale),
          shared};
}

std::vector<Pass> to_passes(const std::vector<PassArgument>& arguments) {
  std::vector<Pass> passes;
  for (const auto& [axis, stride, period, shifts] : arguments) {
    if (shifts.size() > kMostShifts) throw std::length_error("a pass has more shifts than kMostShifts");
    Pass pass{period, 0, {}};
    for (int64_t shift : shifts) pass.shifts[pass.count++] = shift * stride;
    passes.push_back(pass);
  }
  return passes;
}

}  // namespace

PYBIND11_MODULE(SD_MODULE, module) {
  const py::call_guard<py::gil_scoped_release> without_gil;
  module.def(
      "drop",
      [](const JobArgument& job, const MethodArgument& method, const std::vector<PassArgument>& passes,
         int64_t workspace) {
        return drop(to_job(job), to_method(method), to_passes(passes), reinterpret_cast<void*>(workspace));
      },
      without_gil);
  module.def("apply_mask", [](const JobArgument& job) { apply_mask(to_job(job)); }, without_gil);
}
