"""Inputs that break other libraries' layers. See also test_definition, test_arguments and test_gpu."""

import math
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import structdrop as sd
from structdrop.functional import batch_drop_block, drop_block, dropout, prob_drop_block
from tests.support.samples import STRIDES
from tests.support.targets import assert_agrees, channels_last, outcome

LAYERS = [prob_drop_block, drop_block, batch_drop_block, dropout]
every_layer = pytest.mark.parametrize("layer", LAYERS)


def assert_share_dropped(y, p):
    """Within the definition's 0.015, and four standard errors of the planes at hand."""
    shares = (y == 0).flatten(2).double().mean(2).flatten()
    assert shares.mean().item() == pytest.approx(p, abs=0.015 + 4 * shares.std().item() / len(shares) ** 0.5)


def test_a_kept_count_past_fp16s_range(on):
    y = drop_block(on.ones(on.planes(8, 2), 64, 32, 32, dtype=torch.float16), 0.2)
    assert (y != 0).sum() > 65_504
    assert y.dtype == torch.float16
    assert y.double().mean().item() == pytest.approx(1, abs=1e-3)


def test_a_planes_sum_past_fp16s_range(on):
    assert_share_dropped(
        prob_drop_block(100 * on.ones(1, on.planes(256, 8), 56, 56, dtype=torch.float16), 0.2), 0.2
    )


@every_layer
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_dtype_is_kept(on_all_but_ptx, layer, dtype):
    x = on_all_but_ptx.randn(2, 8, 8, 8, dtype=dtype)
    with torch.autocast(on_all_but_ptx.device, torch.bfloat16):
        result = outcome(layer, x, x)
    assert result["y"].dtype == result["dx"].dtype == dtype


def test_an_all_zero_plane(on):
    x = on.randn(2, 8, 8, 8)
    x[0, 1] = 0
    result = outcome(partial(prob_drop_block, p=0.5), x, torch.ones_like(x))
    assert (result["y"][0, 1] == 0).all()
    assert (result["dx"][0, 1] == 1).all()
    assert result["dx"].isfinite().all()


@every_layer
def test_p_of_one_gives_zeros(on, layer):
    x = on.randn(2, 8, 8, 8).relu()
    x[0, 0], x[0, 1, 0, 0] = 0, math.nan
    result = outcome(partial(layer, p=1), x, torch.ones_like(x))
    assert (result["y"] == 0).all()
    assert (result["dx"] == 0).all()


@pytest.mark.parametrize("rescale", ["plane", "batch"])
def test_everything_dropped_by_chance_gives_zeros(on, rescale):
    assert (prob_drop_block(on.ones(2, 8, 4, 4), 0.9, 99, rate="seed", rescale=rescale) == 0).all()


@pytest.mark.parametrize("layer", [prob_drop_block, drop_block])
@pytest.mark.parametrize(
    ("sides", "block_size", "p"),
    [((7, 7), 7, 0.1), ((56, 56), 5, 0.5), ((1, 1), 4, 0.2), ((1, 64), 4, 0.2), ((4, 4), 7, 0.2)],
)
def test_the_share_dropped_on_awkward_maps(on_all_but_ptx, layer, sides, block_size, p):
    planes = min(
        on_all_but_ptx.planes(2_000_000, 24_000) // math.prod(sides), on_all_but_ptx.planes(50_000, 1024)
    )
    assert_share_dropped(layer(on_all_but_ptx.ones(1, planes, *sides), p, block_size), p)


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("strides", ["contiguous", "channels_last"])
def test_a_plane_with_no_finite_mean_passes_through_alone(on, strides, value):
    clean = STRIDES[strides](on.randn(2, 8, 8, 8))
    x = clean.clone()
    x[1, 2, 3, 4] = value
    y, expected = (outcome(partial(prob_drop_block, p=0.5), each, clean)["y"] for each in (x, clean))
    expected[1, 2] = x[1, 2]
    torch.testing.assert_close(y, expected, rtol=0, atol=0, equal_nan=True)


