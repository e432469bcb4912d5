"""Backends that fail late, devices that lack something, and releases of torch that do."""

import platform
from functools import partial
from unittest import mock

import pytest
import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode

import structdrop as sd
from structdrop import _backends
from structdrop._backends import native
from structdrop._backends.interface import Backend
from structdrop._backends.native import recipes
from structdrop._backends.smoke_test import try_a_launch
from structdrop._backends.triton import launcher
from structdrop._backends.triton.general import tuning
from structdrop._commands.cases import cases
from structdrop._commands.comparison import compare
from structdrop._core import spec
from tests.support.every_layer import EveryLayer, checked_outputs, ones
from tests.support.processes import ROOT, python
from tests.support.samples import padded
from tests.support.targets import channels_last, outcome, standing_in
from tools import ptx
from tools.offline.triton_kernels import compiling_nothing

CPU = torch.device("cpu")


@pytest.fixture
def triton_first(monkeypatch):
    """CPU tensors go to Triton by default, as a GPU's do, and nothing has been chosen yet."""
    monkeypatch.setitem(_backends.PREFERENCE, "cpu", ("triton", "cpu", "reference"))
    monkeypatch.setattr(_backends, "_defaults", {})
    monkeypatch.setattr(_backends, "_warned", set())
    # No other test compiles for this architecture, so Triton has nothing at hand.
    monkeypatch.setattr(launcher, "_not_compiled", {})
    with ptx.running(capability=86), mock.patch.object(_backends, "_requested", None):
        yield


def break_tritons_cache(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "file/cache"))


def test_when_triton_cannot_compile_the_next_backend_runs_after_one_warning(
    triton_first, monkeypatch, tmp_path
):
    x = torch.randn(2, 4, 8, 8)
    assert sd.backend_for(x) == "triton"
    break_tritons_cache(monkeypatch, tmp_path)
    with pytest.warns(
        UserWarning, match=r"(?s)falls back to the 'cpu' backend.*NotADirectory.*TRITON_CACHE_DIR"
    ) as caught:
        results = [outcome(layer, x, x) for layer in (sd.ProbDropBlock(0.3), sd.DropBlock(0.3))]
    assert len(caught) == 1
    with sd.use_backend("reference"):
        torch.testing.assert_close(results[0], outcome(sd.ProbDropBlock(0.3), x, x))
    with sd.use_backend("triton"), pytest.raises(RuntimeError, match=r"'triton' backend cannot run.*NotADir"):
        sd.AttentionDropout(8)(x[0])


def test_backward_too_goes_on_to_the_next_backend(triton_first, monkeypatch, tmp_path):
    x = torch.ones(2, 4, 8, 8, requires_grad=True)
    with standing_in("triton", _backends.Reference()):
        y = sd.DropBlock(0.3)(x)
    break_tritons_cache(monkeypatch, tmp_path)
    with pytest.warns(UserWarning, match="falls back to the 'cpu' backend"):
        assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("full"), RuntimeError("CUDA error: out of memory")])
def test_running_out_of_memory_in_the_first_launch_is_raised_and_forgotten(monkeypatch, error):
    backend = mock.Mock(drop=mock.Mock(side_effect=[error, lambda operands: None]))
    monkeypatch.setattr(native, "load", lambda name, device: try_a_launch(backend, CPU, "") or backend)
    monkeypatch.setitem(_backends.PREFERENCE, "cuda", ("cuda", "reference"))
    monkeypatch.setattr(_backends, "_defaults", {})
    x = mock.Mock(device=torch.device("cuda", 7))
    try:
        with pytest.raises(type(error)):
            sd.backend_for(x)
        assert sd.backend_for(x) == "cuda"
    finally:
        _backends.try_load.cache_clear()


def test_running_out_of_memory_while_loading_a_kernel_is_raised(triton_first):
    failing = mock.patch.object(
        triton.JITFunction, "warmup", side_effect=RuntimeError("[CUDA]: out of memory")
    )
    with failing, pytest.raises(RuntimeError, match="out of memory"):
        sd.Dropout()(torch.ones(64))
    assert sd.backend_for(torch.ones(1)) == "triton"


@pytest.mark.slow
def test_a_block_of_512_threads_has_the_registers_that_it_is_allowed(monkeypatch):
    monkeypatch.setattr(tuning, "TUNING", tuning.Tuning(sweep_threads=512))
    (case,) = (each for each in cases() if str(each).endswith("2x64x56x56, bfloat16, channels_last"))
    with ptx.running() as launches:
        compare(case._replace(shape=(2, 60, 56, 56)), "triton", CPU)
    assert (launches[0].name, launches[0].warps) == ("whole_layer_kernel", 16)


def test_no_block_is_allowed_more_registers_than_a_gpu_has(monkeypatch):
    monkeypatch.setattr(tuning, "TUNING", tuning.Tuning(sweep_threads=512))
    with compiling_nothing() as kernels:
        sd.ProbDropBlock()(channels_last(torch.empty(2, 60, 56, 56, dtype=torch.bfloat16)))
    ((_, options),) = kernels
    assert "'num_warps': 16" in options
    assert "'maxnreg': 128" in options


