"""A GPU kernel is compared with the reference before its first use, and one that fails gives way."""

import math
import re
import sys
import warnings
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import structdrop as sd
from structdrop import _backends
from structdrop._backends import first_use
from structdrop._backends.native.binding import Native
from structdrop._backends.triton.attention import launch as attention_launch
from structdrop._backends.triton.strips import launch as strips
from structdrop._commands import attention_comparison, comparison
from structdrop._commands.attention_cases import ATTENTION_CASES
from structdrop._commands.cases import cases
from structdrop._commands.comparison import Case
from structdrop._verification import generated, planes
from tests.backends.triton import sweep
from tests.support.processes import python
from tests.support.targets import channels_last, needs_gpu, outcome, standing_in
from tools import ptx, shim
from tools.offline.triton_kernels import compiling_nothing

CPU = torch.device("cpu")
CASES = [case for case in cases() if case.name != "64-bit offsets"]


def forget():
    """As a new process would."""
    first_use._passed.clear()
    first_use._faults.clear()
    _backends._warned.clear()
    attention_launch._launcher.cache_clear()


@pytest.fixture(autouse=True)
def trials(monkeypatch, tmp_path):
    """No kernel has been verified. It gives the names of those for which a trial is run."""
    monkeypatch.setattr(first_use, "cache_folder", lambda: tmp_path)
    if not torch.cuda.is_available():
        monkeypatch.setattr(first_use, "describe", lambda device: ("Test GPU", "1.2.3"))
    names, verify = [], first_use._verify
    monkeypatch.setattr(
        first_use, "_verify", lambda kernel, rest: names.append(kernel.name) or verify(kernel, rest)
    )
    forget()
    yield names
    forget()


@contextmanager
def cuda_on_fibers():
    with standing_in("cuda", Native(shim.backend()._module, gpu=0)), sd.use_backend("cuda"):
        yield


@contextmanager
def as_on_a_gpu(capability=90):
    """CPU tensors go to Triton's compiled PTX by default, and then to CUDA's kernels."""
    with (
        mock.patch.dict(_backends.PREFERENCE, cpu=("triton", "cuda", "reference")),
        mock.patch.object(_backends, "_defaults", {}),
        cuda_on_fibers(),
        ptx.running(capability=capability, verified=True) as launches,
        mock.patch.object(_backends, "_requested", None),
    ):
        yield launches


@contextmanager
def planted(kernels, right, wrong):
    """In the PTX of the kernels whose names match, one thing is changed."""
    load = ptx._load

    def load_changed(text):
        if re.search(rf"\.entry ({kernels})\(", text):
            text, count = re.subn(right, wrong, text)
            assert count
        return load(text)

    with mock.patch.object(ptx, "_load", load_changed):
        yield


WRONG_MASK = (r"-766435501\b|\b3528531795\b", "12345")  # one of Philox's multipliers
WRONG_SCALE = (r"div\.rn\.f32(\s+)(%\w+), ([^;]*);", r"\g<0> mul.f32 \2, \2, 0f3F828F5C;")  # 2% more
WRONG_SOFTMAX_SCALE = ("0f3FB8AA3B", "0f3FD00000")  # in place of log2(e)


def layer_results(layer=sd.ProbDropBlock(0.3), shape=(2, 64, 7, 7)):  # noqa: B008
    torch.manual_seed(0)
    x = channels_last(torch.randn(shape, dtype=torch.bfloat16))
    return outcome(layer, x, x)


def on_the_reference(results):
    with sd.use_backend("reference"):
        return results()


def names_of(launches):
    names = [each.name for each in launches]
    launches.clear()
    return names


