"""Attention Dropout, which zeroes whole tokens.

For `x` the mask is a constant. Sampling gives the layer vector no gradient, so it gets a straight-through
one: as if each token had been multiplied by `1 - K * softmax(-x @ weight)`, about its chance of being kept.
"""

from typing import Any

import torch
from torch import Tensor

from .._backends import on_backend
from .._backends.interface import Backend, TokenCopy, TokenSampling
from .._core.checks import check_count, check_flag, check_input, check_tensor
from .._core.layouts import Tokens, check_attention_mask, real_tokens
from .._core.spec import wide_dtype
from .._core.torch_internals import below_autograd, has_tangents, is_dtensor, is_transforming
from .draw import DRAW_SCHEMA, Draw, DrawSettings, new_draw
from .registry import Transformable, backend_of, define

_TOKENS = Tokens()


def drop_tokens(
    x: Tensor,
    weight: Tensor,
    attention_mask: Tensor | None,
    *,
    settings: DrawSettings,
    prefix: int,
    training: bool,
) -> Tensor:
    prefix = check_count("prefix", prefix, 0)
    if not check_flag("training", training):
        return check_tensor(x)
    check_tokens(x, weight, attention_mask)
    # DDP waits for a gradient of a vector that learns, even at p == 0.
    learns = weight.requires_grad and torch.is_grad_enabled()
    if settings.is_off() and not learns:
        return x
    attention_mask = None if attention_mask is None else attention_mask.detach()
    if type(x) is not Tensor and is_dtensor(x):
        return _drop_shards(x, weight, attention_mask, settings, prefix)
    draw = new_draw(x, settings)
    if torch.compiler.is_compiling():
        y, *_ = operator(x, weight, attention_mask, *draw, None, prefix)
    else:
        y, *_ = _DropTokens.run(x, weight, attention_mask, *draw, backend_of(x), prefix)
    return y


def _drop_shards(
    x: Tensor, weight: Tensor, attention_mask: Tensor | None, settings: DrawSettings, prefix: int
) -> Tensor:
    """A sample's tokens are ranked against each other, so only the samples stay sharded."""
    from .shards import Shards

    shards = Shards(x, [0])
    local, weight, real = (
        shards.local(x),
        shards.local_weight(weight),
        shards.local_padding(attention_mask, [0]),
    )
    y = drop_tokens(
        local, weight, real, settings=shards.local_settings(settings, local), prefix=prefix, training=True
    )
    return shards.output(y, x.shape)


def check_tokens(x: Tensor, weight: Tensor, attention_mask: Tensor | None) -> None:
    check_input(x)
    if not isinstance(weight, Tensor) or not weight.is_floating_point():
        raise TypeError("weight is not a floating-point tensor; pass the layer vector, of shape (C,)")
    if x.dim() != 3 or weight.shape != (x.shape[2],) or weight.numel() == 0:
        raise ValueError(
            f"x has shape {tuple(x.shape)} and the layer vector {tuple(weight.shape)}; "
            "pass (N, T, C), where C is the vector's hidden_size"
        )
    if weight.device != x.device:
        raise ValueError(f"the layer vector is on {weight.device}; move it to {x.device}, where x is")
    if attention_mask is not None:
        check_attention_mask(attention_mask, x, _TOKENS)


def _setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, weight, *_, ctx.backend, _prefix = inputs
    _, dropped, logits = output
    ctx.mark_non_differentiable(dropped, logits)
    ctx.save_for_backward(dropped, logits, x if weight.requires_grad else None)
    ctx.weight_dtype = weight.dtype


