"""Derivatives of Attention Dropout.

For `x` the mask is a constant. Sampling gives the layer vector no gradient, so it gets a straight-through
one: as if each token had been multiplied by `1 - K * softmax(-x @ weight)`, about its chance of being kept.
"""

from typing import Any

import torch
from torch import Tensor

from . import _ops
from ._functions import Transformable, backend_of, transforming


def drop_tokens(
    x: Tensor, weight: Tensor, attention_mask: Tensor | None, key: Tensor, p: float, live_p: Tensor | None,
    prefix: int,
) -> Tensor:  # fmt: skip
    if torch.compiler.is_compiling():
        return _ops.drop_tokens(x, weight, attention_mask, key, p, live_p, None, prefix)[0]
    return _DropTokens.run(x, weight, attention_mask, key, p, live_p, backend_of(x), prefix)[0]


def _through_the_chances(change: Tensor, dropped: Tensor, logits: Tensor) -> Tensor:
    """`change` times the Jacobian of the chances of being kept, in the scores. It is symmetric."""
    shares = logits.softmax(1).nan_to_num(0)  # a sample may have no token that can be dropped
    weighted = shares * change
    return dropped.sum(1, keepdim=True) * (weighted - shares * weighted.sum(1, keepdim=True))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, weight, *_, ctx.backend, _ = inputs
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*output[1:], x if weight.requires_grad else None)
    ctx.weight_dtype = weight.dtype


def _backward(ctx: Any, dy: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    dropped, logits, x = ctx.saved_tensors
    if torch.is_grad_enabled() or transforming() or torch.autograd.forward_ad._current_level >= 0:
        # This will itself be differentiated or batched, which plain torch can be.
        dx = dy.masked_fill(dropped[..., None], 0)
        dots = None if x is None else (dy.to(logits.dtype) * x).sum(2)
    else:
        dx, dots = _ops.mask_tokens(dy, dropped, x, ctx.backend)
    dweight = None
    if x is not None and dots is not None:
        dscores = _through_the_chances(dots, dropped, logits)
        dweight = (dscores.to(x.dtype)[:, None] @ x).sum((0, 1), dtype=logits.dtype).to(ctx.weight_dtype)
    return dx, dweight, *[None] * 6


class _DropTokens(Transformable):
    @staticmethod
    def forward(*inputs: Any) -> tuple[Tensor, ...]:
        with torch._C._AutoDispatchBelowAutograd():
            return _ops.drop_tokens(*inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        _save(ctx, inputs, output)
        if torch.autograd.forward_ad._current_level >= 0:
            ctx.save_for_forward(*output[1:], inputs[0])

    backward = staticmethod(_backward)

    @staticmethod
    def jvp(ctx: Any, dx: Tensor, dweight: Tensor, *_: None) -> Any:
        dropped, logits, x = ctx.saved_tensors
        dchances = _through_the_chances((x.to(logits.dtype) * dweight).sum(2), dropped, logits)
        return dx.masked_fill(dropped[..., None], 0) + (x * dchances[..., None]).to(x.dtype), None, None


torch.library.register_autograd(_ops.drop_tokens, _backward, setup_context=_save)
