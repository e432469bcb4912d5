"""Tokens, TokenGrid and AttentionMap, and what padding means in them."""

import math
import pickle
from functools import partial

import pytest
import torch
from hypothesis import given, seed, settings
from hypothesis import strategies as st

import structdrop as sd
from bench.memory import peak_bytes
from structdrop.functional import batch_drop_block, drop_block, prob_drop_block
from tests.support.samples import DTYPES, padded
from tests.support.targets import assert_agrees, outcome

paper = partial(prob_drop_block, causal=False, max_saliency=math.inf)
bounded = partial(prob_drop_block, causal=False)
LAYERS = [prob_drop_block, paper, drop_block, batch_drop_block]
every_layer = pytest.mark.parametrize("layer", LAYERS)


def seeded(layer, *arguments, **options):
    torch.manual_seed(1)
    return layer(*arguments, **options)


@pytest.mark.parametrize("layer", [paper, drop_block, batch_drop_block])
def test_a_plane_of_tokens_is_one_head(on_hardware, layer):
    x = on_hardware.randn(3, 20, 4 * 24)
    by_head = x.view(3, 20, 4, 24).transpose(1, 2).contiguous()
    expected = seeded(layer, by_head, 0.3, (2, 5)).transpose(1, 2).flatten(2)
    assert torch.equal(seeded(layer, x, 0.3, (2, 5), layout=sd.Tokens(4)), expected)


@every_layer
@pytest.mark.parametrize("inplace", [False, True])
def test_a_plane_of_a_grid_is_one_channel_and_the_prefix_passes_through(on_hardware, layer, inplace):
    x = on_hardware.randn(3, 2 + 6 * 9, 16)
    y = seeded(layer, x.clone(), 0.3, layout=sd.TokenGrid((6, 9), prefix=2), inplace=inplace)
    assert torch.equal(y[:, :2], x[:, :2])
    expected = seeded(layer, x[:, 2:].reshape(3, 6, 9, 16), 0.3, layout="NHWC")
    assert torch.equal(y[:, 2:], expected.flatten(1, 2))


def test_a_grids_size_may_be_a_side_or_a_list():
    x = torch.randn(2, 36, 4)
    results = [seeded(drop_block, x, 0.3, layout=sd.TokenGrid(size)) for size in (6, (6, 6), [6, 6])]
    assert torch.equal(results[0], results[1])
    assert torch.equal(results[0], results[2])


def test_batch_drop_block_shares_its_mask_across_heads(on):
    real = on.ones(3, 16)
    y = batch_drop_block(on.ones(3, 16, 64), 0.3, layout=sd.Tokens(4), attention_mask=real).view(3, 16, 4, 16)
    assert torch.equal(y, y[:, :, :1].expand_as(y))
    assert len(y.unique(dim=0)) == 3
    y = batch_drop_block(
        on.ones(3, 2, 16, 16), 0.3, share="batch", layout=sd.AttentionMap(), attention_mask=real
    )
    assert (y == 0).any()
    assert torch.equal(y, y[:1, :1].expand_as(y))


@every_layer
@pytest.mark.parametrize("rescale", ["plane", "batch"])
def test_padding_on_the_right_changes_nothing_of_a_sentence(on_hardware, layer, rescale):
    run = partial(seeded, layer, p=0.3, layout=sd.Tokens(3), rescale=rescale)
    x = on_hardware.randn(2, 128, 96)
    x[:, 9:] = math.nan
    y = run(x, attention_mask=~x[..., 0].isnan())
    assert torch.equal(y[:, :9], run(x[:, :9]))
    assert y[:, 9:].isnan().all()


@every_layer
@pytest.mark.parametrize("layout", [sd.Tokens(2), sd.AttentionMap()], ids=repr)
@pytest.mark.parametrize("p", [0.3, 1.0])
def test_padding_passes_through_both_ways_and_its_values_count_nowhere(on_hardware, layer, layout, p):
    real = on_hardware.randn(6, 30) > 0
    real[0] = False
    shape, inside = (6, 30, 32), real[..., None]
    if layout == sd.AttentionMap():
        shape, inside = (6, 2, 30, 30), real[:, None, :, None] & real[:, None, None, :]
    inside = inside.expand(shape)
    run = partial(layer, p=p, layout=layout, attention_mask=real.long())
    x, dy = on_hardware.randn(*shape), on_hardware.randn(*shape)
    result, loud = outcome(run, x, dy), outcome(run, x.where(inside, 1e30), dy)
    assert torch.equal(result["y"][~inside], x[~inside])
    assert torch.equal(result["dx"][~inside], dy[~inside])
    assert torch.equal(result["y"][inside], loud["y"][inside])
    assert (result["y"][inside] == 0).all() == (p == 1)


@pytest.mark.parametrize("layer", [paper, drop_block])
@pytest.mark.parametrize("real", [slice(9), slice(-9, None), slice(0, None, 3), slice(1)], ids=str)
@pytest.mark.parametrize("layout", [sd.Tokens(8), sd.AttentionMap()], ids=repr)
def test_p_is_the_share_of_the_real_elements_and_the_scale_restores_their_sum(layer, real, layout):
    mask = torch.zeros(2048, 24)
    mask[:, real] = 1
    x = torch.ones(2048, 24, 32) if layout == sd.Tokens(8) else torch.ones(2048, 8, 24, 24)
    y = layer(x, 0.1, layout=layout, rescale="batch", attention_mask=mask)
    y = y[:, real] if x.dim() == 3 else y[:, :, real, real]
    assert (y == 0).double().mean().item() == pytest.approx(0.1, abs=0.008)
    assert y.double().mean().item() == pytest.approx(1, abs=1e-6)


