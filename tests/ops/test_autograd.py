"""Derivatives, in-place use, and the registered operators."""

from functools import partial

import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck

from structdrop._core.layouts import layout_from
from structdrop._core.spec import DROPOUT, block_spec, shared_spec
from structdrop._ops import blocks, mask
from structdrop._ops.method import Method
from structdrop.functional import batch_drop_block, drop_block, dropout, prob_drop_block
from tests.support.samples import STRIDES
from tests.support.targets import channels_last, outcome

every_layer = pytest.mark.parametrize("layer", [prob_drop_block, drop_block, batch_drop_block, dropout])


@pytest.mark.parametrize(
    ("layer", "inplace"),
    [
        (prob_drop_block, False),
        (prob_drop_block, True),
        (drop_block, False),
        (batch_drop_block, False),
        (dropout, True),
    ],
)
def test_gradcheck_and_double_backward(on, layer, inplace):
    def same_mask(x):
        generator = torch.Generator(on.device).manual_seed(3)
        return layer(x.clone(), 0.4, inplace=inplace, generator=generator)

    x = on.randn(2, 2, 4, 5, dtype=torch.float64).requires_grad_()
    assert 0 < same_mask(x).count_nonzero() < x.numel()
    assert gradcheck(same_mask, x, check_forward_ad=True, fast_mode=on.emulated)
    assert gradgradcheck(same_mask, x, check_fwd_over_rev=True, fast_mode=on.emulated)


@every_layer
@pytest.mark.parametrize("strides", ["contiguous", "channels_last", "cropped", "map transposed"])
def test_inplace_gives_the_same_in_the_inputs_own_memory(on, layer, strides):
    leaf, dy = on.randn(2, 8, 4, 6).requires_grad_(), on.randn(2, 8, 4, 6)
    expected = outcome(partial(layer, p=0.3), leaf, dy)
    x = STRIDES[strides](leaf * 1)
    torch.manual_seed(1)
    y = layer(x, 0.3, inplace=True)
    assert y is x
    torch.testing.assert_close((y, *torch.autograd.grad(y, leaf, dy)), (expected["y"], expected["dx"]))


def test_inplace_is_seen_by_autograd():
    y = torch.randn(2, 2, 8, 8, requires_grad=True).exp()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        prob_drop_block(y, inplace=True).sum().backward()


@pytest.mark.parametrize("layer", [prob_drop_block, drop_block, batch_drop_block, dropout])
@pytest.mark.parametrize("shape", [(2, 256, 56, 56), (2, 512, 28, 28), (2, 1024, 14, 14), (2, 2048, 7, 7)])
def test_backward_keeps_two_bits_an_element_at_most(layer, shape):
    x, saved = torch.randn(shape, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor
    ):
        layer(x)
    assert 0 < 8 * sum(tensor.untyped_storage().nbytes() for tensor in saved) <= 2 * x.numel()


@pytest.mark.parametrize(
    ("spec", "layout", "arrange"),
    [
        (block_spec(3, "fraction", "plane", salient=True), ("NCHW", ()), torch.clone),
        (block_spec((2, 3), "seed", "batch"), ("NCHW", ()), channels_last),
        (shared_spec(3, "fraction", "plane", "channels"), ("NHWC", ()), torch.clone),
        (DROPOUT, ("elements", ()), channels_last),
        (block_spec(3, "fraction", "plane", salient=True), ("tokens", (2,)), lambda x: x[0].clone()),
        (block_spec(3, "fraction", "batch"), ("grid", (2, 2, 3)), lambda x: x[0].clone()),
    ],
)
def test_opcheck(on_hardware, spec, layout, arrange):
    x = arrange(on_hardware.randn(2, 8, 8, 8)).requires_grad_()
    key, live_p = torch.tensor(7, device=x.device), torch.tensor(0.3, dtype=torch.float64, device=x.device)
    real = x.detach()[..., 0] > 0 if layout[0] == "tokens" else None
    method = Method(spec, layout_from(*layout), None).as_keywords()
    torch.library.opcheck(blocks.operator, (x, real, key, 0.0, live_p), method)
    _, *saved = blocks.operator(x, real, key, 0.3, None, **method)
    torch.library.opcheck(mask.operator, (x, *saved, None, *layout))


def test_p_in_memory_drops_as_p_by_value_does(on):
    x, key = on.randn(2, 8, 8, 8), torch.tensor(7, device=on.device)
    salient, real = block_spec(4, "fraction", "plane", salient=True), x[:, 0, 0] > -1
    for spec, layout, attention_mask in [
        (salient, "NCHW", None),
        (DROPOUT, "elements", None),
        (salient, "attention", real),
    ]:
        for p in (0.0, 0.3, 1.0):
            live_p = torch.tensor(p, dtype=torch.float64, device=on.device)
            method = Method(spec, layout_from(layout, ()), None).as_keywords()
            by_value = blocks.operator(x, attention_mask, key, p, None, **method)
            torch.testing.assert_close(
                blocks.operator(x, attention_mask, key, 0.5, live_p, **method), by_value, rtol=0, atol=0
            )
            assert torch.equal(by_value[0], x) == (p == 0)


@pytest.mark.parametrize("dtypes", [(torch.float32, torch.float64), (torch.float64, torch.float32)])
def test_a_tangent_of_another_dtype(on_all_but_ptx, dtypes):
    x, tangent = (on_all_but_ptx.ones(2, 8, 8, 8, dtype=dtype) for dtype in dtypes)
    with forward_ad.dual_level():
        y, dy = forward_ad.unpack_dual(prob_drop_block(forward_ad.make_dual(x, tangent), 0.3))
    torch.testing.assert_close(dy.float(), y.float())
