"""Every layer under torch's compilers, transforms and exporters."""

import io
from functools import partial

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.func import grad, jvp, vmap
from torch.utils.checkpoint import checkpoint

import structdrop as sd
from structdrop import functional
from tests.support.every_layer import (
    KINDS,
    WIDTH,
    EveryLayer,
    Network,
    Site,
    alike,
    assert_draws_as_eager,
    batch,
    checked_outputs,
    ones,
    shares,
)
from tests.support.targets import channels_last, needs_gpu

each_layer = pytest.mark.parametrize("name", KINDS)
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[needs_gpu, pytest.mark.gpu])])
assert_identical = partial(torch.testing.assert_close, rtol=0, atol=0)


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch.compiler.reset()
    counters.clear()


def graphs():
    """A count of the backend's calls would include the traces that were abandoned and begun again."""
    return counters["stats"]["unique_graphs"]


def assert_all_drop(outputs):
    assert [name for name, share in shares(outputs).items() if not 0.05 < share < 0.6] == []


def loss_and_gradients(run, network, inputs):
    torch.manual_seed(1)
    loss = run(inputs)
    return loss, torch.autograd.grad(loss, list(network.parameters()))


@pytest.mark.slow
@devices
def test_inductor_follows_a_schedule_from_zero_through_changing_shapes(device):
    model = EveryLayer().to(device)
    schedule = sd.LinearSchedule(model, 10)
    # With torch's own generator in place of Inductor's, the keys are eager mode's.
    compiled = torch.compile(model, fullgraph=True, dynamic=True, options={"fallback_random": True})
    for step in range(12):
        inputs = ones(20 + step, 33 + step, device)
        inputs["ProbDropBlock"] = channels_last(inputs["ProbDropBlock"].detach()).requires_grad_()
        assert_draws_as_eager(partial(checked_outputs, compiled, inputs), model, inputs)
        schedule.step()
    outputs = compiled(inputs)
    assert_all_drop(outputs)
    assert outputs["ProbDropBlock"].stride() == inputs["ProbDropBlock"].stride()
    assert graphs() == 1


