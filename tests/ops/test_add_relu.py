"""`sd.fused.add_relu` against the plain steps. test_branches.py runs each of its kernels' branches."""

import math
from functools import partial
from itertools import product

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.autograd import gradcheck, gradgradcheck
from torch.func import grad, jvp, vmap
from torch.utils.checkpoint import checkpoint

import structdrop as sd
from bench.memory import saved_bytes
from structdrop._commands.cases import unaligned
from structdrop._core.layouts import layout_from
from structdrop._ops.method import Method
from tests.support.every_layer import KINDS
from tests.support.samples import DTYPES, STRIDES
from tests.support.targets import channels_last

LAYERS = {
    "ProbDropBlock": partial(sd.ProbDropBlock, 0.3, 3),
    "ProbDropBlock by batch": partial(sd.ProbDropBlock, 0.3, 3, rescale="batch"),
    "DropBlock": partial(sd.DropBlock, 0.3, 3),
    "BatchDropBlock": partial(sd.BatchDropBlock, 0.3, 3),
    "Dropout": partial(sd.Dropout, 0.3),
}
each_layer = pytest.mark.parametrize("name", LAYERS)
# On the other targets each new shape is a compilation, and test_branches.py has chosen those.
natively = pytest.mark.parametrize("on", ["reference", "cpu", "cuda-on-fibers"], indirect=True)
assert_identical = partial(torch.testing.assert_close, rtol=0, atol=0, equal_nan=True)


@pytest.fixture(params=["block", "branch"])
def where(request):
    return request.param


@pytest.fixture
def add_relu(where):
    return partial(sd.fused.add_relu, where=where)


@pytest.fixture
def plain(where):
    def steps(layer, x, residual=None):
        x = layer(x) if where == "branch" else x
        y = (x if residual is None else x + residual).relu()
        return y if where == "branch" else layer(y)

    return steps


def outcome(function, layer, *inputs):
    torch.manual_seed(1)
    inputs = [each.detach().requires_grad_() for each in inputs]
    y = function(layer, *inputs)
    dy = torch.randn(y.shape).to(y)
    return y, *torch.autograd.grad(y, inputs, dy)


@pytest.fixture
def assert_as_plain(add_relu, plain):
    def check(layer, *inputs):
        before = [each.clone() for each in inputs]
        actual, expected = (outcome(function, layer, *inputs) for function in (add_relu, plain))
        assert_identical(actual, expected)
        assert_identical(list(inputs), before)
        assert actual[0].stride() == expected[0].stride()

    return check


def test_a_hand_worked_case(on, add_relu):
    x = torch.tensor([1.0, -2.0, 3.0, math.nan, 0.5], device=on.device, requires_grad=True)
    residual = torch.tensor([1.0, 1.0, -3.0, 0.0, -math.inf], device=on.device, requires_grad=True)
    y = add_relu(sd.Dropout(1e-12), x, residual)
    assert_identical(y.cpu(), torch.tensor([2, 0, 0, math.nan, 0]))
    for gradient in torch.autograd.grad(y, (x, residual), torch.full_like(x, 7)):
        assert gradient.tolist() == [7, 0, 0, 7, 0]


@natively
@each_layer
@pytest.mark.parametrize("arrange", [torch.clone, channels_last])
def test_it_gives_the_plain_steps_in_every_dtype_and_number_of_axes(on, name, arrange, assert_as_plain):
    for dtype in DTYPES:
        for shape in [(2, 5, 37), (2, 19, 7, 9), (2, 8, 4, 4), (1, 4, 3, 5, 6)]:
            layer = LAYERS[name]()
            if len(shape) == 3 and name != "Dropout":
                layer.layout = "NCL"
            x, residual = (arrange(on.randn(*shape, dtype=dtype)) for _ in range(2))
            x[0, 0], x[0, 1, 1], residual[0, 2, 0], x[0, 3] = math.nan, math.inf, -math.inf, -residual[0, 3]
            assert_as_plain(layer, x, residual)
            assert_as_plain(layer, x)


def test_the_sum_is_rounded_before_it_is_scaled(on):
    x = on.ones(2, 64, 14, 14, dtype=torch.bfloat16)
    y = sd.fused.add_relu(sd.Dropout(0.3), x, x * 2**-8)  # a tie, which rounds to 1
    assert y.unique().tolist() == [0, torch.tensor(1 / 0.7).bfloat16().item()]


def test_on_a_branch_the_layers_output_is_rounded_before_it_is_added(on):
    x = on.ones(2, 64, 14, 14, dtype=torch.bfloat16).requires_grad_()
    y = sd.fused.add_relu(sd.Dropout(0.3), x, x * -torch.tensor(1 / 0.7).bfloat16().item(), where="branch")
    assert not y.any()
    assert not torch.autograd.grad(y.sum(), x)[0].any()


