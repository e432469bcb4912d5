"""On a GPU, a compiled layer on tokens only draws its mask, and Inductor fuses the other steps."""

import math

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters

import structdrop as sd
from bench import compiled_bytes
from bench.compiled_bytes import fusing_backward_on
from bench.memory import saved_bytes
from structdrop._ops import fusible_drop
from structdrop._ops.method import Method
from tests.ops.test_fusible_mask import (  # noqa: F401  (the first two are fixtures)
    _as_on_a_gpu,
    _nothing_compiled,
    as_on_a_gpu,
    assert_identical,
    compilers,
    devices,
    dtypes_and_shapes,
    hard_gradient,
)

TOKENS = sd.Tokens(2)
LAYERS = {
    "per token": sd.ProbDropBlock(0.3, layout=TOKENS),
    "the paper's form": sd.ProbDropBlock(0.3, layout=TOKENS, causal=False, max_saliency=math.inf),
    "DropBlock": sd.DropBlock(0.3, layout=TOKENS),
    "BatchDropBlock": sd.BatchDropBlock(0.3, layout=TOKENS),
    "Dropout": sd.Dropout(0.3),
}


def operators_of(function, *inputs):
    """Ours, in the graph that Dynamo makes."""
    steps = []

    def note(graph, _):
        for module in graph.modules():
            steps.extend(str(node.target) for node in module.graph.nodes)
        return graph

    torch.compile(function, fullgraph=True, backend=note)(*inputs)
    return [step.split(".")[1] for step in steps if step.startswith("structdrop.")]


@as_on_a_gpu
@devices
@compilers
@dtypes_and_shapes
def test_the_results_are_eager_modes(device, compiler, dtype, dynamic):
    """Heads of 40 end within their second word. The views have other strides, and other axes."""
    views = [lambda x: x.transpose(0, 1), lambda x: x[0], lambda x: x[None]]
    cases = [(layer, lambda x: x) for layer in LAYERS.values()]
    cases += [(LAYERS[name], view) for name in ("per token", "Dropout") for view in views]

    def run(inputs):
        return [layer(view(x)) for (layer, view), x in zip(cases, inputs, strict=True)]

    def results(run, inputs):
        torch.manual_seed(1)
        outputs = run(inputs)
        return outputs, torch.autograd.grad(outputs, inputs, [hard_gradient(y.contiguous()) for y in outputs])

    compiled = torch.compile(run, fullgraph=True, dynamic=dynamic, backend=compiler)
    for length in (9, 14) if dynamic else (9,):
        inputs = [torch.randn(3, length, 80, dtype=dtype, device=device, requires_grad=True) for _ in cases]
        assert_identical(results(compiled, inputs), results(run, inputs))
    assert counters["stats"]["unique_graphs"] == 1


def test_where_the_mask_is_drawn_alone():
    x, layer = torch.randn(3, 9, 80), LAYERS["per token"]
    assert operators_of(lambda x: layer(x), x) == ["drop_blocks"]
    with fusing_backward_on("cpu"):
        assert operators_of(lambda x: [each(x) for each in LAYERS.values()], x) == ["drop_in_steps"] * 5
        assert operators_of(lambda x: layer(x, x[..., 0] > 0), x) == ["drop_blocks"]
        assert operators_of(lambda x: LAYERS["Dropout"](x), x[None]) == ["drop_blocks"]
        with pytest.warns(UserWarning, match="exported in training mode"):
            assert "drop_blocks" in str(torch.export.export(layer, (x,)).graph)


@as_on_a_gpu
@pytest.mark.parametrize("name", ["per token", "Dropout"])
def test_several_joints_save_no_more_than_in_eager_mode(name):
    weight = torch.randn(64, 64)

    def run(x):
        for _ in range(3):
            x = (x + LAYERS[name](x @ weight)).sigmoid()
        return x

    x = torch.randn(4, 32, 64, requires_grad=True)
    compiled = torch.compile(run, fullgraph=True, backend="aot_eager_decomp_partition")
    assert saved_bytes(lambda: compiled(x)) <= saved_bytes(lambda: run(x))


@as_on_a_gpu
def test_a_graph_that_is_run_as_it_is_has_a_second_derivative():
    x = torch.ones(2, 9, 80, requires_grad=True)
    y = torch.compile(LAYERS["per token"], fullgraph=True, backend="eager")(x)
    (dx,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
    torch.testing.assert_close(torch.autograd.grad(dx.sum(), x)[0], 2 * y.square())


@as_on_a_gpu
def test_an_empty_batch_and_in_place():
    layer = sd.ProbDropBlock(0.3, layout=TOKENS, inplace=True)
    compiled = torch.compile(lambda x: layer(x), fullgraph=True, backend="aot_eager", dynamic=False)
    assert compiled(torch.ones(0, 9, 80)).shape == (0, 9, 80)
    x = torch.ones(2, 9, 80)
    assert torch.equal(compiled(x), x)
    assert (x == 0).any()


@as_on_a_gpu
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode):
    layer, x = LAYERS["per token"], torch.randn(2, 9, 80)
    with mode():
        runs = torch.compile(lambda x: layer(x), fullgraph=True, backend="aot_eager"), layer
        assert_identical(*(torch.manual_seed(0) and run(x) for run in runs))


@pytest.mark.parametrize("name", ["per token", "DropBlock"])
def test_opcheck(name):
    spec = LAYERS[name]._spec(TOKENS)
    x = torch.randn(9, 3, 80).transpose(0, 1)
    arguments = (x if spec.salient else None, x.shape, x.dtype, torch.tensor(7), 0.3, None)
    torch.library.opcheck(fusible_drop.operator, arguments, Method(spec, TOKENS, None).as_keywords())


@pytest.mark.slow
@pytest.mark.parametrize(("norm_first", "autocast"), [(False, False), (True, True)])
def test_a_compiled_joint_moves_hardly_more_bytes_than_with_torchs_dropout(norm_first, autocast):
    layers = nn.Dropout(0.1), sd.Dropout(0.1), sd.ProbDropBlock(0.1, layout=sd.Tokens(compiled_bytes.HEADS))
    torchs, *ours = (sum(compiled_bytes.count_joint(layer, norm_first, autocast)) for layer in layers)
    assert max(ours) <= 1.03 * torchs
