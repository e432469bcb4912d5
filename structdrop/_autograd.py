"""Derivatives of the block layers. Mask and scale are constants, so each derivative is `apply_mask` again.

There are three ways in. An ordinary eager call takes `_DropDirectly`, since an operator costs more
than a small kernel does. Other eager calls take Functions over the operators, because a registered formula
gives silent zeros under `jvp`. Compiled graphs call the operators, with the formulas registered at the end.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _engine, _ops
from ._backends import backend_for, load_backend
from ._functions import Transformable, backend_of, is_ordinary
from ._layouts import Layout
from ._spec import Spec


class _Call(NamedTuple):
    p: float
    backend: str | None
    layout: Layout
    spec: Spec


def drop(
    x: Tensor, attention_mask: Tensor | None, key: Tensor, p: float, live_p: Tensor | None,
    layout: Layout, spec: Spec, inplace: bool,
) -> Tensor:  # fmt: skip
    if torch.compiler.is_compiling():
        y = _ops.drop(x, attention_mask, key, p, live_p, None, *layout, *spec)[0]
    elif is_ordinary(x) and (attention_mask is None or is_ordinary(attention_mask)):
        return _DropDirectly.apply(
            x, attention_mask, key, live_p, inplace, _Call(p, backend_for(x), layout, spec)
        )
    else:
        y = _Drop.run(x, attention_mask, key, live_p, _Call(p, backend_of(x), layout, spec))[0]
    return x.copy_(y) if inplace else y


class _DropDirectly(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, attention_mask: Tensor | None, key: Tensor, live_p: Tensor | None, inplace: bool,
        call: _Call,
    ) -> Tensor:  # fmt: skip
        y = x if inplace else torch.empty_like(x)
        ctx.call, kernels, p = call, load_backend(x, call.backend), call.p if live_p is None else live_p
        ctx.save_for_backward(*_engine.drop(kernels, x, y, attention_mask, key, p, call.layout, call.spec))
        if inplace:
            ctx.mark_dirty(x)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        (mask, scale, padding), call = ctx.saved_tensors, ctx.call
        if torch.compiler.is_compiling() or torch.is_grad_enabled() or not is_ordinary(dy):
            dx = _ApplyMask.run(dy, mask, scale, padding, call)
        else:
            dx = _engine.apply_mask(load_backend(dy, call.backend), dy, mask, scale, padding, call.layout)
        return dx, None, None, None, None, None


def _remember(ctx: Any, kept: tuple[Any, ...], call: _Call) -> None:
    ctx.call = call
    ctx.save_for_backward(*kept)
    ctx.save_for_forward(*kept)
    ctx.set_materialize_grads(False)


def _mask_again(ctx: Any, x: Tensor, *_: None) -> Any:
    return _ApplyMask.run(x, *ctx.saved_tensors, ctx.call)


def _backward(ctx: Any, dy: Tensor | None, *_: None) -> Any:
    return None if dy is None else _mask_again(ctx, dy), None, None, None, None


class _Drop(Transformable):
    @staticmethod
    def forward(
        x: Tensor, attention_mask: Tensor | None, key: Tensor, live_p: Tensor | None, call: _Call
    ) -> tuple[Tensor, ...]:
        with torch._C._AutoDispatchBelowAutograd():
            return _ops.drop(x, attention_mask, key, call.p, live_p, call.backend, *call.layout, *call.spec)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        # The same as `_DropDirectly` saves, since a checkpoint may take one way in and then the other.
        _remember(ctx, (*output[1:3], None if inputs[1] is None else output[3]), inputs[4])
        ctx.mark_non_differentiable(*output[1:])

    backward = staticmethod(_backward)

    @staticmethod
    def jvp(ctx: Any, dx: Tensor, *_: None) -> Any:
        return _mask_again(ctx, dx), None, None, None


class _ApplyMask(Transformable):
    @staticmethod
    def forward(x: Tensor, mask: Tensor, scale: Tensor, padding: Tensor | None, call: _Call) -> Tensor:
        with torch._C._AutoDispatchBelowAutograd():
            return _ops.apply_mask(x, *_ops.as_outputs((mask, scale, padding)), call.backend, *call.layout)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _remember(ctx, inputs[1:4], inputs[4])

    backward = staticmethod(_backward)
    jvp = staticmethod(_mask_again)


def _save_from_drop(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*output[1:])
    ctx.where, ctx.constants = inputs[5:8], len(inputs) - 1


def _save_from_apply_mask(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:4])
    ctx.where, ctx.constants = inputs[4:7], len(inputs) - 1


def _operator_backward(ctx: Any, dy: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    return _ops.apply_mask(dy, *ctx.saved_tensors, *ctx.where), *[None] * ctx.constants


torch.library.register_autograd(_ops.drop, _operator_backward, setup_context=_save_from_drop)
torch.library.register_autograd(_ops.apply_mask, _operator_backward, setup_context=_save_from_apply_mask)