@pytest.mark.slow
@pytest.mark.parametrize("fault", [WRONG_MASK, WRONG_SCALE], ids=["mask", "scale"])
@pytest.mark.parametrize(
    ("faulty", "fallback", "then"),
    [
        ("strip_kernel", "the general kernels of 'triton'", ["whole_layer_kernel"]),
        ("strip_kernel|whole_layer_kernel", "the 'cuda' backend", []),
    ],
)
def test_a_wrong_kernel_gives_way_to_the_next(fault, faulty, fallback, then):
    with as_on_a_gpu() as launches, planted(faulty, *fault):
        with pytest.warns(UserWarning, match=f"falls back to {fallback}") as caught:
            results = [layer_results(), names_of(launches), layer_results()][::2]
        # The trials are not repeated, and backward keeps its tuned kernel.
        assert names_of(launches) == [*then, "apply_interleaved_kernel"]
        with (
            sd.use_backend("triton"),
            pytest.raises(RuntimeError, match=r"strip_kernel .* failed verification"),
        ):
            layer_results()
    (warning,) = caught
    for fact in (
        "strip_kernel",
        "Test GPU",
        "1.2.3",
        "bfloat16",
        "(2, 64, 7, 7)",
        "Mismatched",
        torch.__version__,
    ):
        assert fact in str(warning.message)
    torch.testing.assert_close(results, [on_the_reference(layer_results)] * 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "fault", "layer", "shape"),
    [
        ("apply_interleaved_kernel", (r"\bmul\.f32", "add.f32"), sd.ProbDropBlock(0.3), (2, 64, 7, 7)),
        ("strip_kernel", WRONG_SCALE, sd.DropBlock(0.3), (3, 256, 28, 28)),
        ("strip_kernel", WRONG_MASK, lambda x: sd.fused.add_relu(sd.ProbDropBlock(0.3), x, x), (2, 64, 7, 7)),
        ("band_mask_kernel", WRONG_SCALE, sd.ProbDropBlock(0.3), (1, 16, 100, 100)),
    ],
    ids=["backward", "a batch's scale, of which only some planes are compared", "the fused tail", "bands"],
)
def test_other_wrong_kernels(kernel, fault, layer, shape):
    results = partial(layer_results, layer, shape)
    with as_on_a_gpu(), planted(kernel, *fault), pytest.warns(UserWarning, match="general kernels"):
        actual = results()
    torch.testing.assert_close(actual, on_the_reference(results))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "fault"),
    [("strip_kernel", (r"set\.eq\.", "set.ne.")), ("apply_interleaved_kernel", ("39304", "48042"))],
    ids=["the gate", "backward"],
)
def test_a_wrong_kernel_on_a_branch(kernel, fault):
    results = partial(
        comparison.outcome, Case("", _PROB, (2, 64, 7, 7), arrange=channels_last, fused="branch")
    )
    fails = pytest.raises(RuntimeError, match=rf"{kernel} .* failed verification")
    with as_on_a_gpu(), planted(kernel, *fault), fails:
        results("triton", CPU)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "fault", "name"),
    [
        ("rows_kernel", WRONG_SCALE, "the mask of causal heads"),
        ("seed_kernel", WRONG_MASK, "the mask of Dropout"),
    ],
)
def test_a_wrong_kernel_that_only_draws_a_mask(kernel, fault, name):
    case = next(each for each in CASES if each.name == name)
    with as_on_a_gpu(), planted(kernel, *fault), pytest.raises(RuntimeError, match=f"{kernel} .* failed"):
        comparison.outcome(case, "triton", CPU)
    forget()
    with as_on_a_gpu():
        actual = comparison.outcome(case, "triton", CPU)
    torch.testing.assert_close(actual, comparison.outcome(case, "reference", CPU), equal_nan=True)


def attention_results():
    torch.manual_seed(0)
    *inputs, d_out = (torch.randn(1, 1, 40, 64, dtype=torch.bfloat16, requires_grad=True) for _ in range(4))
    out = sd.fused.attention(sd.ProbDropBlock(0.3, layout=sd.AttentionMap()), *inputs)
    return out, torch.autograd.grad(out, inputs, d_out)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["row_attend_kernel", "key_gradient_kernel"])
def test_a_wrong_softmax_scale(kernel):
    warns = pytest.warns(UserWarning, match=r"(?s)falls back to the 'cuda' backend.*failed verification")
    with as_on_a_gpu(capability=80), planted(kernel, *WRONG_SOFTMAX_SCALE), warns:
        actual = attention_results()
    torch.testing.assert_close(actual, on_the_reference(attention_results), rtol=0, atol=0.02)


@pytest.mark.slow
def test_right_attention_kernels_pass(trials):
    with as_on_a_gpu(capability=80), warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        attention_results()
    assert trials == ["row_attend_kernel", "query_gradient_kernel"]
    assert len(first_use._passed) == 3


@pytest.mark.slow
def test_without_gluon_the_general_kernels_run(monkeypatch):
    monkeypatch.setitem(sys.modules, f"{strips.__package__}.kernels", None)
    monkeypatch.setattr(strips, "_kernel", strips._kernel.__wrapped__)
    with as_on_a_gpu() as launches:
        with pytest.warns(UserWarning, match=r"(?s)general kernels.*importing strip_kernel failed") as caught:
            results = layer_results()
        assert set(names_of(launches)) == {"whole_layer_kernel", "apply_kernel"}
    assert len(caught) == 1
    torch.testing.assert_close(results, on_the_reference(layer_results))


def test_nothing_but_the_strip_kernels_imports_gluon():
    code = "import sys, triton\nsys.modules['triton.experimental.gluon'] = None\n"
    assert (
        python("-c", f"{code}import structdrop._backends.triton.backend\nprint('imported')")[0]
        == "imported\n"
    )


