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

template <size_t kCount> using Ints = std::array<int64_t, kCount>;
using RateArgument = std::pair<double, int64_t>;
using FrameArgument = std::tuple<int64_t, int64_t, int64_t, bool, int64_t, bool, Ints<3>, Ints<3>>;
using JobArgument = std::tuple<Ints<4>, FrameArgument, Ints<6>, Ints<3>, Ints<2>>;
using MethodArgument = std::tuple<int64_t, RateArgument, bool, bool, int, int>;
using PassArgument = std::tuple<int, int64_t, int64_t, int64_t, std::vector<int64_t>>;
using TokenJobArgument = std::tuple<Ints<4>, Ints<3>, Ints<4>, Ints<4>>;

template <class T = void> T* to_pointer(int64_t address) { return reinterpret_cast<T*>(address); }

Call to_call(const Ints<4>& call) {
  return {static_cast<Dtype>(call[0]), static_cast<int>(call[1]), static_cast<int>(call[2]),
          to_pointer(call[3])};
}

Rate to_rate(const RateArgument& rate) { return {rate.first, to_pointer<double>(rate.second)}; }

View to_view(int64_t address, const Ints<3>& strides) {
  return {to_pointer(address), strides[0], strides[1], strides[2]};
}

View to_view(const Ints<4>& view) { return {to_pointer(view[0]), view[1], view[2], view[3]}; }

// A dense mask or scale, which is broadcast along its axes of length 1.
View to_dense(int64_t address, const Ints<3>& shape, bool interleaved) {
  const auto [samples, channels, words] = shape;
  return {to_pointer(address), samples > 1 ? channels * words : 0,
          channels == 1 ? 0
          : interleaved ? 1
                        : words,
          interleaved ? channels : 1};
}

Job to_job(const JobArgument& argument) {
  const auto& [call, frame, addresses, mask_shape, scale_shape] = argument;
  const auto& [samples, channels, size, interleaved, row, sequence, x_strides, y_strides] = frame;
  const auto [x, y, mask, scale, padding, counts] = addresses;
  Job job{to_call(call), interleaved, samples, channels, size, row};
  job.x = to_view(x, x_strides);
  job.y = to_view(y, y_strides);
  // Rows that lie end to end are a planar plane.
  if (row == size || (job.x.step == row && job.y.step == row)) job.row = 0, job.x.step = job.y.step = 1;
  job.mask = to_dense(mask, mask_shape, interleaved);
  job.scale = to_dense(scale, {scale_shape[0], scale_shape[1], 1}, false);
  job.padding = to_pointer<uint32_t>(padding);
  job.counts = to_pointer<int64_t>(counts);
  return job;
}

Method to_method(const MethodArgument& argument) {
  const auto& [key, rate, salient, fraction, rescale, share] = argument;
  return {to_pointer<uint64_t>(key), to_rate(rate), salient, fraction, static_cast<Rescale>(rescale),
          static_cast<Share>(share)};
}

std::vector<Pass> to_passes(const std::vector<PassArgument>& arguments) {
  std::vector<Pass> passes;
  for (const auto& [axis, stride, period, margin, shifts] : arguments) {
    if (shifts.size() > kMostShifts) throw std::length_error("a pass has more shifts than kMostShifts");
    Pass pass{period, margin * stride, 0, {}};
    for (int64_t shift : shifts) pass.shifts[pass.count++] = shift * stride;
    passes.push_back(pass);
  }
  return passes;
}

TokenJob to_token_job(const TokenJobArgument& argument) {
  const auto& [call, shape, x, y] = argument;
  return {to_call(call), shape[0], shape[1], shape[2], to_view(x), to_view(y)};
}

int64_t call_drop(const JobArgument& job, const MethodArgument& method,
                  const std::vector<PassArgument>& passes, int64_t workspace) {
  return drop(to_job(job), to_method(method), to_passes(passes), to_pointer(workspace));
}

void call_apply_mask(const JobArgument& job) { apply_mask(to_job(job)); }

void call_find_padding(const Ints<4>& call, const Ints<3>& shape, bool square,
                       const std::array<Ints<2>, 2>& reaches, double row_cover, bool fraction,
                       const RateArgument& p, const Ints<4>& addresses) {
  find_padding({to_call(call),
                shape[0],
                shape[1],
                shape[2],
                square,
                {{reaches[0][0], reaches[0][1]}, {reaches[1][0], reaches[1][1]}},
                row_cover,
                fraction,
                to_rate(p),
                to_pointer<bool>(addresses[0]),
                to_pointer<uint32_t>(addresses[1]),
                to_pointer<int64_t>(addresses[2]),
                to_pointer<double>(addresses[3])});
}

void call_copy_tokens(const TokenJobArgument& job, const Ints<4>& other, bool wide, int64_t dots,
                      int64_t dropped) {
  copy_tokens(to_token_job(job), {to_view(other), wide, to_pointer(dots)}, to_pointer<bool>(dropped));
}

void call_choose_tokens(const TokenJobArgument& job, int64_t prefix, const RateArgument& p,
                        const Ints<5>& addresses) {
  const auto [scores, real, key, dropped, logits] = addresses;
  choose_tokens(to_token_job(job),
                {to_pointer(scores), to_pointer<bool>(real), prefix, to_pointer<uint64_t>(key), to_rate(p),
                 to_pointer<bool>(dropped), to_pointer(logits)});
}

}  // namespace

PYBIND11_MODULE(SD_MODULE, module) {
  const py::call_guard<py::gil_scoped_release> without_gil;
  module.def("drop", call_drop, without_gil);
  module.def("apply_mask", call_apply_mask, without_gil);
  module.def("find_padding", call_find_padding, without_gil);
  module.def("copy_tokens", call_copy_tokens, without_gil);
  module.def("choose_tokens", call_choose_tokens, without_gil);
}