def test_heads_are_not_copied(on_hardware):
    if on_hardware.backend == "reference":
        pytest.skip("the reference copies freely")
    qkv = on_hardware.randn(4, 256, 3 * 768)
    run = partial(prob_drop_block, qkv[..., :768], layout=sd.Tokens(12), attention_mask=qkv[..., 0] > 0)
    assert peak_bytes(run, on_hardware.device) < 1.1 * qkv.nbytes / 3


@st.composite
def sequence_case(draw, longest):
    samples, heads, tokens = draw(st.integers(1, 5)), draw(st.integers(1, 5)), draw(st.integers(1, longest))
    if draw(st.booleans()):
        layout, shape = sd.AttentionMap(), (samples, heads, tokens, tokens)
    else:
        width = draw(st.one_of(st.sampled_from([8, 32, 64]), st.integers(1, 70)))
        layout, shape = sd.Tokens(heads), (samples, tokens, heads * width)
    layer = draw(st.sampled_from([*LAYERS, bounded, partial(batch_drop_block, share="batch")]))
    options = {
        "p": draw(st.sampled_from([0.1, 0.5, 1.0])),
        "block_size": draw(st.one_of(st.integers(1, 9), st.tuples(st.integers(1, 90), st.integers(1, 90)))),
        "rescale": draw(st.sampled_from(["plane", "batch", "none"])),
        "rate": draw(st.sampled_from(["fraction", "fraction", "seed"])),
    }
    layer = partial(layer, layout=layout, **options)
    layer = padded(layer, axis=-2) if draw(st.booleans()) else layer
    return layer, shape, draw(st.sampled_from(DTYPES)), draw(st.sampled_from([0, 0, 1, 8]))


def test_random_sequences(on_native_or_gpu):
    @seed(0)
    @settings(
        max_examples={"triton": 4, "cuda": 50, "cpu": 200}[on_native_or_gpu.backend],
        deadline=None,
        database=None,
    )
    @given(sequence_case(on_native_or_gpu.planes(150, 30)))
    def check(case):
        layer, shape, dtype, cut = case
        torch.manual_seed(0)
        assert_agrees(layer, on_native_or_gpu.randn(*shape[:-1], cut + shape[-1], dtype=dtype)[..., cut:])

    check()


def test_gradcheck_with_padding():
    x = torch.randn(2, 6, 8, dtype=torch.float64, requires_grad=True)
    run = partial(seeded, padded(prob_drop_block), p=0.3, block_size=2, layout=sd.Tokens(2))
    assert torch.autograd.gradcheck(run, x, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(run, x)


def test_layouts_are_values_and_a_layer_with_one_pickles():
    layer = sd.ProbDropBlock(layout=sd.TokenGrid([3, 4], prefix=1))
    assert "layout=TokenGrid(size=(3, 4), prefix=1)" in repr(layer)
    assert {pickle.loads(pickle.dumps(layer)).layout} == {sd.TokenGrid((3, 4), 1)}


@pytest.mark.parametrize("shape", [(0, 5, 8), (2, 0, 8), (2, 5, 0)])
def test_an_empty_input(on, shape):
    x = on.ones(*shape).requires_grad_()
    y = prob_drop_block(x, layout=sd.Tokens(2), attention_mask=on.ones(*shape[:2]))
    assert torch.autograd.grad(y, x, y)[0].shape == shape


@pytest.mark.parametrize(
    ("layout", "shape", "mask", "error", "message"),
    [
        (lambda: sd.Tokens(0), (), None, ValueError, "heads=0 .* use 1 or more"),
        (lambda: sd.Tokens(2.0), (), None, TypeError, r"heads=2\.0 .* pass an int"),
        (lambda: sd.TokenGrid((3, 0)), (), None, ValueError, r"size=\(3, 0\) .* use 1 or more"),
        (lambda: sd.TokenGrid(3, -1), (), None, ValueError, "prefix=-1 .* use 0 or more"),
        (lambda: sd.Tokens, (2, 5, 8), None, ValueError, r"is not known; .* or Tokens\(\)"),
        (lambda: sd.Tokens(3), (2, 5, 8), None, ValueError, "cannot split 8 channels"),
        (sd.Tokens, (8,), None, ValueError, r"needs \(\.\.\., T, C\)"),
        (lambda: sd.TokenGrid(2), (2, 5, 8), None, ValueError, "needs 4 tokens.* prefix to the number"),
        (lambda: sd.TokenGrid(2), (2, 4, 8), torch.ones(2, 4), ValueError, "needs a sequence layout"),
        (lambda: None, (2, 4, 8, 8), torch.ones(2, 8), ValueError, "needs a sequence layout"),
        (sd.Tokens, (2, 5, 8), torch.ones(2, 1, 1, 5), ValueError, r"pass \(N, T\), here \(2, 5\)"),
        (sd.Tokens, (1, 2, 8), [[1, 0]], TypeError, "attention_mask is a list"),
        (sd.Tokens, (2, 5, 8), torch.ones(2, 5, device="meta"), ValueError, "is on meta; move it to cpu"),
        (sd.AttentionMap, (2, 1, 5, 8), torch.ones(2, 5), ValueError, "needs square maps"),
    ],
)
def test_bad_arguments(layout, shape, mask, error, message):
    with pytest.raises(error, match=message):
        sd.ProbDropBlock(layout=layout())(torch.ones(shape), mask)
