"""ProbDropBlock on sequences: the per-token form, the running mean of "NCL", and the bound on saliency."""

import math
from functools import partial

import pytest
import torch
from hypothesis import given, seed, settings

import structdrop as sd
from structdrop.functional import batch_drop_block, drop_block, prob_drop_block
from tests.support.causal_cases import ARRANGEMENTS, random_sequence
from tests.support.targets import assert_agrees, channels_last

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


def test_no_other_token_changes_an_output(on):
    """In "NCL" that holds of later tokens only. A query's row of attention depends on which keys are real."""

    def check(case, x, real):
        axis, arrange = case.token_axis, ARRANGEMENTS[case.arrangement]
        tokens = x.shape[axis]
        if case.options["layout"] == "NCL":
            same = (torch.arange(tokens) < torch.randint(1, tokens, ())).expand(len(x), -1)
        else:
            same = torch.rand(len(x), tokens) < 0.3
        same[0, 0] = True
        same = same.to(x.device)
        kept = same.view(len(x), *[1] * (axis - 1), tokens, *[1] * (x.dim() - axis - 1)).expand_as(x)
        other = case.random_input(on.device) * 100
        other[torch.rand(x.shape) < 0.01] = math.nan
        other_real = real if real is None or case.is_attention else real == same
        first = seeded(case.layer(real), arrange(x))
        second = seeded(case.layer(other_real), arrange(x.where(kept, other)))
        assert torch.equal(first[kept], second[kept])

    for_random_sequences(on, check)


def test_padding_need_not_be_known(on):
    layer, x = sd.ProbDropBlock(0.3, layout=TOKENS), on.randn(3, 20, 64)
    real = (torch.rand(3, 20) < 0.6).to(on.device)
    assert torch.equal(seeded(layer, x, attention_mask=real)[real], seeded(layer, x)[real])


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


def test_a_seed_drops_only_its_own_row(on):
    """At a seed rate of 1 an element seeds if it is above its row's mean, and never if it is zero."""
    x = on.ones(1, 8, 32) * 0
    x[0, 2, 10] = 1
    y = prob_drop_block(x.requires_grad_(), 1.0, (3, 4), layout=sd.Tokens(), rate="seed")
    expected = torch.ones_like(x)
    expected[0, 2] = 32 / 28
    expected[0, 2, 9:13] = 0
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], expected)


@pytest.mark.parametrize(("layout", "shape"), [(TOKENS, (48, 14, 128)), (MAP, (48, 2, 14, 64))])
def test_a_flat_input_gets_solid_blocks_from_a_phase_of_each_sample(on_all_but_ptx, layout, shape):
    dropped = prob_drop_block(on_all_but_ptx.ones(*shape), 0.5, (3, 2), layout=layout).cpu() == 0
    rows = dropped.unflatten(2, (2, 64)).transpose(1, 2) if layout == TOKENS else dropped
    begins_a_run = (rows[:, :, 1:] != rows[:, :, :-1]).any(3)
    patterns = {tuple(map(tuple, sample)) for sample in begins_a_run.tolist()}
    assert patterns == {(tuple((t + phase) % 3 == 0 for t in range(1, 14)),) * 2 for phase in range(3)}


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


@pytest.mark.parametrize("tokens", [1, 6])
def test_every_token_loses_the_same_share(on_hardware, tokens):
    y = prob_drop_block(on_hardware.ones(512, tokens, 512), 0.4, (4, 1), layout=sd.Tokens())
    assert (y == 0).float().mean((0, 2)).tolist() == pytest.approx([0.4] * tokens, abs=0.004)


def test_a_seed_rate_drops_the_share_that_whole_blocks_would(on_hardware):
    y = prob_drop_block(on_hardware.ones(64, 24, 1024), 0.02, (3, 4), layout=sd.Tokens(), rate="seed")
    assert (y == 0).float().mean().item() == pytest.approx(1 - 0.98**12, abs=0.005)


def test_a_signal_has_a_running_mean_and_a_constant_scale(on_hardware):
    x = torch.tensor([1.0, 3.0, 1.0, 100.0, 0.0], device=on_hardware.device).expand(1, 100_000, 5)
    y = prob_drop_block(x.contiguous(), 0.1, 1, layout="NCL", max_saliency=3)
    assert (y == 0).float().mean((0, 1))[:4].tolist() == pytest.approx([0.1, 0.15, 0.06, 0.3], abs=0.005)
    torch.testing.assert_close(y[y != 0], x[y != 0] / 0.9)


