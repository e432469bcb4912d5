"""The layers under torch's compilers and transforms."""

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.func import grad, jvp, vmap

import structdrop as sd

from .targets import needs_gpu

every_module = pytest.mark.parametrize(
    "module", [sd.ProbDropBlock, sd.DropBlock, sd.BatchDropBlock, sd.Dropout]
)
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[needs_gpu, pytest.mark.gpu])])


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch.compiler.reset()


def assert_gradient_has_the_outputs_mask(model, x):
    """`x` is all ones, so the output is the mask times the scale."""
    y = model(x)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], y)
    return y


@devices
@pytest.mark.parametrize(("module", "compiler"), [(sd.ProbDropBlock, "inductor"), (sd.Dropout, "aot_eager")])
def test_a_compiled_model_follows_a_schedule_from_zero(device, module, compiler):
    model, counter = nn.Sequential(module(0.5)), CompileCounterWithBackend(compiler)
    schedule, compiled = sd.LinearSchedule(model, 10), torch.compile(model, fullgraph=True, backend=counter)
    x = torch.ones(32, 64, 16, 16, device=device).to(memory_format=torch.channels_last).requires_grad_()
    for step in range(12):
        y = assert_gradient_has_the_outputs_mask(compiled, x)
        assert (y == 0).double().mean().item() == pytest.approx(min(step / 20, 0.5), abs=0.02)
        assert y.stride() == x.stride()
        schedule.step()
    assert counter.frame_count == 2


def test_two_calls_in_one_graph_draw_two_masks():
    layer = sd.ProbDropBlock(0.3)
    twice = torch.compile(lambda x: (layer(x), layer(x)), fullgraph=True, backend="aot_eager")
    assert not torch.equal(*twice(torch.ones(4, 4, 8, 8, requires_grad=True)))


@every_module
def test_dynamic_shapes_and_inplace_share_a_graph(module):
    layer, counter = module(0.3, inplace=True), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda x: layer(x * 1), fullgraph=True, dynamic=True, backend=counter)
    for shape in [(4, 5, 16, 17), (3, 6, 21, 20)]:
        assert (
            assert_gradient_has_the_outputs_mask(compiled, torch.ones(shape, requires_grad=True)) == 0
        ).any()
    assert counter.frame_count == 1


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_a_memory_budget_of_zero_keeps_the_mask(compiler):
    with torch._functorch.config.patch(activation_memory_budget=0):
        compiled = torch.compile(sd.ProbDropBlock(0.3), fullgraph=True, backend=compiler)
        assert (
            assert_gradient_has_the_outputs_mask(compiled, torch.ones(4, 4, 8, 8, requires_grad=True)) == 0
        ).any()


@every_module
def test_torch_func(module):
    layer, x = module(0.3), torch.ones(3, 4, 4, 12, 12)
    gradients, outputs = vmap(
        grad(lambda x: ((y := layer(x)).sum(), y), has_aux=True), randomness="different"
    )(x)
    assert torch.equal(gradients, outputs)
    assert len(outputs.unique(dim=0)) == 3
    assert len(vmap(layer, randomness="same")(x).unique(dim=0)) == 1
    y, tangent = jvp(layer, (x[0],), (2 * x[0],))
    assert (y == 0).any()
    assert torch.equal(tangent, 2 * y)


@every_module
def test_the_meta_device(module):
    x = torch.empty(2, 4, 8, 8, device="meta", requires_grad=True)
    assert torch.autograd.grad(module()(x).sum(), x)[0].shape == x.shape


@every_module
def test_fx_is_refused_and_export_in_eval_mode_leaves_no_trace(module):
    model = nn.Sequential(module(), nn.ReLU())
    with pytest.raises(TypeError, match=r"torch\.fx .* torch\.export"):
        torch.fx.symbolic_trace(model)
    graph = torch.export.export(model.eval(), (torch.ones(2, 4, 8, 8),)).graph
    assert [node.target for node in graph.nodes if node.op == "call_function"] == [
        torch.ops.aten.relu.default
    ]
