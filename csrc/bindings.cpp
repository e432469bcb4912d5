// The Python module of a native backend. It is linked with either the CPU kernels or the CUDA ones.
//
// It reads the records of structdrop/_backends/interface.py by their fields' names. Of a tensor it asks only
// for its address, shape and strides, through Python, so that no binary depends on torch.
#include <pybind11/pybind11.h>

#include <cmath>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <unordered_map>
#include <utility>

#include "cpu/attention/job.h"
#include "job.h"

namespace py = pybind11;
using namespace structdrop;

namespace {

using Record = py::handle;

// Python finds an attribute faster by a string that it has met before, so each literal is made into one once.
py::object field(Record record, const char* literal) {
  static std::unordered_map<const char*, PyObject*> strings;  // the interpreter's lock guards it
  PyObject*& name = strings[literal];
  if (!name) name = PyUnicode_InternFromString(literal);
  return py::getattr(record, name);
}

int64_t number(Record record, const char* name) { return field(record, name).cast<int64_t>(); }
bool flag(Record record, const char* name) { return field(record, name).cast<bool>(); }
int64_t item(const py::object& tuple, int index) { return tuple[py::int_(index)].cast<int64_t>(); }

// A field that is one of a closed set, by how Python prints it.
template <class T>
T choice(Record record, const char* name, std::initializer_list<std::pair<const char*, T>> choices) {
  const std::string given = py::str(record.attr(name));
  for (const auto& [text, value] : choices)
    if (given == text) return value;
  throw std::invalid_argument(std::string(name) + " is " + given + ", which the kernels do not support");
}

// The address of a tensor, or null for None.
template <class T = void> T* address(Record record, const char* name) {
  const py::object tensor = field(record, name);
  return tensor.is_none() ? nullptr : reinterpret_cast<T*>(field(tensor, "data_ptr")().cast<uintptr_t>());
}

Dtype read_dtype(Record record) {
  return choice<Dtype>(record, "dtype",
                       {{"torch.float32", Dtype::kFloat32},
                        {"torch.bfloat16", Dtype::kBFloat16},
                        {"torch.float16", Dtype::kFloat16},
                        {"torch.float64", Dtype::kFloat64}});
}

Chance read_chance(Record record, const char* name) {
  const py::object chance = field(record, name);
  if (py::isinstance<py::float_>(chance)) return {chance.cast<double>(), nullptr};
  if (!py::isinstance<py::tuple>(chance)) return {1, address<double>(record, name)};
  return {field(chance, "exponent").cast<double>(), address<double>(chance, "p")};
}

View read_strides(Record strides) {
  return {nullptr, number(strides, "sample"), number(strides, "channel"), number(strides, "step")};
}

// Dense masks or scales, which are broadcast along their axes of length 1.
View dense(int64_t samples, int64_t channels, int64_t words, bool interleaved) {
  const int64_t channel_stride = interleaved ? 1 : words;
  return {nullptr, samples > 1 ? channels * words : 0, channels > 1 ? channel_stride : 0,
          interleaved ? channels : 1};
}

Job read_job(Record record) {
  const py::object frame = record.attr("frame"), masks = record.attr("masks"), scales = record.attr("scales");
  Job job{};
  job.dtype = read_dtype(record);
  job.interleaved = flag(frame, "interleaved");
  job.samples = number(frame, "samples");
  job.channels = number(frame, "channels");
  job.size = number(frame, "size");
  job.row = number(frame, "row");
  job.relu = choice<bool>(record, "source", {{"x", false}, {"relu(x)", true}, {"relu(x + residual)", true}});
  job.epilogue = choice<Epilogue>(
      record, "epilogue",
      {{"None", Epilogue::kNone}, {"add_relu", Epilogue::kAddRelu}, {"gate", Epilogue::kGate}});
  job.x = read_strides(frame.attr("x"));
  job.y = read_strides(frame.attr("y"));
  // Rows that lie end to end are a planar plane.
  if (job.row == job.size || (job.x.step == job.row && job.y.step == job.row)) {
    job.row = 0;
    job.x.step = job.y.step = 1;
  }
  const int64_t words = words_in(job.size);
  job.mask = dense(number(masks, "samples"), number(masks, "channels"), words, job.interleaved);
  job.scale = dense(number(scales, "samples"), number(scales, "channels"), 1, false);
  if (job.relu || job.epilogue != Epilogue::kNone)
    job.gate = dense(job.samples, job.channels, words, job.interleaved);
  return job;
}

Method read_method(Record spec) {
  Method method{};
  method.salient = flag(spec, "salient");
  method.fraction = flag(spec, "fraction");
  method.max_saliency = field(spec, "max_saliency").cast<double>();
  method.bounded = std::isfinite(method.max_saliency);
  method.rescale = choice<Rescale>(spec, "rescale",
                                   {{"plane", Rescale::kPlane},
                                    {"batch", Rescale::kBatch},
                                    {"none", Rescale::kNone},
                                    {"expected", Rescale::kExpected}});
  method.share = choice<Share>(
      spec, "share", {{"none", Share::kNone}, {"channels", Share::kChannels}, {"batch", Share::kBatch}});
  return method;
}

Pass read_pass(Record record) {
  const int64_t stride = number(record, "stride");
  Pass pass{number(record, "period"), number(record, "margin") * stride, 0, {}};
  for (const py::handle shift : record.attr("shifts")) {
    if (pass.count == kMostShifts) throw std::length_error("a dilation pass has too many shifts");
    pass.shifts[pass.count++] = shift.cast<int64_t>() * stride;
  }
  return pass;
}

std::vector<Pass> read_passes(Record geometry) {
  std::vector<Pass> passes;
  for (const Record pass : geometry.attr("passes")) passes.push_back(read_pass(pass));
  return passes;
}

Reach read_reach(Record geometry, int axis) {
  const py::object reach = geometry.attr("reaches")[py::int_(axis)];
  return {number(reach, "before"), number(reach, "after")};
}

// The method with one call's key and seed rate.
Method with_draw(Method method, Record operands) {
  method.key = address<uint64_t>(operands, "key");
  method.seed_rate = read_chance(operands, "seed_rate");
  method.first_plane = number(operands, "first_plane");
  method.first_sample = number(operands, "first_sample");
  return method;
}

// A Job or a CausalJob, with one call's place and tensors.
template <class AnyJob> AnyJob with_tensors(AnyJob job, const Executor& executor, Record operands) {
  job.executor = executor;
  job.x.data = address(operands, "x");
  job.y.data = address(operands, "y");
  job.mask.data = address(operands, "mask");
  job.scale.data = address(operands, "scale");
  job.padding = address<uint32_t>(operands, "padding");
  return job;
}

// One of Python's jobs, read once. Each call adds its operands.
class PreparedJob {
 public:
  explicit PreparedJob(Record job) : job_(read_job(job)) {
    const py::object geometry = job.attr("geometry");
    if (geometry.is_none()) return;
    method_ = read_method(geometry.attr("spec"));
    method_.independent_planes = flag(py::object(geometry.attr("spec")), "has_independent_planes");
    method_.elementwise = flag(geometry, "is_elementwise");
    passes_ = read_passes(geometry);
  }

