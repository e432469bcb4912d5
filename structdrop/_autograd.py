"""Derivatives of the block layers. Mask and scale are constants, so each derivative is `apply_mask` again.

Compiled graphs call the operators, with the formulas registered at the end. Eager code calls the
Functions, because a registered formula gives silent zeros under `jvp`.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _ops
from ._functions import Transformable, backend_of, transforming
from ._layouts import Layout
from ._spec import Spec


class _Call(NamedTuple):
    p: float
    backend: str | None
    layout: Layout
    spec: Spec
    inplace: bool


def drop(
    x: Tensor, attention_mask: Tensor | None, key: Tensor, p: float, live_p: Tensor | None,
    layout: Layout, spec: Spec, inplace: bool,
) -> Tensor:  # fmt: skip
    if torch.compiler.is_compiling():
        y = _ops.drop(x, attention_mask, key, p, live_p, None, *layout, *spec)[0]
    else:
        # Autograd lets a Function with several outputs change no view in place.
        direct = inplace and x._base is None and not transforming()
        y = _Drop.run(x, attention_mask, key, live_p, _Call(p, backend_of(x), layout, spec, direct))[0]
    return x.copy_(y) if inplace and y is not x else y


def _remember(ctx: Any, kept: tuple[Tensor, ...], call: _Call) -> None:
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
        arguments = (x, attention_mask, key, call.p, live_p, call.backend, *call.layout, *call.spec)
        with torch._C._AutoDispatchBelowAutograd():
            return (x, *_ops.drop_(*arguments)) if call.inplace else _ops.drop(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        _remember(ctx, output[1:], inputs[4])
        ctx.mark_non_differentiable(*output[1:])
        if ctx.call.inplace:
            ctx.mark_dirty(inputs[0])

    backward = staticmethod(_backward)

    @staticmethod
    def jvp(ctx: Any, dx: Tensor, *_: None) -> Any:
        dy = _mask_again(ctx, dx)
        return dx.copy_(dy) if ctx.call.inplace else dy, None, None, None


class _ApplyMask(Transformable):
    @staticmethod
    def forward(x: Tensor, mask: Tensor, scale: Tensor, padding: Tensor, call: _Call) -> Tensor:
        with torch._C._AutoDispatchBelowAutograd():
            return _ops.apply_mask(x, mask, scale, padding, call.backend, *call.layout)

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