@every_layer
@pytest.mark.parametrize("shape", [(0, 3, 8, 8), (2, 0, 8, 8), (2, 3, 0, 8)])
def test_an_empty_input(on, layer, shape):
    result = outcome(layer, on.ones(*shape), on.ones(*shape))
    assert result["y"].shape == result["dx"].shape == shape


@pytest.mark.parametrize("strides", STRIDES)
def test_any_strides_of_input_and_gradient(on_all_but_ptx, strides):
    x, dy = (STRIDES[strides](on_all_but_ptx.randn(2, 8, 8, 8)) for _ in range(2))
    assert_agrees(partial(prob_drop_block, p=0.3), x, dy)


@pytest.mark.parametrize("arrange", [torch.Tensor.contiguous, channels_last])
def test_cat_and_sum_after_the_layer(on, arrange):
    x = arrange(on.randn(2, 8, 8, 8)).requires_grad_()
    y = prob_drop_block(x, 0.3)
    weights = arrange(on.randn(2, 16, 8, 8))
    (through_cat,) = torch.autograd.grad(
        (torch.cat([x.detach(), y], 1) * weights).sum(), x, retain_graph=True
    )
    (through_sum,) = torch.autograd.grad(y.sum(), x)
    torch.testing.assert_close((through_sum, through_cat), (y / x, y / x * weights[:, 8:]))


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_recomputes_the_same_mask(on, reentrant):
    def block(x):
        return prob_drop_block(x, 0.3).square()

    x, gradients = on.randn(2, 8, 8, 8), []
    for run in (block, partial(checkpoint, block, use_reentrant=reentrant)):
        torch.manual_seed(1)
        leaf = x.clone().requires_grad_()
        run(leaf).sum().backward()
        gradients.append(leaf.grad)
    assert torch.equal(*gradients)


def test_more_planes_than_a_grid_axis_holds(on_kernels):
    layer = partial(prob_drop_block, p=0.3, block_size=2)
    assert_agrees(layer, on_kernels.randn(257, 256, 2, 2))
    if not on_kernels.emulated:  # a program for each sample
        assert_agrees(layer, channels_last(on_kernels.randn(66_000, 2, 2, 2)))


@pytest.mark.usefixtures("gigabytes")
@pytest.mark.parametrize("strides", [(2**31, 64, 8, 1), (64, 2**29 + 64, 8, 1), (8, 1, 2**29, 2**26)])
def test_offsets_past_2_to_the_31(on_kernels, strides):
    """The memory between the elements is never touched, so a CPU need not even map it."""
    x = torch.empty_strided((2, 8, 8, 8), strides, dtype=torch.bfloat16, device=on_kernels.device)
    x.copy_(on_kernels.randn(2, 8, 8, 8))
    assert_agrees(partial(prob_drop_block, p=0.3), x, x)


@pytest.mark.slow
@pytest.mark.usefixtures("gigabytes")
@pytest.mark.parametrize(
    ("layer", "shape", "format"),
    [
        (sd.ProbDropBlock(0.2, inplace=True), (2049, 1024, 32, 32), torch.contiguous_format),
        (sd.DropBlock(0.2, inplace=True), (513, 64, 256, 256), torch.channels_last),
        (sd.Dropout(0.2, inplace=True), (2**31 + 2**20,), torch.contiguous_format),
    ],
    ids=["ProbDropBlock", "DropBlock", "Dropout"],
)
def test_more_than_2_to_the_31_elements(on_hardware, layer, shape, format):
    if on_hardware.backend == "reference":
        pytest.skip("the reference's temporaries would take over 100 GB")
    y = layer(
        torch.empty(shape, dtype=torch.bfloat16, device=on_hardware.device, memory_format=format).fill_(1)
    )
    memory = y.as_strided((y.numel(),), (1,))
    first, last = memory[: 2**20], memory[-(2**20) :]
    assert (last == 0).double().mean().item() == pytest.approx(0.2, abs=0.015)
    assert last.double().mean().item() == pytest.approx(1, abs=0.02)
    assert not torch.equal(first, last)
