"""A compiled backward applies the mask in torch's own operations, which Inductor can fuse."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import counters
from torchvision.models.resnet import BasicBlock

import structdrop as sd
from bench import compiled_bytes
from bench.compiled_bytes import fusing_backward_on
from bench.memory import saved_bytes
from tests.support.every_layer import KINDS, Site, batch
from tests.support.targets import channels_last, needs_gpu

devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[needs_gpu, pytest.mark.gpu])])
dtypes_and_shapes = pytest.mark.parametrize(
    ("dtype", "dynamic"), [(torch.bfloat16, False), pytest.param(torch.float32, True, marks=pytest.mark.slow)]
)
compilers = pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
as_on_a_gpu = pytest.mark.usefixtures("_as_on_a_gpu")
assert_identical = partial(torch.testing.assert_close, rtol=0, atol=0, equal_nan=True)


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch.compiler.reset()
    counters.clear()
    # With torch's own generator in place of Inductor's, the keys are eager mode's.
    with (
        torch._inductor.config.patch(fallback_random=True),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield


@pytest.fixture
def _as_on_a_gpu():
    with fusing_backward_on("cpu", "cuda"):
        yield


def tail(layer):
    return lambda x: sd.fused.add_relu(layer, x, x.detach().flip(0))


def cases(side, **options):
    """By name, a function and its input: each layout, each way of sharing a mask or a scale, and padding."""
    maps = torch.randn(3, 5, side, side + 1, **options)
    inputs = batch(torch.randn, 3, side, **options)
    return {name: (Site(name), inputs[name]) for name in KINDS if name != "AttentionDropout"} | {
        "channels_last": (sd.ProbDropBlock(0.3, 3, rescale="plane"), channels_last(maps)),
        "NHWC": (sd.DropBlock(0.3, 3, layout="NHWC"), maps.movedim(1, -1).contiguous()),
        "NCL": (sd.DropBlock(0.3, 3, layout="NCL"), maps.flatten(2).clone()),
        "NCDHW": (sd.DropBlock(0.3, 2), torch.stack([maps] * 3, 2)),
        "Dropout on one axis": (sd.Dropout(0.3), maps.flatten().clone()),
        "add and ReLU": (tail(sd.ProbDropBlock(0.3, 3)), maps.clone()),
        "add and ReLU with a shared mask": (tail(sd.BatchDropBlock(0.3, 3)), channels_last(maps)),
    }


def hard_gradient(like):
    """Half of it is NaN or infinite, which multiplying by a mask would spread to the dropped places."""
    choices = torch.tensor([torch.nan, torch.inf, -torch.inf, 1, 1, 1]).to(like)
    return torch.randn_like(like) * choices[torch.randint_like(like, 6, dtype=torch.int64)]


def gradients(run, inputs):
    torch.manual_seed(1)
    outputs = run(inputs)
    found = torch.autograd.grad(outputs, list(inputs.values()), [hard_gradient(y) for y in outputs])
    return dict(zip(inputs, found, strict=True))


@as_on_a_gpu
@devices
@compilers
@dtypes_and_shapes
def test_the_gradients_are_eager_modes(device, compiler, dtype, dynamic):
    functions = {name: function for name, (function, _) in cases(9).items()}

    def run(inputs):
        return [functions[name](x) for name, x in inputs.items()]

    compiled = torch.compile(run, fullgraph=True, dynamic=dynamic, backend=compiler)
    for side in (9, 32, 14) if dynamic else (9,):  # only planes of side 32 fill their last word
        inputs = {
            name: x.requires_grad_() for name, (_, x) in cases(side, dtype=dtype, device=device).items()
        }
        expected = gradients(run, inputs)
        assert all((dx == 0).any() and dx.isnan().any() for dx in expected.values())
        assert_identical(gradients(compiled, inputs), expected)
    assert counters["stats"]["unique_graphs"] == 1


@as_on_a_gpu
@devices
@pytest.mark.slow
def test_between_convolutions_whose_memory_format_inductor_may_change(device):
    first, second = (torch.nn.Conv2d(128, 128, 3, padding=1, device=device) for _ in range(2))
    layer = sd.ProbDropBlock(0.3, 3)

    def run(x):
        return second(layer(second(sd.fused.add_relu(layer, first(x), x))))

    def gradient(run):
        torch.manual_seed(1)
        return torch.autograd.grad(run(x).square().sum(), x)

    x = torch.randn(2, 128, 7, 7, device=device, requires_grad=True)
    compiled = torch.compile(run, fullgraph=True, options={"force_layout_optimization": True})
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        torch.testing.assert_close(gradient(compiled), gradient(run), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("form", [nullcontext, compiled_bytes.in_a_gpus_form], ids=["CPU", "GPU"])
def test_an_attached_nchw_block_gives_eager_modes_results(form):
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 32, 1), BasicBlock(32, 32), torch.nn.Conv2d(32, 4, 1))
    sd.attach(model, sd.ProbDropBlock(0.3, 3), where="branch")
    x = torch.randn(2, 3, 7, 7, requires_grad=True)

    def results(run):
        torch.manual_seed(1)
        y = run(x)
        return y, torch.autograd.grad(y.square().sum(), [x, *model.parameters()])

    with form():
        actual = results(torch.compile(model, fullgraph=True))
    torch.testing.assert_close(actual, results(model), rtol=1e-3, atol=1e-3)


def calls_of_the_operator(function, dynamic=False, arrange=channels_last):
    """How often a compiled backward calls `apply_mask`."""
    steps = []

    def note(graph, _):
        steps.extend(node.target for node in graph.graph.nodes)
        return make_boxed_func(graph)

    compiled = torch.compile(function, dynamic=dynamic, backend=aot_autograd(fw_compiler=note))
    compiled(arrange(torch.randn(2, 8, 9, 9)).requires_grad_()).sum().backward()
    assert any("structdrop" in str(step) for step in steps)
    return steps.count(torch.ops.structdrop.apply_mask.default)


@pytest.mark.parametrize(("fusing", "calls"), [(("cpu",), 0), ((), 1)])
def test_backward_calls_our_operator_only_where_fusing_is_off(fusing, calls):
    with fusing_backward_on(*fusing):
        assert calls_of_the_operator(sd.ProbDropBlock(0.3)) == calls


def test_a_cpu_fuses_only_the_end_of_a_residual_block_of_one_size_in_channels_last():
    layer = sd.ProbDropBlock(0.3)
    assert calls_of_the_operator(lambda x: sd.fused.add_relu(layer, x, -x)) == 0
    assert calls_of_the_operator(lambda x: sd.fused.add_relu(layer, x, -x), dynamic=True) == 1
    assert calls_of_the_operator(lambda x: sd.fused.add_relu(layer, x, -x), arrange=torch.clone) == 1
    assert calls_of_the_operator(lambda x: sd.fused.add_relu(layer, x)) == 1
    assert calls_of_the_operator(layer) == 1


@compilers
def test_a_cpus_own_form_is_exact_and_saves_one_bit_an_element(compiler):
    layer = sd.ProbDropBlock(0.3, 3, rescale="plane")
    maps = torch.randn(3, 19, 9, 10)  # a plane ends within its third word
    inputs = {
        "NCHW": maps,
        "channels_last": channels_last(maps),
        "bfloat16": channels_last(maps.bfloat16()),
        "one word": channels_last(maps[..., :4, :8].double()),
    }

    def run(inputs):
        return [sd.fused.add_relu(layer, x, x) for x in inputs.values()]

    inputs = {name: x.clone().requires_grad_() for name, x in inputs.items()}
    compiled = torch.compile(run, fullgraph=True, backend=compiler)
    assert_identical(gradients(compiled, inputs), gradients(run, inputs))
    assert saved_bytes(lambda: compiled(inputs)) == saved_bytes(lambda: run(inputs))


@as_on_a_gpu
@devices
@compilers
def test_one_bit_an_element_is_saved(device, compiler):
    x = torch.randn(4, 8, 32, 32, device=device, requires_grad=True)
    compiled = torch.compile(tail(sd.ProbDropBlock(0.3, rescale="plane")), fullgraph=True, backend=compiler)
    scales = 4 * 8 * 4
    assert saved_bytes(lambda: compiled(x)) == x.numel() // 8 + scales


@as_on_a_gpu
def test_a_graph_that_is_run_as_it_is_has_a_second_derivative():
    x = torch.ones(2, 8, 9, 9, requires_grad=True)
    y = torch.compile(sd.ProbDropBlock(0.3), fullgraph=True, backend="eager")(x)
    (dx,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
    torch.testing.assert_close(torch.autograd.grad(dx.sum(), x)[0], 2 * y.square())


@as_on_a_gpu
def test_an_empty_batch():
    x = torch.ones(0, 8, 9, 9, requires_grad=True)
    y = torch.compile(sd.ProbDropBlock(0.3), fullgraph=True, backend="aot_eager")(x)
    assert torch.autograd.grad(y.sum(), x)[0].shape == x.shape


@pytest.mark.slow
def test_a_compiled_bottleneck_moves_fewer_bytes_than_a_plain_one_or_hardly_more():
    plain, salient, uniform = map(compiled_bytes.count, (None, sd.ProbDropBlock(0.1), sd.DropBlock(0.1)))
    assert max(salient.backward, uniform.backward) < plain.backward
    assert sum(salient) <= 0.92 * sum(plain)
    assert sum(uniform) <= 1.02 * sum(plain)
    assert sum(compiled_bytes.count(sd.ProbDropBlock(0.1), as_on_a_gpu=False)) <= 1.02 * sum(plain)


@pytest.mark.slow
def test_an_nchw_bottleneck_is_not_transposed_at_its_site():
    count = partial(compiled_bytes.count, where="branch", memory_format=torch.contiguous_format)
    assert sum(count(sd.ProbDropBlock(0.1))) <= 1.02 * sum(count(None))