def test_a_wrong_cuda_kernel_gives_way_to_the_reference(monkeypatch):
    monkeypatch.setitem(_backends.PREFERENCE, "cpu", ("cuda", "reference"))
    monkeypatch.setattr(_backends, "_defaults", {})
    drop = Native.drop
    monkeypatch.setattr(Native, "drop", lambda *job: lambda each: drop(*job)(each._replace(first_plane=1)))
    warns = pytest.warns(UserWarning, match=r"(?s)the 'reference' backend.*kernel -?\d+ of .* failed")
    with cuda_on_fibers(), mock.patch.object(_backends, "_requested", None), warns:
        results = layer_results()
    torch.testing.assert_close(results, on_the_reference(layer_results))


def test_a_pass_is_remembered_for_one_gpu_and_one_driver(trials, monkeypatch):
    def count_in_a_new_process(gpu, driver):
        forget()
        trials.clear()
        monkeypatch.setattr(first_use, "describe", lambda device: (gpu, driver))
        with cuda_on_fibers():
            layer_results()
            layer_results(shape=(5, 64, 7, 7))
        return len(trials)

    machines = [("A", "1"), ("A", "1"), ("A", "2"), ("B", "1"), ("A", None), ("A", None)]
    assert [count_in_a_new_process(*each) for each in machines] == [2, 0, 2, 2, 2, 2]


@pytest.mark.parametrize(("rounds", "passes"), [("-++++++", True), ("--+-", False), ("-++-+++-", False)])
def test_a_failure_is_forgiven_only_if_it_is_rare(rounds, passes):
    compare = mock.Mock(side_effect=[None if each == "+" else AssertionError("wrong") for each in rounds])
    with nullcontext() if passes else pytest.raises(AssertionError, match="on this input: wrong"):
        generated.compare_in_rounds(compare, 2**20, "this input")
    assert compare.call_count == len(rounds)


