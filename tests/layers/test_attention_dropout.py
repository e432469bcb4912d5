"""Attention Dropout against its definition."""

import itertools
import math
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad

import structdrop as sd
from structdrop._ops import token_drop
from structdrop.functional import attention_dropout
from tests.support.samples import DTYPES


def dropped_tokens(y):
    return (y == 0).all(2)


@pytest.mark.parametrize(
    ("p", "tokens", "count"), [(0.29, 100, 29), (0.1, 9, 1), (1e-9, 40, 1), (0.5, 301, 150), (1.0, 33, 33)]
)
def test_exactly_k_tokens_are_zeroed_and_the_rest_unchanged(on, p, tokens, count):
    x = on.randn(2, tokens, 12)
    y = attention_dropout(x, on.randn(12), p)
    assert dropped_tokens(y).sum(1).tolist() == [count, count]
    assert torch.equal(y, x.masked_fill(dropped_tokens(y)[..., None], 0))


@pytest.mark.parametrize(("p", "counts"), [(0.5, [10, 5, 5, 1, 0, 0]), (1.0, [18, 8, 8, 1, 0, 0])])
def test_padding_is_never_counted_or_dropped_and_the_first_real_tokens_are_protected(on, p, counts):
    token = torch.arange(20, device=on.device)
    real = torch.stack([token >= 0, token < 10, token >= 10, token % 7 == 1, token < 2, token < 0])
    x = on.randn(6, 20, 8)
    x[~real] = -1e4  # the lowest scores of all
    dropped = dropped_tokens(attention_dropout(x, on.ones(8), p, attention_mask=real.long(), prefix=2))
    assert dropped.sum(1).tolist() == counts
    assert not (dropped & (~real | (real.cumsum(1) <= 2))).any()


def test_each_set_of_tokens_has_its_chance_under_sampling_without_replacement(on_hardware):
    scores, samples = torch.tensor([0.5, -1.0, 2.0, 0.0, -0.3]), 200_000
    x = torch.stack([scores, torch.ones(5)], 1).expand(samples, 5, 2).to(on_hardware.device)
    dropped = dropped_tokens(attention_dropout(x, x.new_tensor([1.0, 0.0]), 0.6)).cpu()
    seen = torch.bincount((dropped * 2 ** torch.arange(5)).sum(1), minlength=32) / samples

    shares, expected = (scores.max() - scores).softmax(0).tolist(), torch.zeros(32)
    for order in itertools.permutations(range(5), 3):
        turns = (shares[token] / (1 - sum(shares[u] for u in order[:i])) for i, token in enumerate(order))
        expected[sum(2**token for token in order)] += math.prod(turns)
    assert ((seen - expected).abs() <= 4 * (expected / samples).sqrt()).all()


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 1e30])
def test_scores_that_are_not_finite_or_tie_still_give_k_tokens(on, value):
    x = on.ones(2, 40, 4)
    x[0, :, 0], x[1, ::2, 0] = value, value
    assert dropped_tokens(attention_dropout(x, on.ones(4), 0.75)).sum(1).tolist() == [30, 30]


def straight_through(x, weight, dropped, candidate):
    """What the layer is to autograd, in plain torch."""
    shares = (-(x.detach() @ weight)).masked_fill(~candidate, -math.inf).softmax(1)
    kept = 1 - dropped.sum(1, keepdim=True) * shares
    return x * (~dropped + (kept - kept.detach()))[..., None]


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_gradients_are_the_mask_and_the_straight_through_estimate(on, dtype, create_graph):
    x, dy = (
        on.randn(3, 21, 40, dtype=dtype).requires_grad_(),
        on.randn(3, 40, 21, dtype=dtype).transpose(1, 2),
    )
    layer = sd.AttentionDropout(40, 0.3, prefix=1).to(on.device, torch.promote_types(dtype, torch.float32))
    real = torch.arange(21, device=on.device) < torch.tensor([[21], [13], [5]], device=on.device)
    y = layer(x, real)
    dx, dweight = torch.autograd.grad(y, (x, layer.weight), dy, create_graph=create_graph)
    assert (y.dtype, dx.dtype) == (dtype, dtype)
    assert torch.equal(dx, dy.masked_fill(dropped_tokens(y)[..., None], 0))

    weight = layer.weight.detach().double().requires_grad_()
    plain = straight_through(x.double(), weight, dropped_tokens(y), real & (real.cumsum(1) > 1))
    (expected,) = torch.autograd.grad(plain, weight, dy.double())
    assert (dweight - expected).norm() < 16 * torch.finfo(dtype).eps * expected.norm()


def test_the_tangent_is_that_of_the_same_estimate():
    x, dx, weight, dweight = torch.randn(2, 9, 6), torch.randn(2, 9, 6), torch.randn(6), torch.randn(6)
    with forward_ad.dual_level():
        duals = forward_ad.make_dual(x, dx), forward_ad.make_dual(weight, dweight)
        y, tangent = forward_ad.unpack_dual(attention_dropout(*duals, 0.3))
        plain = straight_through(*duals, dropped_tokens(y), torch.tensor(True))
        torch.testing.assert_close(tangent, forward_ad.unpack_dual(plain).tangent)


