"""ProbDropBlock on sequences: the causal form, the bound on saliency, and padding in "NCL"."""

import math
from functools import partial

import pytest
import torch
from hypothesis import given, seed, settings

import structdrop as sd
from structdrop.functional import batch_drop_block, drop_block, prob_drop_block
from tests.support.causal_cases import ARRANGEMENTS, random_sequence
from tests.support.targets import assert_agrees, channels_last, outcome

TOKENS, MAP = sd.Tokens(2), sd.AttentionMap()


def seeded(layer, x, **options):
    torch.manual_seed(1)
    return layer(x, **options)


def for_random_sequences(on, check):
    """On Triton nearly each example compiles."""

    @seed(0)
    @settings(max_examples={"triton": 6, "cuda": 50}.get(on.backend, 120), deadline=None, database=None)
    @given(random_sequence(longest=on.planes(150, 60)))
    def run(case):
        torch.manual_seed(0)
        check(case, case.random_input(on.device), case.random_padding(on.device))

    run()


def test_no_later_token_changes_an_earlier_output(on):
    def check(case, x, real):
        axis, arrange = case.token_axis, ARRANGEMENTS[case.arrangement]
        cut = int(torch.randint(1, x.shape[axis], ()))
        other = case.random_input(on.device) * 100
        other[torch.rand(x.shape) < 0.01] = math.nan
        other.narrow(axis, 0, cut).copy_(x.narrow(axis, 0, cut))
        other_real = None if real is None else torch.cat([real[:, :cut], ~real[:, cut:]], 1)
        first, second = seeded(case.layer(real), arrange(x)), seeded(case.layer(other_real), arrange(other))
        assert torch.equal(first.narrow(axis, 0, cut), second.narrow(axis, 0, cut))

    for_random_sequences(on, check)


def test_backends_agree(on_kernels):
    def check(case, x, real):
        assert_agrees(case.layer(real), ARRANGEMENTS[case.arrangement](x))

    for_random_sequences(on_kernels, check)


@pytest.mark.parametrize(
    ("layout", "shape"), [(TOKENS, (2, 40, 64)), (MAP, (2, 2, 40, 40)), ("NCL", (2, 4, 40))]
)
def test_a_longer_sequence_begins_as_a_shorter_one(on_all_but_ptx, layout, shape):
    layer, x = sd.ProbDropBlock(0.3, layout=layout), on_all_but_ptx.randn(*shape)
    x = x.tril() if layout == MAP else x
    start = {TOKENS: (slice(None), slice(25)), MAP: (..., slice(25), slice(25)), "NCL": (..., slice(25))}[
        layout
    ]
    y = seeded(layer, x[start])
    assert (y != x[start]).any()
    torch.testing.assert_close(y, seeded(layer, x)[start])


def test_a_seed_drops_its_own_row_and_later_ones(on):
    """At a seed rate of 1 an element seeds if it is above its row's mean, and never if it is zero."""
    x = on.ones(1, 8, 32) * 0
    x[0, 2, 10] = 1
    y = prob_drop_block(x.requires_grad_(), 1.0, (3, 4), layout=sd.Tokens(), rate="seed")
    expected = torch.ones_like(x)
    expected[0, 2:5] = 32 / 28
    expected[0, 2:5, 9:13] = 0
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], expected)


def test_each_row_has_its_own_scale(on):
    y = prob_drop_block(on.ones(2, 30, 128), 0.2, layout=TOKENS).view(2, 30, 2, 64)
    assert len(y.amax(3).unique()) > 3
    torch.testing.assert_close(y.sum(3), on.ones(2, 30, 2) * 64)


def test_attention_counts_only_the_keys_that_a_query_sees(on):
    x = on.ones(1, 4, 48, 48).tril()
    y = prob_drop_block(x / x.sum(3, keepdim=True), 0.2, layout=MAP)
    sums = y.sum(3)
    assert (y[x > 0] == 0).any()
    torch.testing.assert_close(sums, (sums > 0).float())


@pytest.mark.parametrize(
    ("layout", "shape"), [(TOKENS, (16, 256, 128)), (MAP, (8, 1, 256, 256)), ("NCL", (16, 32, 1024))]
)
def test_p_is_the_share_that_is_dropped(on_hardware, layout, shape):
    y = prob_drop_block(on_hardware.ones(*shape), 0.2, layout=layout)
    assert (y == 0).float().mean().item() == pytest.approx(0.2, abs=0.008)