def test_by_default_a_schedule_and_changing_shapes_take_three_graphs():
    model = EveryLayer()
    schedule, compiled = (
        sd.LinearSchedule(model, 12),
        torch.compile(model, fullgraph=True, backend="aot_eager"),
    )
    for step in range(14):
        outputs = checked_outputs(compiled, ones(*[(20, 12), (21, 13), (22, 14)][step // 5]))
        schedule.step()
    assert_all_drop(outputs)
    assert graphs() <= 3


@pytest.mark.slow
def test_inplace_and_the_layers_built_from_several_steps_compile():
    layers = [
        *(
            module(0.3, inplace=True)
            for module in (sd.ProbDropBlock, sd.DropBlock, sd.BatchDropBlock, sd.Dropout)
        ),
        sd.compat.torchvision.DropBlock2d(0.3, 3, inplace=True, eps=9.0),
        sd.compat.timm.DropBlock2d(0.3, 3, with_noise=True, inplace=True),
    ]

    def run(x):
        copies = [x * 1 for _ in layers]
        for layer, copy in zip(layers, copies, strict=True):
            layer(copy)
        return torch.stack(copies)

    def outcome(run, x):
        torch.manual_seed(1)
        return (y := run(x)), torch.autograd.grad(y.sum(), x)

    compiled = torch.compile(run, fullgraph=True, dynamic=True, backend="aot_eager")
    for shape in [(4, 5, 16, 17), (3, 6, 21, 20)]:
        x = torch.randn(shape, requires_grad=True)
        torch.testing.assert_close(outcome(compiled, x), outcome(run, x))
    assert graphs() == 1


def test_two_calls_in_one_graph_draw_two_masks():
    model = EveryLayer()
    twice = torch.compile(lambda inputs: (model(inputs), model(inputs)), fullgraph=True, backend="aot_eager")
    assert not alike(*twice(ones()))


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_memory_budget_of_zero_keeps_the_mask(compiler):
    compiled = torch.compile(EveryLayer(), fullgraph=True, backend=compiler)
    with torch._functorch.config.patch(activation_memory_budget=0):
        first, second = (checked_outputs(compiled, ones(20)) for _ in range(2))
    assert_all_drop(first)
    assert not alike(first, second)


@devices
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_the_same_masks(device, reentrant):
    network, inputs = Network().to(device), batch(torch.randn, device=device, requires_grad=True)
    expected = loss_and_gradients(network, network, inputs)
    torch.manual_seed(1)
    loss = checkpoint(
        lambda *xs: network(dict(zip(KINDS, xs, strict=True))), *inputs.values(), use_reentrant=reentrant
    )
    loss.backward()
    assert_identical((loss, [each.grad for each in network.parameters()]), expected)


@pytest.mark.slow
@pytest.mark.parametrize("order", ["checkpoint in compile", "compile in checkpoint"])
def test_checkpointing_with_compile_recomputes_the_same_masks(order):
    network, inputs = Network(), batch(torch.randn)
    compile = partial(torch.compile, fullgraph=True, backend="aot_eager")
    if order == "checkpoint in compile":
        run = compile(lambda inputs: checkpoint(network, inputs, use_reentrant=False))
    else:
        run = partial(checkpoint, compile(network), use_reentrant=False)
    torch.testing.assert_close(
        loss_and_gradients(run, network, inputs), loss_and_gradients(network, network, inputs)
    )


@devices
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@each_layer
def test_autocast_with_a_gradient_scaler(device, dtype, name):
    x = batch(torch.randn, device=device)[name]
    model = nn.Sequential(nn.Linear(x.shape[-1], x.shape[-1]), Site(name)).to(device)
    # The first scales overflow float16, so the scaler must see that through the layer, and back off.
    optimizer, scaler = (
        torch.optim.SGD(model.parameters(), 0.1),
        torch.amp.GradScaler(device, 2.0**30, backoff_factor=2**-10),
    )
    before = [each.clone() for each in model.parameters()]
    for _ in range(3):
        with torch.autocast(device, dtype):
            y = model(x)
        optimizer.zero_grad()
        scaler.scale(y.float().square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert y.dtype == dtype
    assert (scaler.get_scale() < 2.0**30) == (dtype == torch.float16)
    for old, new in zip(before, model.parameters(), strict=True):
        assert new.isfinite().all()
        assert not torch.equal(old, new)


@each_layer
def test_torch_func(name):
    layer, x = Site(name), torch.stack([batch(torch.ones)[name]] * 3)
    gradients, outputs = vmap(
        grad(lambda x: ((y := layer(x)).sum(), y), has_aux=True), randomness="different"
    )(x)
    assert torch.equal(gradients, outputs)
    assert len(outputs.unique(dim=0)) == 3
    assert len(vmap(layer, randomness="same")(x).unique(dim=0)) == 1
    y, tangent = jvp(layer, (x[0],), (2 * x[0],))
    assert (y == 0).any()
    assert torch.equal(tangent, 2 * y)


@each_layer
def test_double_backward(name):
    x = ones()[name]
    y = Site(name)(x)
    (dx,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
    torch.testing.assert_close(torch.autograd.grad(dx.sum(), x)[0], 2 * y.square())


def test_torch_func_gives_the_gradients_of_parameters():
    network, inputs = Network(), batch(torch.randn)
    _, expected = loss_and_gradients(network, network, inputs)
    torch.manual_seed(1)
    actual = grad(lambda weights: torch.func.functional_call(network, weights, (inputs,)))(
        dict(network.named_parameters())
    )
    torch.testing.assert_close(tuple(actual.values()), expected)


@devices
def test_deterministic_algorithms_change_nothing(device, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    network, inputs = Network().to(device), batch(torch.randn, device=device)
    expected = loss_and_gradients(network, network, inputs)
    torch.use_deterministic_algorithms(True)  # this also fills new tensors with NaN, so unwritten ones show
    try:
        first, second = (loss_and_gradients(network, network, inputs) for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    assert_identical(first, second)
    torch.testing.assert_close(first, expected)


def test_a_model_built_on_the_meta_device_runs_there_and_then_on_a_real_one():
    with torch.device("meta"):
        model = EveryLayer()
    inputs = ones(device="meta")
    for name, y in model(inputs).items():
        assert torch.autograd.grad(y.sum(), inputs[name])[0].shape == y.shape == inputs[name].shape
    model.to_empty(device="cpu").load_state_dict(EveryLayer().state_dict())
    assert_all_drop(checked_outputs(model, ones()))


@devices
@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("ProbDropBlock", functional.prob_drop_block),
        ("DropBlock", functional.drop_block),
        ("BatchDropBlock", functional.batch_drop_block),
        ("Dropout", functional.dropout),
        (
            "Tokens",
            lambda x, **options: functional.prob_drop_block(
                x, layout=sd.Tokens(), attention_mask=x[..., 0] > -1, **options
            ),
        ),
        (
            "AttentionDropout",
            lambda x, **options: functional.attention_dropout(x, x.new_ones(WIDTH), **options),
        ),
    ],
)
def test_a_generator_is_the_only_source_of_draws(device, name, function):
    x, generator = batch(torch.randn, device=device)[name], torch.Generator(device)
    torch.manual_seed(1)
    untouched = torch.rand(4, device=device)
    torch.manual_seed(1)
    first, second = function(x, generator=generator.manual_seed(2)), function(x, generator=generator)
    assert torch.equal(torch.rand(4, device=device), untouched)
    assert torch.equal(function(x, generator=generator.manual_seed(2)), first)
    assert not torch.equal(first, second)


class Rectified(nn.Module):
    """Every layer, each followed by a ReLU, with the padding masks as inputs."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(kind.make() for kind in KINDS.values())

    def forward(self, inputs):
        return [layer(*arguments).relu() for layer, arguments in zip(self.layers, inputs, strict=True)]


@pytest.mark.slow
def test_export_and_onnx_in_eval_mode_leave_no_trace():
    inputs = [
        (x, torch.ones(len(x), x.shape[-2])) if KINDS[name].padded else (x,)
        for name, x in batch(torch.randn).items()
    ]
    model = Rectified().eval()
    graph = torch.export.export(model, (inputs,)).graph
    assert [node.target for node in graph.nodes if node.op == "call_function"] == [
        torch.ops.aten.relu.default
    ] * len(KINDS)
    graph = torch.onnx.export(model, (inputs,), verbose=False).model.graph
    assert [node.op_type for node in graph] == ["Relu"] * len(KINDS)


@devices
def test_a_run_that_is_stopped_saved_and_resumed_equals_the_unbroken_one(device):
    generator = torch.cuda if device == "cuda" else torch

    def train(steps, saved=None):
        network, dropout = Network().to(device), nn.Dropout(0.2)
        optimizer = torch.optim.Adam(network.parameters(), 0.05)
        schedule = sd.LinearSchedule(nn.ModuleList([network, dropout]), 8, start_step=1, include=nn.Dropout)
        parts = [network, optimizer, schedule]
        if saved:
            *states, draws = torch.load(saved)
            for part, state in zip(parts, states, strict=True):
                part.load_state_dict(state)
            generator.set_rng_state(draws)
        for _ in range(steps):
            optimizer.zero_grad()
            network({name: dropout(x) for name, x in batch(torch.randn, device=device).items()}).backward()
            optimizer.step()
            schedule.step()
        return [*(part.state_dict() for part in parts), generator.get_rng_state()]

    torch.manual_seed(1)
    unbroken = train(10)
    torch.manual_seed(1)
    torch.save(train(4), saved := io.BytesIO())
    saved.seek(0)
    torch.manual_seed(2)
    assert_identical(train(6, saved), unbroken)