@pytest.mark.parametrize(("block", "scale"), [(7, 128), (8, 1), (14, 1), (20, 1)])
def test_a_signals_scale_does_not_overflow_float16(on, block, scale):
    x = torch.full((4, 16, 64), 100.0, dtype=torch.float16, device=on.device, requires_grad=True)
    y = prob_drop_block(x, 0.5, block, layout="NCL", rate="seed")
    assert y.unique().tolist() == [0, 100 * scale]
    assert torch.equal(torch.autograd.grad(y, x, x.detach())[0], y)


@pytest.mark.parametrize(
    ("options", "chance"),
    [
        ({}, 0.1),
        ({"causal": False}, 0.1),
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


def test_in_place_gives_the_same(on):
    def check(case, x, real):
        layer, x = case.layer(real), ARRANGEMENTS[case.arrangement](x)
        expected = seeded(layer, x)
        assert seeded(layer, x, inplace=True) is x
        torch.testing.assert_close(x, expected, rtol=torch.finfo(x.dtype).eps, atol=0)

    for_random_sequences(on, check)


@pytest.mark.parametrize(
    ("layout", "shape"),
    [(TOKENS, (2, 64, 64)), (TOKENS, (64, 64)), (TOKENS, (2, 2, 64, 64)), (MAP, (2, 2, 64, 64))],
)
def test_in_place_makes_no_copy(layout, shape):
    x = torch.randn(shape)
    with sd.use_backend("cpu"), torch.profiler.profile(profile_memory=True) as profile:
        prob_drop_block(x, layout=layout, inplace=True)
    assert (x == 0).any()
    assert "aten::copy_" not in {event.name for event in profile.events()}
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < x.nbytes / 4


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("function", [prob_drop_block, drop_block, partial(prob_drop_block, causal=False)])
@pytest.mark.parametrize("leading", [(), (2, 3), "swapped", (2, 1, 3), (2, 0)], ids=str)
def test_tokens_take_any_leading_axes(leading, function, padded, inplace):
    x = torch.randn(3, 2, 9, 16).transpose(0, 1) if leading == "swapped" else torch.randn(*leading, 9, 16)
    real, dy = torch.rand(x.shape[:-1]) < 0.7, torch.randn(x.shape)
    samples = math.prod(x.shape[:-2])

    def results(x, real, dy, inplace):
        given = x.requires_grad_().clone()
        y = seeded(
            function, given, p=0.3, layout=TOKENS, attention_mask=real if padded else None, inplace=inplace
        )
        assert (y is given, y.shape) == (inplace, x.shape)
        return [each.reshape(samples, 9, 16) for each in (y, *torch.autograd.grad(y, x, dy))]

    flat = x.detach().reshape(samples, 9, 16), real.reshape(samples, 9), dy.reshape(samples, 9, 16)
    torch.testing.assert_close(results(x, real, dy, inplace), results(*flat, False), rtol=0, atol=0)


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
    assert repr(sd.ProbDropBlock(layout=TOKENS)).endswith("causal=True, max_saliency=2.0)")
    assert repr(sd.ProbDropBlock(causal=False)).endswith("inplace=False, causal=False)")
    assert repr(sd.ProbDropBlock()).endswith("inplace=False)")


@pytest.mark.parametrize(
    ("layout", "shape"),
    [(TOKENS, (2, 12, 16)), (TOKENS, (2, 2, 12, 16)), (MAP, (2, 2, 12, 12)), ("NCL", (2, 4, 12))],
)
def test_transforms_and_the_compiler_give_the_eager_result(layout, shape):
    """With a padding mask of floats, which is no input to differentiate, and a gradient with odd strides."""
    real = (torch.arange(12) < torch.tensor([[12], [7]])).float()
    real = real.expand(shape[:-1]) if layout == TOKENS else real
    layer = partial(sd.ProbDropBlock(0.3, 2, layout=layout), attention_mask=real)
    x, dy = torch.randn(shape), torch.randn(shape[::-1]).permute(*reversed(range(len(shape))))
    y = seeded(layer, x.requires_grad_())
    expected = y, *torch.autograd.grad(y, x, dy)
    torch.manual_seed(1)
    torch.testing.assert_close(torch.func.jvp(layer, (x.detach(),), (dy,)), expected)
    torch.compiler.reset()
    y = seeded(torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True), x)
    torch.testing.assert_close((y, *torch.autograd.grad(y, x, dy)), expected)