def _backward(ctx: Any, dy: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    dropped, logits, x = ctx.saved_tensors
    if torch.is_grad_enabled() or is_transforming() or has_tangents():
        # This will itself be differentiated or batched, which plain torch can be.
        dx = dy.masked_fill(dropped[..., None], 0)
        dots = None if x is None else (dy.to(logits.dtype) * x).sum(2)
    else:
        dx, dots = mask_operator(dy, dropped, x, ctx.backend)
    dweight = None
    if x is not None and dots is not None:
        dscores = _through_the_chances(dots, dropped, logits)
        dweight = _weighted_sum(x, dscores).to(ctx.weight_dtype)
    return dx, dweight, *[None] * 6


def _weighted_sum(x: Tensor, weights: Tensor) -> Tensor:
    """The sum of all tokens, each times its weight, in the weights' dtype and with no wider copy of `x`.

    The product is in the dtype of `x`. Weights whose magnitudes sum to 1 keep it within float16's range.
    """
    norms = weights.detach().abs().sum(1, keepdim=True).clamp(min=torch.finfo(weights.dtype).tiny)
    sums = (weights / norms).to(x.dtype)[:, None] @ x
    return (sums[:, 0] * norms).sum(0)


def _through_the_chances(change: Tensor, dropped: Tensor, logits: Tensor) -> Tensor:
    """`change` times the Jacobian of the chances of being kept, in the scores. It is symmetric."""
    softmax = logits.softmax(1).nan_to_num(0)  # a sample may have no token that can be dropped
    weighted = softmax * change
    return dropped.sum(1, keepdim=True) * (weighted - softmax * weighted.sum(1, keepdim=True))


class _DropTokens(Transformable):
    @staticmethod
    def forward(*inputs: Any) -> tuple[Tensor, ...]:
        with below_autograd():
            return tuple(operator(*inputs))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        _setup(ctx, inputs, output)
        if has_tangents():
            x, *_ = inputs
            _, dropped, logits = output
            ctx.save_for_forward(dropped, logits, x)

    backward = staticmethod(_backward)

    @staticmethod
    def jvp(ctx: Any, dx: Tensor, dweight: Tensor, *_: None) -> Any:
        dropped, logits, x = ctx.saved_tensors
        dchances = _through_the_chances((x.to(logits.dtype) * dweight).sum(2), dropped, logits)
        return dx.masked_fill(dropped[..., None], 0) + (x * dchances[..., None]).to(x.dtype), None, None


def _real(
    x: Tensor,
    weight: Tensor,
    attention_mask: Tensor | None,
    key: Tensor,
    p: float,
    live_p: Tensor | None,
    backend: str | None,
    prefix: int,
) -> tuple[Tensor, Tensor, Tensor]:
    return on_backend(backend, choose_and_drop, x, weight, attention_mask, Draw(key, p, live_p), prefix)


def _fake_mask(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    y, _dropped, dots = _allocate(x)
    return y, dots


operator = define(
    f"drop_tokens(Tensor x, Tensor weight, Tensor? attention_mask, {DRAW_SCHEMA}, str? backend, int prefix) "
    "-> (Tensor y, Tensor dropped, Tensor logits)",
    _real,
    lambda x, *_: _allocate(x),
)
mask_operator = define(
    "mask_tokens(Tensor x, Tensor dropped, Tensor? other, str? backend) -> (Tensor y, Tensor dots)",
    lambda x, dropped, other, backend: on_backend(backend, apply_choice, x, dropped, other),
    _fake_mask,
)
torch.library.register_autograd(operator, _backward, setup_context=_setup)


def _allocate(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """An output whose channels are adjacent, and a flag and a number for each token."""
    samples, tokens, _ = x.shape
    y = torch.empty_like(x) if x.stride(2) == 1 else x.new_empty(x.shape)
    flags = x.new_empty(samples, tokens, dtype=torch.bool)
    return y, flags, x.new_empty(samples, tokens, dtype=wide_dtype(x.dtype))


def choose_and_drop(
    backend: Backend, x: Tensor, weight: Tensor, attention_mask: Tensor | None, draw: Draw, prefix: int
) -> tuple[Tensor, Tensor, Tensor]:
    y, dropped, logits = _allocate(x)
    if x.numel() > 0:
        real = None if attention_mask is None else real_tokens(attention_mask)
        scores = torch.empty_like(logits)
        weights = weight.to(scores.dtype).contiguous().expand_as(x)
        backend.copy_tokens(TokenCopy(_with_adjacent_channels(x), y, other=weights, dots=scores))
        prefix = min(check_count("prefix", prefix, 0), x.shape[1])
        backend.choose_tokens(
            TokenSampling(y, scores, real, prefix, draw.key, draw.chance(), dropped, logits)
        )
    return y, dropped, logits


def apply_choice(backend: Backend, x: Tensor, dropped: Tensor, other: Tensor | None) -> tuple[Tensor, Tensor]:
    """`x` less its dropped tokens, and each token's product with `other`'s, or zeros with no `other`."""
    y, _, dots = _allocate(x)
    if x.numel() > 0:
        job = TokenCopy(_with_adjacent_channels(x), y, dropped.contiguous())
        if other is not None:
            job = job._replace(other=_with_adjacent_channels(other), dots=dots)
        backend.copy_tokens(job)
    return y, dots.zero_() if other is None else dots


def _with_adjacent_channels(x: Tensor) -> Tensor:
    return x if x.stride(2) == 1 else x.contiguous()
