"""The definition against closed forms and hand-worked cases."""

import math

import pytest
import torch
import torch.nn.functional as F

import structdrop as sd
from structdrop.functional import batch_drop_block, drop_block, dropout, prob_drop_block

# What a seed at 10 drops, from first to last, for each block size.
SPANS = {1: (10, 10), 2: (10, 11), 3: (9, 11), 4: (9, 12), 5: (8, 12), 6: (8, 13), 7: (7, 13), 8: (7, 14)}


def dropped_around(on, sides, seeds, block_size):
    """Only `seeds` are nonzero, so each is a seed for certain. The gradient shows the mask."""
    x = torch.zeros(1, 1, *sides, device=on.device)
    for seed in seeds:
        x[(0, 0, *seed)] = 1
    x.requires_grad_()
    layout = "NCL" if len(sides) == 1 else None
    paper = {"causal": False, "max_saliency": math.inf}
    prob_drop_block(x, 0.9, block_size, rate="seed", rescale="none", layout=layout, **paper).sum().backward()
    assert set(x.grad.unique().tolist()) <= {0, 1}
    return x.grad[0, 0].cpu() == 0


def box(sides, *spans):
    inside = torch.zeros(sides, dtype=torch.bool)
    inside[tuple(slice(first, last + 1) for first, last in spans)] = True
    return inside


def assert_frequencies(hits, chance):
    """`hits` has trials on its first axis. It may miss by five standard errors and one trial."""
    trials = hits.shape[0]
    error = (hits.double().mean(0).cpu() - chance).abs()
    assert (error <= 5 * (chance * (1 - chance) / trials) ** 0.5 + 1 / trials).all()


@pytest.mark.parametrize("size", SPANS)
def test_block_shape(on_all_but_ptx, size):
    assert torch.equal(
        dropped_around(on_all_but_ptx, (16, 16), [(10, 10)], size), box((16, 16), SPANS[size], SPANS[size])
    )


def test_each_axis_has_its_own_size(on):
    assert torch.equal(dropped_around(on, (20,), [(10,)], 6), box((20,), SPANS[6]))
    sides = (12, 13, 14)
    assert torch.equal(
        dropped_around(on, sides, [(10, 10, 10)], (2, 3, 4)), box(sides, SPANS[2], SPANS[3], SPANS[4])
    )


def test_blocks_are_cut_at_the_edges(on):
    expected = box((9, 11), (0, 2), (9, 10)) | box((9, 11), (7, 8), (0, 2))
    assert torch.equal(dropped_around(on, (9, 11), [(0, 10), (8, 0)], 4), expected)