@natively
@pytest.mark.parametrize("strides", STRIDES)
def test_any_strides(on, strides, assert_as_plain):
    x, residual = on.randn(2, 8, 6, 8), on.randn(2, 8, 6, 8)
    arrange = STRIDES[strides]
    for layer in (LAYERS["ProbDropBlock"](), LAYERS["BatchDropBlock"]()):
        for inputs in [(arrange(x), arrange(residual)), (arrange(x), residual), (x, arrange(residual))]:
            assert_as_plain(layer, *inputs)


@pytest.mark.parametrize(
    "residual",
    [torch.randn(2, 8, 6, 6), torch.randn(8, 1, 1).bfloat16(), torch.randn(3, 2, 8, 6, 6), torch.tensor(0.5)],
    ids=["float32", "broadcast", "larger", "one number"],
)
def test_an_unlike_residual(residual, assert_as_plain):
    with torch.autocast("cpu", torch.bfloat16):
        assert_as_plain(sd.ProbDropBlock(0.3), torch.randn(2, 8, 6, 6).bfloat16(), residual)


@pytest.mark.parametrize("shape", [(0, 3, 8, 8), (2, 3, 0, 8)])
def test_an_empty_input(shape, assert_as_plain):
    assert_as_plain(sd.BatchDropBlock(), torch.ones(shape), torch.ones(shape))


@pytest.mark.parametrize("shape", [(2, 8, 7, 7), (1, 8, 5, 1), (2, 8, 3, 4, 5)])
@pytest.mark.parametrize("arrange", [torch.clone, channels_last])
@pytest.mark.parametrize("arrange_gradient", [torch.clone, channels_last, lambda dy: dy.max().expand_as(dy)])
def test_the_gradient_has_the_inputs_memory_format_as_a_relus_has(
    shape, arrange, arrange_gradient, add_relu, plain
):
    x, residual = (arrange(torch.randn(shape)).requires_grad_() for _ in range(2))
    dy, layer, gradients = arrange_gradient(torch.randn(shape)), sd.ProbDropBlock(0.3, 2), []
    for steps in (lambda: add_relu(layer, x, residual), lambda: plain(layer, x, residual)):
        torch.manual_seed(0)
        gradients += torch.autograd.grad(steps(), x, dy)
    torch.testing.assert_close(*gradients, rtol=0, atol=0)
    assert gradients[0].squeeze().stride() == x.squeeze().stride()


def test_a_residual_that_is_aligned_otherwise_than_x(on_native_or_gpu, assert_as_plain):
    for order, shape in product((torch.clone, channels_last), [(1, 8, 4, 6), (1, 8, 7, 7)]):
        x, residual = (order(on_native_or_gpu.randn(*shape, dtype=torch.bfloat16)) for _ in range(2))
        assert_as_plain(sd.ProbDropBlock(0.3), x, unaligned(residual))
        assert_as_plain(sd.ProbDropBlock(0.3), unaligned(x), residual)


def test_bad_arguments(add_relu):
    x = torch.ones(2, 3, 4, 4)
    with pytest.raises(RuntimeError, match="must match the size"):
        add_relu(sd.DropBlock(), x, torch.ones(2, 3, 4, 5))
    with pytest.raises(TypeError, match=r"layer is a torch.nn.modules.dropout.Dropout; pass a structdrop"):
        add_relu(nn.Dropout(), x)
    with pytest.raises(TypeError, match="residual is a list"):
        add_relu(sd.DropBlock(), x, [1])
    with pytest.raises(TypeError, match=r"dtype torch\.int64"):
        add_relu(sd.DropBlock(), x.long(), x.long())
    with pytest.raises(ValueError, match="where"):
        add_relu(sd.DropBlock(), x, x, where="output")
    with pytest.raises(ValueError, match="ambiguous"):
        add_relu(sd.DropBlock(), x[0], x[0])


@pytest.mark.parametrize("layer", [sd.ProbDropBlock(0.5).eval(), sd.ProbDropBlock(0)], ids=["eval", "p=0"])
def test_a_layer_that_is_off_leaves_the_add_and_the_relu_and_draws_nothing(layer, add_relu):
    x, residual = torch.randn(2, 2, 3, 8, 8)
    state = torch.get_rng_state()
    assert torch.equal(add_relu(layer, x, residual), (x + residual).relu())
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("name", KINDS)
def test_every_other_layer_and_layout(name, assert_as_plain):
    assert_as_plain(KINDS[name].make(), *torch.randn(2, 3, *KINDS[name].sample_shape(8)))


def test_a_layer_that_works_in_place_overwrites_nothing(add_relu, plain):
    x = torch.randn(2, 8, 6, 6)
    for inputs in [(x,), (x, x.flip(0)), (x, x[0])]:
        actual = outcome(add_relu, sd.DropBlock(0.3, inplace=True), *inputs)
        assert_identical(actual, outcome(plain, sd.DropBlock(0.3), *inputs))


