"""`relu(layer(x) + residual)`, with neither the layer's output nor the sum written.

It has the three ways in that `registry` describes. `gated_mask` has its derivatives.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._backends import backend_for, on_backend
from .._backends.interface import Backend, Operands
from .._core.checks import check_flag
from .._core.layouts import PLANES
from .._core.masks import Gated, storage_for
from .._core.torch_internals import below_autograd, is_ordinary
from . import gated_mask
from .add_relu import are_alike, fusable_layout, plain_add_relu
from .blocks import Request, drop_blocks
from .draw import DRAW_SCHEMA, Draw, new_draw
from .mask import as_outputs, remember, remember_for_transforms
from .masking import in_memory_format
from .method import METHOD_SCHEMA, Method, method_from, operator_gradient, prepare, setup_operator
from .norm_add_relu import Norm, apply_affine, prepare_affine
from .placement import placement_of
from .registry import Transformable, backend_of, define


def drop_add_relu(x: Tensor, residual: Tensor, request: Request, norm: Norm | None = None) -> Tensor:
    """If `norm` made `x`, the kernel applies it, as in `norm_add_relu`. That is for compiled graphs only."""
    spec, _, settings, training, _ = request
    fuses = check_flag("training", training) and not settings.is_off() and are_alike(x, residual)
    if not fuses or (layout := fusable_layout(x, request)) is None:
        return plain_add_relu(drop_blocks(x, request._replace(inplace=False)), residual)
    if norm is not None:
        return affine_drop_add_relu(
            _StandsFor.apply(norm.input.detach(), x), norm.affine(), residual, request
        )
    draw = new_draw(x, settings)
    if is_compiling():
        y, *_ = operator(x, residual, None, *draw, **Method(spec, layout, None).as_keywords())
    elif is_ordinary(x) and is_ordinary(residual):
        y = DropAddRelu.apply(x, residual, (draw, Method(spec, layout, backend_for(x))))
    else:
        y, *_ = _OverOperator.run(x, residual, *draw, Method(spec, layout, backend_of(x)))
    return y


def affine_drop_add_relu(x: Tensor, affine: Tensor, residual: Tensor, request: Request) -> Tensor:
    """The gradient that `x` gets is that of `x * affine[0] + affine[1]`."""
    method = Method(request.spec, PLANES, None).as_keywords()
    y, *_ = operator(x, residual, affine, *new_draw(x, request.settings), **method)
    return y


def drop_add_relu_into(
    backend: Backend,
    x: Tensor,
    y: Tensor,
    residual: Tensor,
    affine: Tensor | None,
    draw: Draw,
    method: Method,
) -> Gated:
    """Write the output to `y`, which is new."""
    if x.numel() == 0:
        saved = _allocate(y, method)
        saved.scale.fill_(1)
        return saved
    spec, layout, _ = method
    prepared = None if affine is None else prepare_affine(backend, x, y, residual, method, "add_relu")
    if prepared is None:
        if affine is not None:
            x, affine = apply_affine(x, affine), None
        if not are_alike(x, residual):  # as `vmap` or a compiler may leave them
            x, residual = (torch.empty_like(y).copy_(each) for each in (x, residual))
        prepared = prepare(backend, spec, layout, placement_of(x, y, residual), False, "x", "add_relu")
    storage, geometry, launch = prepared
    mask, scale, _ = storage.allocate(y)
    gate = torch.empty_like(mask) if spec.share == "none" else _new_gate(y, method)
    seed_rate = geometry.seed_rate(draw.chance())
    launch(
        Operands(x, y, mask, scale, None, draw.key, seed_rate, residual=residual, gate=gate, affine=affine)
    )
    return Gated(mask, scale, gate)


def _new_gate(y: Tensor, method: Method) -> Tensor:
    return storage_for(y, method.layout, method.spec, padded=False, gated=True).allocate(y).mask


def _allocate(y: Tensor, method: Method) -> Gated:
    mask, scale, _ = storage_for(y, method.layout, method.spec, padded=False).allocate(y)
    return Gated(mask, scale, _new_gate(y, method))


class DropAddRelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Tensor, constants: tuple[Draw, Method]) -> Tensor:
        draw, method = constants
        y = torch.empty_like(x)
        saved = on_backend(method.backend, drop_add_relu_into, x, y, residual, None, draw, method)
        remember(ctx, saved, method.layout, method.backend)
        ctx.strides = y.stride()
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        return *gated_mask.gradients(ctx, in_memory_format(dy, ctx.strides)), None


class _OverOperator(Transformable):
    @staticmethod
    def forward(x: Tensor, residual: Tensor, *rest: Any) -> tuple[Tensor, ...]:
        *draw, method = rest
        with below_autograd():
            return tuple(operator(x, residual, None, *draw, **method.as_keywords()))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        saved, method = Gated(*output[1:]), inputs[-1]
        remember_for_transforms(ctx, saved, method.layout, method.backend)
        ctx.mark_non_differentiable(*saved)

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, *_: None) -> Any:
        return *gated_mask.gradients(ctx, dy), None, None, None, None

    @staticmethod
    def jvp(ctx: Any, dx: Tensor | None, d_residual: Tensor | None, *_: None) -> Any:
        return gated_mask.tangent(ctx, dx, d_residual), None, None, None


class _StandsFor(torch.autograd.Function):
    """The first tensor. Its gradient goes to the second, which is not read."""

    @staticmethod
    def forward(ctx: Any, first: Tensor, second: Tensor) -> Tensor:
        return first.view_as(first)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return None, gradient


def _real(
    x: Tensor,
    residual: Tensor,
    affine: Tensor | None,
    key: Tensor,
    p: float,
    live_p: Tensor | None,
    **keywords: Any,
) -> tuple[Tensor, ...]:
    method, y, draw = method_from(**keywords), torch.empty_like(x), Draw(key, p, live_p)
    affine = None if affine is None else affine.contiguous()
    return y, *on_backend(method.backend, drop_add_relu_into, x, y, residual, affine, draw, method)


def _fake(x: Tensor, *_: Any, **keywords: Any) -> tuple[Tensor, ...]:
    y = torch.empty_like(x)
    return y, *_allocate(y, method_from(**keywords))


def _differentiate_operator(ctx: Any, dy: Tensor, *_: Tensor) -> Any:
    saved = Gated(*ctx.saved_tensors)
    passed = operator_gradient(ctx, dy, True, as_outputs(saved.of_relu()))
    return operator_gradient(ctx, passed, True, as_outputs(saved.of_layer())), passed, None, None, None, None


operator = define(
    f"drop_add_relu(Tensor x, Tensor residual, Tensor? affine, {DRAW_SCHEMA}, {METHOD_SCHEMA})"
    " -> (Tensor y, Tensor mask, Tensor scale, Tensor gate)",
    _real,
    _fake,
    any_strides=True,
)
torch.library.register_autograd(operator, _differentiate_operator, setup_context=setup_operator)