  int64_t drop(const Executor& executor, Record operands, uintptr_t workspace, bool applies) const {
    Job job = job_with(executor, operands);
    job.counts = address<int64_t>(operands, "counts");
    if (!applies) job.y = View{};
    const Method method = with_draw(method_, operands);
    const py::gil_scoped_release others_may_run;
    return structdrop::drop(job, method, passes_, reinterpret_cast<void*>(workspace));
  }

  void apply_mask(const Executor& executor, Record operands) const {
    const Job job = job_with(executor, operands);
    const py::gil_scoped_release others_may_run;
    structdrop::apply_mask(job);
  }

 private:
  Job job_with(const Executor& executor, Record operands) const {
    Job job = with_tensors(job_, executor, operands);
    if (job.relu || job.epilogue != Epilogue::kNone) {
      job.residual = address(operands, "residual");
      job.gate.data = address(operands, "gate");
      job.passed = address(operands, "passed");
    }
    return job;
  }

  const Job job_;
  Method method_{};
  std::vector<Pass> passes_;
};

CausalJob read_causal_job(Record record) {
  const py::object frame = record.attr("frame"), geometry = record.attr("geometry");
  CausalJob job{};
  job.dtype = read_dtype(record);
  job.samples = number(frame, "samples");
  job.channels = number(frame, "channels");
  job.rows = item(geometry.attr("map"), 0);
  job.row = item(geometry.attr("map"), 1);
  job.attention = flag(geometry, "attention");
  job.later_rows = read_reach(geometry, 0).after;
  job.run = static_cast<int>(number(geometry, "run"));
  job.along_row = read_reach(geometry, 1);
  job.x = read_strides(frame.attr("x"));
  job.y = read_strides(frame.attr("y"));
  const int64_t rows = job.channels * job.rows, words = words_in(job.row);
  if (job.attention) {
    job.x.step = job.y.step = job.row;
    job.scale = {nullptr, rows, job.rows, 1};
  } else if (number(frame, "row")) {
    job.scale = {nullptr, rows, 1, job.channels};
  } else {
    job.mask = dense(job.samples, job.channels, words_in(job.rows), false);
    return job;
  }
  job.mask = {nullptr, rows * words, job.scale.channel * words, job.scale.step * words};
  return job;
}

class PreparedCausalJob {
 public:
  explicit PreparedCausalJob(Record job)
      : job_(read_causal_job(job)),
        method_(read_method(py::object(job.attr("geometry").attr("spec")))),
        passes_(read_passes(py::object(job.attr("geometry")))) {}

