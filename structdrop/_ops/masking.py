"""The three ways into an operation that draws a mask, and whose every derivative applies that mask again.

Such an operation takes `x` and an optional second tensor. That is either a padding mask, which is detached,
or a residual, which is added to `x` and so has the same gradient. `registry` says why there are three ways.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._backends import backend_for, on_backend
from .._backends.interface import Backend
from .._core.layouts import Layout
from .._core.masks import Saved
from .._core.spec import Spec
from .._core.torch_internals import below_autograd, is_ordinary
from .draw import DRAW_SCHEMA, Draw
from .mask import SAVED_SCHEMA, as_outputs, from_outputs, mask_again, remember, remember_for_transforms
from .method import METHOD_SCHEMA, Method, method_from, operator_gradient, setup_operator
from .registry import Transformable, backend_of, define

# `(backend, x, y, second, draw, method)`: writes the output to `y`, and returns what backward needs.
Fill = Callable[[Backend, Tensor, Tensor, Tensor | None, Draw, Method], Saved]
# `(y, second, method)`: only allocates that, for a tracer.
Allocate = Callable[[Tensor, Tensor | None, Method], Saved]


class MaskingOperation:
    """Defines the operator `structdrop::name`, whose second argument is called `second`."""

    def __init__(
        self, name: str, second: str, fill: Fill, allocate: Allocate, has_relu: bool = False
    ) -> None:
        self._fill = fill
        self._allocate = allocate
        # A class of its own, so that a profile names the operation.
        base = _DirectlyWithRelu if has_relu else _Directly
        self._directly: Any = type(name.title().replace("_", ""), (base,), {})
        self.operator = define(
            f"{name}(Tensor x, Tensor? {second}, {DRAW_SCHEMA}, {METHOD_SCHEMA}) "
            f"-> (Tensor y, {SAVED_SCHEMA})",
            self._real,
            self._fake,
            any_strides=True,
        )
        torch.library.register_autograd(self.operator, _differentiate_operator, setup_context=setup_operator)

    def run(
        self, x: Tensor, second: Tensor | None, draw: Draw, spec: Spec, layout: Layout, may_overwrite: bool
    ) -> Tensor:
        """Returns a new tensor, or `x` itself if it may be overwritten and this call can do that."""
        if is_compiling():
            y, *_ = self.operator(x, second, *draw, **Method(spec, layout, None).as_keywords())
        elif is_ordinary(x) and (second is None or is_ordinary(second)):
            method = Method(spec, layout, backend_for(x))
            y = self._directly.apply(x, second, (self._fill, draw, method, may_overwrite))
        else:
            y, *_ = _OverOperator.run(x, second, *draw, Method(spec, layout, backend_of(x)), self.operator)
        return y

    def _real(
        self, x: Tensor, second: Tensor | None, key: Tensor, p: float, live_p: Tensor | None, **keywords: Any
    ) -> tuple[Tensor, ...]:
        method, y = method_from(**keywords), torch.empty_like(x)
        saved = on_backend(method.backend, self._fill, x, y, second, Draw(key, p, live_p), method)
        return y, *as_outputs(saved)

    def _fake(self, x: Tensor, second: Tensor | None, *_: Any, **keywords: Any) -> tuple[Tensor, ...]:
        y = torch.empty_like(x)
        return y, *as_outputs(self._allocate(y, second, method_from(**keywords)))


def _to_both_inputs(ctx: Any, dx: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    return dx, dx if ctx.needs_input_grad[1] else None


def _differentiate_operator(ctx: Any, dy: Tensor, *_: Tensor) -> Any:
    dx = operator_gradient(ctx, dy, ends_a_block=ctx.needs_input_grad[1])
    return *_to_both_inputs(ctx, dx), None, None, None


class _Directly(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, second: Tensor | None, constants: tuple[Fill, Draw, Method, bool]
    ) -> Tensor:
        fill, draw, method, inplace = constants  # as one, since autograd inspects each argument
        y = x if inplace else torch.empty_like(x)
        saved = on_backend(method.backend, fill, x, y, second, draw, method)
        remember(ctx, saved, method.mask_layout, method.backend)
        if inplace:
            ctx.mark_dirty(x)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        return *_to_both_inputs(ctx, mask_again(ctx, dy)), None


class _DirectlyWithRelu(_Directly):
    """torch's ReLU gives its gradient the memory format of its output, and so must what takes its place.

    An average pool's gradient is NCHW even in a channels_last model. Handed on as it is, it would put each
    BatchNorm of the last stage on a path that takes a CPU 25 times as long.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, second: Tensor | None, constants: tuple[Fill, Draw, Method, bool]
    ) -> Tensor:
        y = _Directly.forward(ctx, x, second, constants)
        ctx.strides = y.stride()
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        return _Directly.backward(ctx, in_memory_format(dy, ctx.strides))


def in_memory_format(dy: Tensor, strides: tuple[int, ...]) -> Tensor:
    """A ReLU's gradient, in the format of an output with these strides."""
    if dy.stride() == strides or _shares_innermost_axis(dy, strides):
        return dy
    return dy.new_empty_strided(dy.shape, strides).copy_(dy)


def _shares_innermost_axis(x: Tensor, strides: tuple[int, ...]) -> bool:
    axes = zip(x.shape, x.stride(), strides, strict=True)
    return any(length > 1 and own == other == 1 for length, own, other in axes)


class _OverOperator(Transformable):
    @staticmethod
    def forward(*inputs: Any) -> tuple[Tensor, ...]:
        *tensors_and_draw, method, operator = inputs
        with below_autograd():
            # A subclass of Tensor may turn the operator's tuple into a list.
            return tuple(operator(*tensors_and_draw, **method.as_keywords()))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        *_, method, _ = inputs
        _, *saved = output
        remember_for_transforms(ctx, from_outputs(*saved), method.mask_layout, method.backend)
        ctx.mark_non_differentiable(*saved)

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, *_: None) -> Any:
        return *_to_both_inputs(ctx, mask_again(ctx, dy)), None, None, None, None, None

    @staticmethod
    def jvp(ctx: Any, dx: Tensor | None, d_second: Tensor | None, *_: None) -> Any:
        tangent = d_second if dx is None else dx if d_second is None else dx + d_second
        return mask_again(ctx, tangent), None, None, None
