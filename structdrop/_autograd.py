"""Derivatives of the operators. Mask and scale are constants, so each derivative is `apply_mask` again.

Compiled graphs call the operators, with the formulas registered at the end. Eager code calls the
Functions, because a registered formula gives silent zeros under `jvp`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from . import _ops
from ._backends import backend_for
from ._spec import PLAIN, Spec


class _Call(NamedTuple):
    p: float
    backend: str | None  # kept, so that backward runs where forward did
    layout: str
    spec: Spec
    inplace: bool


def drop(
    x: Tensor, key: Tensor, p: float, live_p: Tensor | None, layout: str, spec: Spec, inplace: bool
) -> Tensor:
    if torch.compiler.is_compiling():
        y = _ops.drop(x, key, p, live_p, None, layout, *spec)[0]
    else:
        # Autograd lets a Function with several outputs change no view in place.
        direct = inplace and x._base is None and not torch._C._are_functorch_transforms_active()
        backend = backend_for(x) if type(x) in PLAIN else None
        y = _run(_Drop, x, key, live_p, _Call(p, backend, layout, spec, direct))[0]
    return x.copy_(y) if inplace and y is not x else y


def _run(function: type[Function], *inputs: Any) -> Any:
    return (function if torch._C._are_functorch_transforms_active() else _QUICK[function]).apply(*inputs)


def _quick(function: type[Function]) -> type[Function]:
    """The same Function with no `setup_context`.

    `torch.func` needs one, but torch then inspects the signature on each call, for longer than a small
    kernel takes.
    """

    def forward(ctx: Any, *inputs: Any) -> Any:
        output = function.forward(*inputs)
        function.setup_context(ctx, inputs, output)
        return output

    members = {"forward": staticmethod(forward), "jvp": staticmethod(function.jvp)}
    return type(function.__name__, (_Masking,), members)


class _Masking(Function):
    """A Function whose first output is its first input, masked and scaled."""

    @staticmethod
    def remember(ctx: Any, mask: Tensor, scale: Tensor, call: _Call) -> None:
        ctx.call = call
        ctx.save_for_backward(mask, scale)
        ctx.save_for_forward(mask, scale)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, *_: None) -> Any:
        dx = None if dy is None else _run(_ApplyMask, dy, *ctx.saved_tensors, ctx.call)
        return dx, None, None, None


class _Drop(_Masking):
    @staticmethod
    def forward(x: Tensor, key: Tensor, live_p: Tensor | None, call: _Call) -> tuple[Tensor, ...]:
        arguments = (x, key, call.p, live_p, call.backend, call.layout, *call.spec)
        with torch._C._AutoDispatchBelowAutograd():
            return (x, *_ops.drop_(*arguments)) if call.inplace else _ops.drop(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        _Masking.remember(ctx, output[1], output[2], inputs[3])
        ctx.mark_non_differentiable(output[1], output[2])
        if ctx.call.inplace:
            ctx.mark_dirty(inputs[0])

    @staticmethod
    def jvp(ctx: Any, dx: Tensor, *_: None) -> Any:
        dy = _run(_ApplyMask, dx, *ctx.saved_tensors, ctx.call)
        return dx.copy_(dy) if ctx.call.inplace else dy, None, None

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], *inputs: Any) -> Any:
        outputs = zip(*_each(_Drop.apply, info.batch_size, in_dims, inputs), strict=True)
        return tuple(torch.stack(output) for output in outputs), (0, 0, 0)


class _ApplyMask(_Masking):
    @staticmethod
    def forward(x: Tensor, mask: Tensor, scale: Tensor, call: _Call) -> Tensor:
        with torch._C._AutoDispatchBelowAutograd():
            return _ops.apply_mask(x, mask, scale, call.backend, call.layout)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _Masking.remember(ctx, *inputs[1:])

    @staticmethod
    def jvp(ctx: Any, dx: Tensor, *_: None) -> Any:
        return _run(_ApplyMask, dx, *ctx.saved_tensors, ctx.call)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], *inputs: Any) -> Any:
        return torch.stack(_each(_ApplyMask.apply, info.batch_size, in_dims, inputs)), 0


_QUICK: dict[type[Function], type[Function]] = {each: _quick(each) for each in (_Drop, _ApplyMask)}


def _each(
    function: Callable[..., Any], count: int, dims: tuple[Any, ...], inputs: tuple[Any, ...]
) -> list[Any]:
    """A call for each member of a vmap. Folded into N, members would share a key and a "batch" scale."""
    pairs = list(zip(inputs, dims, strict=True))
    return [function(*(v.select(d, i) if isinstance(d, int) else v for v, d in pairs)) for i in range(count)]


def _save_from_drop(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*output[1:])
    ctx.where, ctx.inputs = inputs[4:6], len(inputs)


def _save_from_apply_mask(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:3])
    ctx.where, ctx.inputs = inputs[3:5], len(inputs)


def _operator_backward(ctx: Any, dy: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    return _ops.apply_mask(dy, *ctx.saved_tensors, *ctx.where), *[None] * (ctx.inputs - 1)


torch.library.register_autograd(_ops.drop, _operator_backward, setup_context=_save_from_drop)
torch.library.register_autograd(_ops.apply_mask, _operator_backward, setup_context=_save_from_apply_mask)