@pytest.mark.parametrize("size", [10, 49, 50, 251, 2**16])
def test_blocks_that_take_several_passes(on, size):
    for seed in (0, 140, 299):
        expected = box((300,), (max(seed - (size - 1) // 2, 0), seed + size // 2))
        assert torch.equal(dropped_around(on, (300,), [(seed,)], size), expected)


def test_overlapping_blocks_drop_their_union(on_all_but_ptx):
    expected = box((16, 16), (4, 7), (4, 7)) | box((16, 16), (5, 8), (6, 9))
    assert torch.equal(dropped_around(on_all_but_ptx, (16, 16), [(5, 5), (6, 7)], 4), expected)


@pytest.mark.parametrize("block_size", [2, 4, 6])
def test_even_blocks_on_a_4x5_map(on, block_size):
    rows, columns = {2: ((1, 2), (3, 4)), 4: ((0, 3), (2, 4)), 6: ((0, 3), (1, 4))}[block_size]
    assert torch.equal(dropped_around(on, (4, 5), [(1, 3)], block_size), box((4, 5), rows, columns))


@pytest.mark.parametrize("salient", [True, False])
@pytest.mark.parametrize("rate", ["fraction", "seed"])
def test_each_elements_chance_of_being_dropped(on_all_but_ptx, salient, rate):
    plane = torch.randn(5, 6).double().exp() * torch.randn(5, 6).sign()
    plane[4, 5] = 100  # with rate="seed", its chance is cut to 1

    def over_reaching_seeds(values):  # for block 4, those from 2 before an element to 1 after it
        return F.pad(values, (2, 1, 2, 1)).unfold(0, 4, 1).unfold(1, 4, 1)

    cover = over_reaching_seeds(torch.ones_like(plane)).sum((2, 3)).mean()
    r = 1 - 0.8 ** (1 / cover) if rate == "fraction" else torch.tensor(0.2)
    q = (r * plane.abs() / plane.abs().mean()).clamp(max=1) if salient else r.expand_as(plane)
    chance = 1 - (1 - over_reaching_seeds(q)).prod(3).prod(2)

    x = plane.float().to(on_all_but_ptx.device).repeat(on_all_but_ptx.planes(100_000, 1024), 1, 1, 1)
    y = (prob_drop_block if salient else drop_block)(x, 0.2, 4, rate=rate)
    assert_frequencies(y[:, 0] == 0, chance)


@pytest.mark.parametrize("p", [0.05, 0.2, 0.5])
@pytest.mark.parametrize(("sides", "block_size"), [((7, 7), 4), ((14, 14), 7), ((32, 32), 1), ((8, 8, 8), 3)])
@pytest.mark.parametrize("layer", [prob_drop_block, drop_block])
def test_p_is_the_share_of_a_flat_map_that_is_dropped(on_hardware, layer, sides, block_size, p):
    y = layer(on_hardware.ones(4_000_000 // math.prod(sides), 1, *sides), p, block_size)
    assert (y == 0).double().mean().item() == pytest.approx(p, abs=0.015)


@pytest.mark.parametrize(("axes", "tiny", "large"), [(1, 0.014, 0.005), (2, 0.027, 0.009), (3, 0.04, 0.013)])
@pytest.mark.parametrize(("side", "block_size"), [(2, 2), (4, 4), (8, 2)])
def test_a_tiny_map_falls_short_of_p_by_no_more_than_the_docs_say(side, block_size, axes, tiny, large):
    """Two elements with a block of two are the worst case: their covers differ most."""
    x = torch.ones(4_000_000 // side**axes, 1, *[side] * axes)
    y = drop_block(x, 0.5, block_size, layout=("NCL", "NCHW", "NCDHW")[axes - 1])
    noise = 0.002
    shortfall = 0.5 - (y == 0).float().mean().item()
    assert -noise < shortfall < (large if side >= 4 * block_size else tiny) + noise


@pytest.mark.slow
@pytest.mark.parametrize("layer", [prob_drop_block, drop_block])
def test_a_rate_of_one_in_a_million_is_unbiased(on_hardware, layer):
    x = on_hardware.ones(16, 256, 32, 32)
    runs = 10 if on_hardware.backend == "reference" else 250
    seeds = sum(int(x.numel() - layer(x, 1e-6, 1).count_nonzero()) for _ in range(runs))
    expected = runs * x.numel() * 1e-6
    assert abs(seeds - expected) < 4 * expected**0.5


def test_draws_are_independent_within_a_group_and_across_planes(on_hardware):
    hits = (dropout(on_hardware.ones(200_000, 2, 16), 0.3) == 0).flatten(1)
    pairs = torch.triu_indices(32, 32, 1)
    assert_frequencies(hits[:, pairs[0]] & hits[:, pairs[1]], 0.3**2)


@pytest.mark.parametrize("rescale", ["plane", "batch", "none"])
@pytest.mark.parametrize("layer", [prob_drop_block, drop_block, batch_drop_block])
def test_rescale_and_gradient(on_all_but_ptx, layer, rescale):
    x, dy = (
        on_all_but_ptx.randn(3, 4, 8, 8, dtype=torch.float64).requires_grad_(),
        on_all_but_ptx.randn(3, 4, 8, 8, dtype=torch.float64),
    )
    y = layer(x, 0.3, 2, rescale=rescale)
    kept = (y != 0).double()
    factor = kept / {"plane": kept.mean((2, 3), keepdim=True), "batch": kept.mean(), "none": 1}[rescale]
    assert 0 < kept.mean() < 1
    torch.testing.assert_close(
        (y, *torch.autograd.grad(y, x, dy)), (x * factor, dy * factor), rtol=1e-14, atol=0
    )


def test_dropped_elements_are_zero_whatever_they_held(on):
    for value in (math.nan, math.inf):
        x = (on.ones(1, 4, 8, 8) * value).requires_grad_()
        y = drop_block(x, 0.5, 2)
        (dx,) = torch.autograd.grad(y, x, x)
        assert (y == 0).any()
        assert ((y == 0) | ~y.isfinite()).all()
        assert torch.equal(dx == 0, y == 0)


def test_what_shares_a_mask(on):
    x = on.ones(4, 3, 12, 12)
    by_plane, by_sample = drop_block(x, 0.3, 2), batch_drop_block(x, 0.3, 2)
    by_batch = batch_drop_block(x, 0.3, 2, share="batch")
    assert [len(y.flatten(0, 1).unique(dim=0)) for y in (by_plane, by_sample, by_batch)] == [12, 4, 1]
    assert torch.equal(by_sample, by_sample[:, :1].expand_as(x))
    assert (by_batch == 0).any()


@pytest.mark.parametrize("shape", [(), (5000,), (50, 100), (10, 20, 25), (50, 50, 2), (2, 3, 4, 5, 6, 7)])
def test_dropout_on_any_shape(on, shape):
    y = sd.Dropout(0.25)(on.ones(*shape, dtype=torch.float64))
    assert y.shape == shape
    assert set(y.unique().tolist()) <= {0, 1 / 0.75}
    assert_frequencies(y.flatten() == 0, 0.25)