def test_the_first_rows_lose_less(on_hardware):
    """Row `t` is reached by the seeds of `t + 1` of a block's 4 rows."""
    y = prob_drop_block(on_hardware.ones(512, 6, 512), 0.4, (4, 1), layout=sd.Tokens())
    expected = [1 - 0.6 ** (min(row + 1, 4) / 4) for row in range(6)]
    assert (y == 0).float().mean((0, 2)).tolist() == pytest.approx(expected, abs=0.004)


def test_a_signal_has_a_running_mean_and_a_constant_scale(on_hardware):
    x = torch.tensor([1.0, 3.0, 1.0, 100.0, 0.0], device=on_hardware.device).expand(1, 100_000, 5)
    y = prob_drop_block(x.contiguous(), 0.1, 1, layout="NCL", max_saliency=3)
    assert (y == 0).float().mean((0, 1))[:4].tolist() == pytest.approx([0.1, 0.15, 0.06, 0.3], abs=0.005)
    torch.testing.assert_close(y[y != 0], x[y != 0] / 0.9)


@pytest.mark.parametrize(
    ("options", "chance"),
    [
        ({}, 0.2),
        ({"causal": False}, 0.2),
        ({"max_saliency": 10}, 0.5),
        ({"causal": False, "max_saliency": 10}, 0.5),
        ({"max_saliency": math.inf}, 1),
        ({"causal": False, "max_saliency": math.inf}, 1),
    ],
)
def test_the_bound_limits_a_huge_activations_chance(on_hardware, options, chance):
    x = on_hardware.ones(8, 2000, 64)
    x[..., 7] = 1e4
    y = prob_drop_block(x, 0.05, 1, layout=sd.Tokens(), **options)
    assert (y[..., 7] == 0).float().mean().item() == pytest.approx(chance, abs=0.015)


@pytest.mark.parametrize("arrange", [torch.clone, channels_last])
@pytest.mark.parametrize("shape", [(2, 64, 14, 14), (2, 3, 9, 7), (1, 4, 70, 66)])
def test_a_map_can_be_bounded_too(on_kernels, shape, arrange):
    x = arrange(on_kernels.randn(*shape, dtype=torch.bfloat16) ** 3)
    bounded = assert_agrees(partial(prob_drop_block, p=0.3, max_saliency=2), x)
    with sd.use_backend("reference"):
        assert not torch.equal(bounded["y"], seeded(prob_drop_block, x, p=0.3))


@pytest.mark.parametrize("bad", [0.0, math.inf, math.nan])
def test_a_row_with_no_usable_mean_has_no_seeds(on_all_but_ptx, bad):
    x = on_all_but_ptx.ones(1, 3, 64)
    x[0, 1] = bad
    y = prob_drop_block(x.requires_grad_(), 0.9, (1, 2), layout=sd.Tokens())
    dropped = torch.autograd.grad(y.sum(), x)[0] == 0
    assert dropped.any(2).tolist() == [[True, False, True]]


@pytest.mark.parametrize("factor", [1e-36, 1e37])
@pytest.mark.parametrize("layout", [sd.Tokens(), "NCL"])
def test_saliency_does_not_depend_on_the_magnitude(on_all_but_ptx, layout, factor):
    x, layer = on_all_but_ptx.randn(2, 20, 200).abs() + 0.1, sd.ProbDropBlock(0.3, layout=layout)
    assert torch.equal(seeded(layer, x) == 0, seeded(layer, x * factor) == 0)


@pytest.mark.parametrize(
    ("layout", "shape"), [(TOKENS, (2, 24, 64)), (MAP, (2, 2, 24, 24)), ("NCL", (2, 8, 24))]
)
def test_padding_passes_through_and_changes_nothing(on_all_but_ptx, layout, shape):
    layer, x = sd.ProbDropBlock(0.5, layout=layout), on_all_but_ptx.randn(*shape)
    real = (torch.arange(24, device=x.device) % 5 != 1).expand(2, 24)
    flags = {
        TOKENS: real[:, :, None],
        MAP: real[:, None, :, None] & real[:, None, None],
        "NCL": real[:, None],
    }
    counted = flags[layout].expand_as(x)
    y = seeded(layer, x.requires_grad_(), attention_mask=real)
    (dx,) = torch.autograd.grad(y.sum(), x)
    assert torch.equal(y[~counted], x[~counted])
    assert (dx[~counted] == 1).all()
    torch.testing.assert_close(dx * x, y)
    assert torch.equal(seeded(layer, x.where(counted, math.nan), attention_mask=real)[counted], y[counted])