  int64_t drop_rows(const Executor& executor, Record operands, uintptr_t workspace) const {
    const CausalJob job = job_with(executor, operands);
    const Method method = with_draw(method_, operands);
    const py::gil_scoped_release others_may_run;
    return structdrop::drop_rows(job, method, passes_, reinterpret_cast<void*>(workspace));
  }

  void drop_signals(const Executor& executor, Record operands) const {
    const CausalJob job = job_with(executor, operands);
    const Method method = with_draw(method_, operands);
    const py::gil_scoped_release others_may_run;
    structdrop::drop_signals(job, method);
  }

 private:
  CausalJob job_with(const Executor& executor, Record operands) const {
    CausalJob job = with_tensors(job_, executor, operands);
    job.real = address<bool>(operands, "real");
    return job;
  }

  const CausalJob job_;
  const Method method_;
  const std::vector<Pass> passes_;
};

void call_find_padding(const Executor& executor, Record record) {
  const py::object geometry = record.attr("geometry");
  PaddingJob job{};
  job.executor = executor;
  job.samples = py::len(record.attr("real"));
  job.tokens = item(geometry.attr("map"), 0);
  job.row = item(geometry.attr("map"), 1);
  job.square = flag(record, "square");
  for (int axis = 0; axis < 2; ++axis) job.reaches[axis] = read_reach(geometry, axis);
  job.row_cover = geometry.attr("covers")[py::int_(1)].cast<double>();
  job.fraction = flag(geometry.attr("spec"), "fraction");
  job.p = read_chance(record, "p");
  job.real = address<bool>(record, "real");
  job.padding = address<uint32_t>(record, "padding");
  job.counts = address<int64_t>(record, "counts");
  job.seed_rates = address<double>(record, "seed_rates");
  const py::gil_scoped_release others_may_run;
  find_padding(job);
}

// An (N, T, C) tensor, or None.
View read_tokens(Record record, const char* name) {
  if (record.attr(name).is_none()) return {};
  const py::object strides = record.attr(name).attr("stride")();
  return {address(record, name), item(strides, 0), item(strides, 1), item(strides, 2)};
}

TokenJob read_token_job(const Executor& executor, Record record, const char* input) {
  const py::object y = record.attr("y"), shape = y.attr("shape");
  TokenJob job{};
  job.dtype = read_dtype(y);
  job.executor = executor;
  job.samples = item(shape, 0);
  job.tokens = item(shape, 1);
  job.channels = item(shape, 2);
  job.x = read_tokens(record, input);
  job.y = read_tokens(record, "y");
  return job;
}

void call_copy_tokens(const Executor& executor, Record record) {
  const TokenJob job = read_token_job(executor, record, "x");
  DotProducts products{};
  products.other = read_tokens(record, "other");
  products.wide = products.other.data && read_dtype(py::object(record.attr("other"))) != job.dtype;
  products.dots = address(record, "dots");
  const bool* dropped = address<bool>(record, "dropped");
  const py::gil_scoped_release others_may_run;
  copy_tokens(job, products, dropped);
}

void call_choose_tokens(const Executor& executor, Record record) {
  const TokenJob job = read_token_job(executor, record, "y");
  TokenSampling sampling{};
  sampling.scores = address(record, "scores");
  sampling.real = address<bool>(record, "real");
  sampling.prefix = number(record, "prefix");
  sampling.key = address<uint64_t>(record, "key");
  sampling.p = read_chance(record, "p");
  sampling.dropped = address<bool>(record, "dropped");
  sampling.logits = address(record, "logits");
  const py::gil_scoped_release others_may_run;
  choose_tokens(job, sampling);
}

#ifdef SD_CPU
// A tensor whose first axes broadcast to (N, heads, tokens), or None.
View read_heads(Record tensor) {
  if (tensor.is_none()) return {};
  const py::object shape = tensor.attr("shape"), strides = tensor.attr("stride")();
  const auto stride = [&](size_t axis) {
    return axis < py::len(shape) && item(shape, axis) > 1 ? item(strides, axis) : 0;
  };
  return {reinterpret_cast<void*>(tensor.attr("data_ptr")().cast<uintptr_t>()), stride(0), stride(1),
          stride(2)};
}

// From the records of structdrop/_backends/attention.py.
AttentionJob read_attention_job(int threads, Record inputs, Record results) {
  const py::object shape = inputs.attr("shape");
  AttentionJob job{};
  job.threads = threads;
  job.samples = item(shape, 0);
  job.heads = item(shape, 1);
  job.queries = item(shape, 2);
  job.keys = item(shape, 3);
  job.group = number(inputs, "group");
  job.channels = item(inputs.attr("query").attr("shape"), 3);
  job.value_channels = item(inputs.attr("value").attr("shape"), 3);
  job.softmax_scale = inputs.attr("factor").cast<float>();
  job.causal = flag(inputs, "causal");
  job.by_rows = flag(results, "by_rows");
  job.query = read_heads(inputs.attr("query"));
  job.key = read_heads(inputs.attr("key"));
  job.value = read_heads(inputs.attr("value"));
  job.bias = read_heads(inputs.attr("attn_mask"));
  job.real = address<bool>(inputs, "real");
  job.mask = read_heads(results.attr("mask"));
  job.scale = read_heads(results.attr("scale"));
  job.out = read_heads(results.attr("out"));
  job.log_sums = address<float>(results, "log_sums");
  return job;
}

BlockDraw read_block_draw(Record geometry, Record operands, Record dropped) {
  BlockDraw draw{};
  draw.method = with_draw(read_method(py::object(geometry.attr("spec"))), operands);
  const int64_t queries = item(geometry.attr("map"), 0);
  const Reach rows = read_reach(geometry, 0);
  draw.rows = {std::min(rows.before, queries), std::min(rows.after, queries)};
  draw.run = static_cast<int>(number(geometry, "run"));
  draw.passes = read_passes(geometry);
  draw.padding = address<uint32_t>(operands, "padding");
  draw.dropped = static_cast<int64_t*>(read_heads(dropped).data);
  return draw;
}

void call_draw_uniform_blocks(int threads, Record job, Record operands, Record dropped) {
  const py::object geometry = job.attr("geometry"), masks = job.attr("masks"), map = geometry.attr("map");
  const AttentionPlanes planes{
      threads,      number(masks, "samples"),         number(masks, "channels"), item(map, 0),
      item(map, 1), read_heads(operands.attr("mask"))};
  const BlockDraw draw = read_block_draw(geometry, operands, dropped);
  const py::gil_scoped_release others_may_run;
  draw_uniform_blocks(planes, draw);
}

void call_attend(int threads, Record inputs, Record results, Record salient, Record dropped) {
  const AttentionJob job = read_attention_job(threads, inputs, results);
  const bool draws = !salient.is_none();
  const BlockDraw draw =
      draws ? read_block_draw(salient.attr("geometry"), salient.attr("operands"), dropped) : BlockDraw{};
  const py::gil_scoped_release others_may_run;
  attend(job, draws ? &draw : nullptr);
}

void call_attend_backward(int threads, Record inputs, Record results, Record d_out, Record record) {
  const AttentionJob job = read_attention_job(threads, inputs, results);
  const AttentionGradients gradients{read_heads(d_out), read_heads(record.attr("query")),
                                     read_heads(record.attr("key")), read_heads(record.attr("value"))};
  const py::gil_scoped_release others_may_run;
  attend_backward(job, gradients);
}
#endif

}  // namespace