def test_gradcheck_and_opcheck(on_hardware):
    x = on_hardware.randn(2, 7, 4, dtype=torch.float64).requires_grad_()
    weight, key = on_hardware.randn(4, dtype=torch.float64), torch.tensor(7, device=x.device)

    def run(x):
        torch.manual_seed(1)
        return attention_dropout(x, weight, 0.3)

    assert torch.autograd.gradcheck(run, x, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(run, x)
    real = x.detach()[..., 0] > -1
    torch.library.opcheck(token_drop.operator, (x, weight.requires_grad_(), real, key, 0.3, None, None, 1))
    torch.library.opcheck(token_drop.mask_operator, (x.detach(), real, x.detach() * 2, None))


def test_the_vector_learns_to_attend_to_the_tokens_that_matter():
    layer, x = sd.AttentionDropout(8, 0.3), torch.randn(64, 10, 8)
    x[:, 3, 0] += 4
    optimizer = torch.optim.Adam(layer.parameters(), 0.05)
    for _ in range(100):
        optimizer.zero_grad()
        (layer(x) - x)[:, 3].square().mean().backward()
        optimizer.step()
    assert layer.attention(x)[:, 3].mean() > 0.8
    assert dropped_tokens(layer(x))[:, 3].float().mean() < 0.03


def test_a_fixed_vector_gets_no_gradient_and_the_input_is_not_kept():
    layer, x = sd.AttentionDropout(64, learn=False), torch.randn(2, 9, 64, requires_grad=True)
    y = layer.requires_grad_()(x)
    assert sum(kept.nbytes for kept in y.grad_fn.saved_tensors if kept is not None) < x.nbytes / 32
    y.sum().backward()
    assert layer.weight.grad is None
    assert list(layer.state_dict()) == ["weight"]


def test_at_p_zero_a_vector_that_learns_still_gets_a_gradient(on):
    layer, x = sd.AttentionDropout(8, 0.0).to(on.device), on.randn(2, 5, 8)
    y = layer(x)
    y.sum().backward()
    assert torch.equal(y, x)
    assert torch.equal(layer.weight.grad, torch.zeros_like(layer.weight))
    layer.learn = False
    assert layer(x) is x
    assert sd.AttentionDropout(8).to(on.device).eval()(x) is x


def test_attention_is_the_softmax_of_the_scores_over_the_real_tokens():
    layer = sd.AttentionDropout(1).eval()
    torch.nn.init.ones_(layer.weight)
    x = torch.tensor([1.0, 3.0, 4.0]).log().expand(3, 3)[..., None]
    torch.testing.assert_close(layer.attention(x), torch.tensor([1 / 8, 3 / 8, 1 / 2]).expand(3, 3))
    torch.testing.assert_close(
        layer.attention(x, torch.tensor([[1, 1, 0], [0, 0, 1], [0, 0, 0]])),
        torch.tensor([[1 / 4, 3 / 4, 0], [0, 0, 1], [0, 0, 0]]),
    )


@pytest.mark.parametrize("shape", [(0, 5, 8), (2, 0, 8)])
def test_an_empty_input(on, shape):
    layer = sd.AttentionDropout(8).to(on.device)
    y = layer(on.ones(*shape))
    y.sum().backward()
    assert y.shape == shape
    assert not layer.weight.grad.any()


@pytest.mark.parametrize(
    ("attempt", "error", "message"),
    [
        (partial(sd.AttentionDropout, 0), ValueError, "hidden_size=0 .* use 1 or more"),
        (partial(sd.AttentionDropout, 0.1), TypeError, r"hidden_size=0\.1 .* pass an int"),
        (partial(sd.AttentionDropout, 8, 1.5), ValueError, r"p=1\.5"),
        (partial(sd.AttentionDropout, 8, prefix=-1), ValueError, "prefix=-1"),
        (partial(sd.AttentionDropout, 8, learn="yes"), TypeError, "learn='yes'"),
        (lambda: sd.AttentionDropout(8)(torch.ones(2, 8, 5)), ValueError, r"\(2, 8, 5\) .* hidden_size"),
        (lambda: sd.AttentionDropout(8)(torch.ones(5, 8)), ValueError, r"pass \(N, T, C\)"),
        (lambda: sd.AttentionDropout(8)(torch.ones(2, 5, 8), torch.ones(5)), ValueError, r"here \(2, 5\)"),
        (lambda: sd.AttentionDropout(8).to("meta")(torch.ones(2, 5, 8)), ValueError, "move it to cpu"),
        (lambda: attention_dropout(torch.ones(2, 5, 8), 0.1), TypeError, "pass the layer vector"),
    ],
)
def test_bad_arguments(attempt, error, message):
    with pytest.raises(error, match=message):
        attempt()


@pytest.mark.parametrize("scale", [1e-4, 300, 10_000])
def test_a_float32_vector_gets_its_gradient_from_float16_tokens_at_any_loss_scale(scale):
    layer, x = sd.AttentionDropout(768), torch.randn(2, 512, 768).half()
    dy = (x.float().clamp(-4, 4) * scale).half()

    def gradient(dtype):
        torch.manual_seed(0)
        return torch.autograd.grad(layer(x.to(dtype)), layer.weight, dy.to(dtype))[0]

    expected = gradient(torch.float32)
    torch.testing.assert_close(gradient(torch.float16), expected, rtol=0, atol=2e-3 * expected.abs().max())