def test_triton_is_no_requirement():
    requirements = (ROOT / "pyproject.toml").read_text().partition("dependencies = [")[2].partition("]")[0]
    assert "torch>=" in requirements
    assert "triton" not in requirements


class NoFloat64OnMeta(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        assert not (isinstance(result, torch.Tensor) and result.is_meta and result.dtype == torch.float64)
        return result


def test_a_device_without_float64_is_asked_for_none(monkeypatch):
    monkeypatch.setattr(spec, "_WITHOUT_FLOAT64", ("meta",))
    with NoFloat64OnMeta():
        outputs = EveryLayer().to("meta")(ones(device="meta"))
    assert all(y.is_meta for y in outputs.values())


@pytest.mark.parametrize("p", [1e-6, 0.29, 1.0])
def test_a_device_without_float64_drops_the_same(monkeypatch, p):
    layer, x = padded(sd.ProbDropBlock(p, layout=sd.Tokens(2))), torch.randn(5, 100, 16)
    with sd.use_backend("reference"):
        expected = outcome(layer, x, x)
        monkeypatch.setattr(spec, "_WITHOUT_FLOAT64", ("cpu",))
        torch.testing.assert_close(outcome(layer, x, x), expected)


def test_the_flags_for_macos(monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    recipe = recipes.cpu("portable")
    assert "-Xpreprocessor -fopenmp" in " ".join(dict(recipe.sources)["cpu/backend.cpp"].flags)
    assert "-undefined dynamic_lookup" in " ".join(recipe.link.flags)
    assert "-lomp" in recipe.link.flags
    assert "-fopenmp" not in recipe.link.flags


def test_a_compiled_graph_that_is_replayed_without_python_follows_the_schedule(monkeypatch):
    """As a CUDA graph does, the replay has the first call's tensors, and any number in it stays as it was."""
    monkeypatch.setattr("structdrop._layers.modules._WITH_GRAPHS", ("cpu",))
    captured = []

    def capture(graph, inputs):
        captured.append(partial(graph, *inputs))
        return graph

    moved, beside_weights = EveryLayer().to("cpu"), EveryLayer()
    for model in (moved, beside_weights):
        torch.compiler.reset()
        schedule = sd.LinearSchedule(model, 1)
        torch.compile(model, backend=capture, fullgraph=True, dynamic=False)(ones())
        assert all(y.all() for y in captured[-1]())
        schedule.step()
        assert not any(y.all() for y in captured[-1]())


def test_a_tensor_subclass_that_returns_lists_keeps_its_class_and_gets_a_gradient():
    class Listing(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            result = super().__torch_function__(function, types, args, kwargs)
            return list(result) if "structdrop" in str(function) and isinstance(result, tuple) else result

    outputs = checked_outputs(EveryLayer(), {name: x.as_subclass(Listing) for name, x in ones().items()})
    assert len(outputs) == len(EveryLayer())


@pytest.mark.slow
def test_monais_tensors():
    from monai.data import MetaTensor

    inputs = {name: MetaTensor(x.detach()).requires_grad_() for name, x in ones().items()}
    assert all(type(y) is MetaTensor for y in checked_outputs(EveryLayer(), inputs).values())
    x = inputs["DropBlock"]
    y = sd.fused.add_relu(sd.DropBlock(0.3), x, x)
    assert type(y) is MetaTensor
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)
    attended = sd.fused.attention(sd.ProbDropBlock(0.3), x, x, x)
    assert type(attended) is MetaTensor
    assert torch.autograd.grad(attended.sum(), x)[0].any()


WITHOUT_PRIVATE_NAMES = """
import importlib, torch
from unittest import mock
real = importlib.import_module
with mock.patch("importlib.import_module", lambda name: object() if "torch" in name else real(name)):
    import structdrop as sd
assert not sd._core.torch_internals.is_ordinary(torch.ones(1))
x = torch.ones(2, 8, 8, 8, requires_grad=True)
for y in sd.ProbDropBlock(0.3)(x), sd.fused.add_relu(sd.DropBlock(0.3), x), sd.AttentionDropout(8, 0.3)(x[0]):
    assert 0 < y.count_nonzero() < y.numel()
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0].sum(), y.sum())
print("works")
"""


def test_a_torch_without_the_private_names():
    assert python("-c", WITHOUT_PRIVATE_NAMES)[0] == "works\n"


@pytest.mark.parametrize("case", [each for each in cases() if each.dtype == torch.float32][:26], ids=str)
@pytest.mark.parametrize("on", ["cpu", "cuda-on-fibers"], indirect=True)
def test_a_backend_needs_only_to_draw_and_apply_masks(on, case):
    real = _backends.try_load(on.backend, CPU)
    composed = type("Composed", (type(real),), {"drop": Backend.drop, "add_relu": Backend.add_relu})
    with standing_in(on.backend, composed(real._module)):
        compare(case, on.backend, CPU)