def test_hooks_and_subclasses_see_the_layers_input(where, add_relu, assert_as_plain):
    class Doubling(sd.Dropout):
        def forward(self, x):
            return 2 * super().forward(x)

    x, residual = torch.randn(2, 2, 8, 6, 6)
    assert_as_plain(Doubling(), x, residual)
    layer, seen = sd.Dropout(), []
    layer.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))
    add_relu(layer, x, residual)
    assert_identical(seen, [x if where == "branch" else (x + residual).relu()])


@each_layer
def test_backward_keeps_one_bit_an_element_or_two_on_a_branch(name, where, add_relu):
    x = torch.randn(2, 16, 32, 32, requires_grad=True)
    mask = 0 if where == "block" else 1 / 16 if name == "BatchDropBlock" else 1
    assert 1 <= 8 * saved_bytes(partial(add_relu, LAYERS[name](), x, x)) / x.numel() - mask < 1.04


def test_monitor_counts_only_what_the_layer_dropped(add_relu, plain):
    layer, reports = sd.ProbDropBlock(0.2), []
    for function in (add_relu, plain):
        with sd.monitor(layer) as report:
            torch.manual_seed(0)
            outcome(function, layer, *torch.randn(2, 8, 16, 14, 14))
        reports.append(report[""])
    assert reports[0] == reports[1]
    assert 0.1 < reports[0].dropped < 0.25


@each_layer
def test_every_derivative(name, add_relu):
    def same_mask(x, residual):
        torch.manual_seed(3)
        return add_relu(LAYERS[name](), x, residual)

    inputs = [each.requires_grad_() for each in torch.randn(2, 2, 2, 4, 4, dtype=torch.float64)]
    assert gradcheck(same_mask, inputs, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(same_mask, inputs, check_fwd_over_rev=True, fast_mode=True)


def test_torch_func(add_relu, plain):
    layer, (x, residual) = sd.ProbDropBlock(0.3), torch.randn(2, 3, 2, 4, 8, 8)

    def transformed(function):
        torch.manual_seed(1)
        gradients = grad(lambda *inputs: function(layer, *inputs).square().sum(), (0, 1))
        return (
            vmap(gradients, randomness="different")(x, residual),
            vmap(gradients, (0, None), randomness="same")(x, residual[0]),
            vmap(gradients, (0, 4), randomness="same")(x, residual.movedim(0, 4).contiguous()),
            jvp(partial(function, layer, x[0]), (residual[0],), (x[1],)),
        )

    torch.testing.assert_close(transformed(add_relu), transformed(plain))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_with_a_monitor_around_forward_alone(reentrant, add_relu, plain):
    layer, inputs = sd.ProbDropBlock(0.3), torch.randn(2, 2, 8, 6, 6, requires_grad=True)
    torch.manual_seed(1)
    (expected,) = torch.autograd.grad(plain(layer, *inputs).square().sum(), inputs)
    torch.manual_seed(1)
    with sd.monitor(layer):
        y = checkpoint(lambda both: add_relu(layer, *both).square(), inputs, use_reentrant=reentrant)
    y.sum().backward()
    assert_identical(inputs.grad, expected)


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_one_graph_follows_a_schedule_through_changing_shapes(compiler, add_relu, plain):
    torch.compiler.reset()
    counters.clear()
    layers = nn.ModuleList(make() for make in LAYERS.values())
    schedule = sd.LinearSchedule(layers, 3)

    def every(function, layers, x, residual):
        return torch.stack([function(layer, x, residual) for layer in layers])

    options = {"options": {"fallback_random": True}} if compiler == "inductor" else {"backend": compiler}
    compiled = torch.compile(partial(every, add_relu), fullgraph=True, dynamic=True, **options)
    for step in range(4):
        inputs = [channels_last(torch.randn(3, 5, 8 + step, 13 + step)) for _ in range(2)]
        actual, expected = outcome(compiled, layers, *inputs), outcome(partial(every, plain), layers, *inputs)
        # At p == 0 a graph draws its keys and eager code does not, so the gradients given to them differ.
        torch.testing.assert_close(actual[: 3 if step else 1], expected[: 3 if step else 1])
        schedule.step()
    assert counters["stats"]["unique_graphs"] == 1


def test_opcheck(on_hardware):
    x, residual = (channels_last(on_hardware.randn(2, 8, 6, 6)).requires_grad_() for _ in range(2))
    method = Method(sd.BatchDropBlock()._spec(), layout_from("NCHW", ()), None).as_keywords()
    draw, operators = (torch.tensor(7, device=x.device), 0.3, None), torch.ops.structdrop
    torch.library.opcheck(operators.add_relu.default, (x, residual, *draw), method)
    torch.library.opcheck(operators.drop_add_relu.default, (x, residual, None, *draw), method)