@pytest.mark.parametrize(
    "function",
    [drop_block, batch_drop_block, partial(prob_drop_block, causal=False)],
    ids=["own", "shared", "salient"],
)
def test_other_layers_take_padding_in_ncl(on_all_but_ptx, function):
    x = on_all_but_ptx.ones(2, 16, 900)
    real = torch.arange(900, device=x.device) < torch.tensor([[900], [500]], device=x.device)
    layer = partial(function, p=0.3, block_size=3, layout="NCL", attention_mask=real, rescale="plane")
    y = assert_agrees(layer, x)["y"]
    assert (y[1, :, 500:] == 1).all()
    assert (y[1, :, :500] == 0).float().mean().item() == pytest.approx(0.3, abs=0.08)
    torch.testing.assert_close(y.sum(2), x.sum(2))


def test_in_place_gives_the_same(on_all_but_ptx):
    x = on_all_but_ptx.randn(2, 300, 64)
    expected = seeded(prob_drop_block, x, layout=TOKENS)
    assert seeded(prob_drop_block, x, layout=TOKENS, inplace=True) is x
    assert torch.equal(x, expected)


def test_a_fused_relu_stays_causal():
    layer, x = sd.ProbDropBlock(0.3, layout="NCL"), torch.randn(2, 8, 64)
    assert torch.equal(
        seeded(partial(sd.fused.add_relu, layer), x, residual=x), seeded(layer, (x + x).relu())
    )


@pytest.mark.parametrize("layout", ["NCHW", "NHWC", "NCDHW", sd.TokenGrid(4)])
def test_a_map_cannot_be_causal(layout):
    with pytest.raises(ValueError, match="causal=True needs a sequence"):
        sd.ProbDropBlock(layout=layout, causal=True)


def test_nor_can_one_that_is_known_only_from_the_input():
    layer, x = sd.ProbDropBlock(causal=True), torch.ones(1, 2, 8, 8)
    for call in (layer, partial(sd.fused.add_relu, layer), partial(prob_drop_block, causal=True)):
        with pytest.raises(ValueError, match="causal=True needs a sequence"):
            call(x)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"causal": 1}, TypeError),
        ({"max_saliency": "4"}, TypeError),
        ({"max_saliency": True}, TypeError),
        ({"max_saliency": 0}, ValueError),
        ({"max_saliency": -1.0}, ValueError),
        ({"max_saliency": math.nan}, ValueError),
    ],
)
def test_a_bad_form_is_named(options, error):
    with pytest.raises(error, match=next(iter(options))):
        sd.ProbDropBlock(**options)


def test_a_layer_prints_its_form():
    assert repr(sd.ProbDropBlock(layout=TOKENS)).endswith("causal=True, max_saliency=4.0)")
    assert repr(sd.ProbDropBlock(causal=False)).endswith("inplace=False, causal=False)")
    assert repr(sd.ProbDropBlock()).endswith("inplace=False)")


@pytest.mark.parametrize(
    ("layout", "shape"), [(TOKENS, (2, 12, 16)), (MAP, (2, 2, 12, 12)), ("NCL", (2, 4, 12))]
)
def test_transforms_and_the_compiler_give_the_eager_result(layout, shape):
    """With a padding mask of floats, which is no input to differentiate, and a gradient with odd strides."""
    real = (torch.arange(12) < torch.tensor([[12], [7]])).float()
    layer = partial(sd.ProbDropBlock(0.3, 2, layout=layout), attention_mask=real)
    x, dy = torch.randn(shape), torch.randn(shape[::-1]).permute(*reversed(range(len(shape))))
    expected = outcome(layer, x, dy)
    torch.manual_seed(1)
    torch.testing.assert_close(torch.func.jvp(layer, (x,), (dy,)), (expected["y"], expected["dx"]))
    torch.compiler.reset()
    y = seeded(torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True), x.requires_grad_())
    torch.testing.assert_close((y, *torch.autograd.grad(y, x, dy)), (expected["y"], expected["dx"]))