// The classes are local to the module, since one process may load several backends.
PYBIND11_MODULE(SD_MODULE, module) {
  py::class_<Executor>(module, "Executor", py::module_local())
      .def(py::init([](int threads, int device, uintptr_t stream, uintptr_t admitted, bool far) {
        return Executor{threads, device, stream, reinterpret_cast<const int64_t*>(admitted), far};
      }));
  // The kernels raise no other LookupError.
  py::register_local_exception_translator([](std::exception_ptr error) {
    try {
      std::rethrow_exception(error);
    } catch (const NotAdmitted& refused) {
      PyErr_SetObject(PyExc_LookupError, py::int_(refused.kernel).ptr());
    }
  });
  py::class_<PreparedJob>(module, "PreparedJob", py::module_local())
      .def(py::init<Record>())
      .def("drop", &PreparedJob::drop)
      .def("apply_mask", &PreparedJob::apply_mask);
  py::class_<PreparedCausalJob>(module, "PreparedCausalJob", py::module_local())
      .def(py::init<Record>())
      .def("drop_rows", &PreparedCausalJob::drop_rows)
      .def("drop_signals", &PreparedCausalJob::drop_signals);
  module.def("find_padding", call_find_padding);
  module.def("copy_tokens", call_copy_tokens);
  module.def("choose_tokens", call_choose_tokens);
#ifdef SD_CPU
  module.def("draw_uniform_blocks", call_draw_uniform_blocks);
  module.def("attend", call_attend);
  module.def("attend_backward", call_attend_backward);
#endif
}