def test_a_cache_that_cannot_be_written_is_no_fault(trials, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setattr(first_use, "cache_folder", lambda: tmp_path / "file")
    with cuda_on_fibers():
        layer_results()
        layer_results()
    assert len(trials) == 2


def test_a_trial_leaves_no_trace_and_ignores_the_callers_state(trials):
    def step():
        torch.manual_seed(0)
        x = torch.randn(2, 8, 8, 8, requires_grad=True)
        with torch.autocast("cpu"), torch.device("meta"):
            y = checkpoint(lambda x: sd.ProbDropBlock(0.3, inplace=True)(x * 1), x, use_reentrant=False)
        return y, torch.autograd.grad(y.sum(), x), torch.get_rng_state()

    with cuda_on_fibers():
        results = step()
    assert len(trials) == 2
    torch.testing.assert_close(results, on_the_reference(step))


@pytest.mark.slow
def test_a_trial_does_not_use_the_callers_input_or_rate():
    with as_on_a_gpu(), planted("strip_kernel", *WRONG_MASK), pytest.warns(UserWarning, match="verification"):
        sd.ProbDropBlock(1e-30)(channels_last(torch.zeros(2, 64, 7, 7, dtype=torch.bfloat16)))


@pytest.mark.parametrize("case", [each for each in ATTENTION_CASES if each.dtype == torch.float32], ids=str)
def test_products_in_tf32_fail_no_kernel(trials, case):
    def in_tf32(x):
        return (
            (x.contiguous().view(torch.int32) + 2**12 & -(2**13)).view(x.dtype)
            if x.dtype == case.dtype
            else x
        )

    with (
        cuda_on_fibers(),
        mock.patch.object(torch.Tensor, "__matmul__", lambda a, b: in_tf32(a).matmul(in_tf32(b))),
    ):
        run(case, "cuda")
    assert trials
    assert not first_use._faults


def test_running_out_of_memory_in_a_trial_is_raised_and_forgotten(trials):
    with cuda_on_fibers():
        full = mock.patch.object(planes, "_filled", side_effect=torch.OutOfMemoryError("full"))
        with full, pytest.raises(torch.OutOfMemoryError):
            layer_results()
        layer_results()
    assert not first_use._faults


_PROB, _UNIFORM = partial(sd.ProbDropBlock, 0.3), partial(sd.DropBlock, 0.3)
_PAPER = partial(_PROB, causal=False, max_saliency=math.inf)

# Trials of these are smaller than they are, or compare only some of their planes.
LARGE = [
    Case("large", _PROB, (5, 200, 28, 28), fused="add_relu"),
    Case("large", _PROB, (4, 192, 28, 28), arrange=channels_last, fused="affine_add_relu"),
    Case("large", _UNIFORM, (4, 192, 28, 28), torch.float32, channels_last, "add_relu"),
    Case("large", _PROB, (5, 200, 28, 28), fused="branch"),
    Case("large", _UNIFORM, (4, 192, 28, 28), arrange=channels_last, fused="affine_branch"),
    Case("large", partial(_PROB, rescale="batch", inplace=True), (1, 35, 301, 260)),
    Case("large", partial(sd.BatchDropBlock, 0.3), (33, 8, 40, 40), fused="relu"),
    Case(
        "large",
        partial(sd.BatchDropBlock, 0.3, share="batch", layout=sd.Tokens(2)),
        (4, 600, 256),
        padded=True,
    ),
    Case("large", partial(sd.Dropout, 0.3), (3001, 100)),
    Case("large", partial(_PROB, layout=sd.Tokens(12)), (5, 100, 4608), padded=True),
    Case("large", partial(_PROB, layout=sd.AttentionMap()), (3, 3, 300, 300), padded=True),
    Case("large", partial(_PAPER, layout=sd.AttentionMap()), (2, 1, 600, 600), padded=True),
    Case("large", partial(_PROB, layout="NCL"), (3, 40, 9000), padded=True),
    Case("large", partial(_UNIFORM, layout=sd.TokenGrid(14, prefix=1)), (7, 197, 768)),
    Case("large", partial(sd.AttentionDropout, 96, 0.3), (7, 197, 96), padded=True),
]


def run(case, backend, device=CPU):
    (comparison if isinstance(case, Case) else attention_comparison).outcome(case, backend, device)


@pytest.mark.parametrize(
    "case",
    [
        *(case for case in CASES if case.dtype == torch.bfloat16),
        *(case for case in ATTENTION_CASES if case.dtype != torch.float16),
        *(pytest.param(case, marks=pytest.mark.slow) for case in LARGE),
    ],
    ids=str,
)
def test_right_cuda_kernels_pass(trials, case):
    with cuda_on_fibers():
        run(case, "cuda")
    assert trials
    assert not first_use._faults


@pytest.mark.slow
def test_each_trial_selects_the_triton_kernels_of_its_call_and_no_other():
    """Nothing is compiled or run, so nothing is compared either."""
    with ExitStack() as patches:
        patches.enter_context(mock.patch.object(generated, "_MOST_ROUNDS", 1))
        patches.enter_context(mock.patch.object(first_use, "describe", return_value=("Test GPU", None)))
        patches.enter_context(mock.patch.object(torch.testing, "assert_close"))
        patches.enter_context(mock.patch.object(planes, "_assert_all_written"))
        needless = {}
        for case in [*CASES, *LARGE, *ATTENTION_CASES, *map(sweep.random_case, range(100))]:
            forget()
            with compiling_nothing() as without_trials:
                run(case, "triton")
            forget()
            with compiling_nothing(verified=True) as with_trials:
                run(case, "triton")
            if with_trials != without_trials:
                needless[str(case)] = [name for name, _ in with_trials - without_trials]
    assert needless == {}


@needs_gpu
@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", "cuda"])
@pytest.mark.parametrize("case", [*CASES[:16], *LARGE, *ATTENTION_CASES], ids=str)
def test_right_kernels_pass_on_a_gpu(trials, case, backend):
    device = torch.device("cuda", 0)
    fresh = type(_backends.try_load(backend, device))
    arguments = (0,) if backend == "triton" else (_backends.try_load(backend, device)._module, 0)
    with standing_in(backend, fresh(*arguments)):
        run(case, backend, device)
    assert trials
    assert not first_use._faults
    assert first_use.describe(0)[1]


@needs_gpu
@pytest.mark.gpu
def test_no_trial_of_triton_runs_during_a_capture(trials):
    x = torch.ones(2, 8, 13, 11, device="cuda")
    assert sd.backend_for(x) == "triton"
    graph = torch.cuda.CUDAGraph()
    with pytest.warns(UserWarning, match="cannot be verified while a CUDA graph"), torch.cuda.graph(graph):
        y = sd.functional.prob_drop_block(x, 0.3)
    graph.replay()
    assert not trials
    assert 0 < y.count_nonzero() < y.numel()


@needs_gpu
@pytest.mark.gpu
def test_a_warm_up_at_a_rate_of_zero_verifies_tritons_kernels_for_a_capture(trials):
    layer, x = sd.ProbDropBlock(0.0).cuda(), torch.ones(2, 8, 11, 13, device="cuda", requires_grad=True)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.autograd.grad(layer(x).sum(), x)
    assert trials
    with sd.use_backend("triton"), torch.cuda.graph(graph, stream=stream):
        (dx,) = torch.autograd.grad(layer(x).sum(), x)
    layer.p = 0.3
    graph.replay()
    assert 0 < dx.count_nonzero() < dx.numel()
