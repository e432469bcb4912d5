"""A block layer on `relu(x + residual)`, with neither the sum nor the ReLU's output written.

What is saved is a gate: the layer's mask, and a set bit wherever the ReLU gave zero. The derivative of all
three steps, in either input, is then `apply_mask`.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._backends import backend_for, on_backend
from .._backends.interface import Backend, Operands, Source
from .._core.checks import check_flag, check_input
from .._core.layouts import resolve_layout
from .._core.masks import Saved, storage_for
from .._core.torch_internals import below_autograd, is_ordinary
from .blocks import Call, drop_blocks
from .draw import DRAW_SCHEMA, Draw, new_draw
from .mask import SAVED_SCHEMA, as_outputs, mask_again, remember, remember_for_transforms
from .method import METHOD_SCHEMA, Method, method_from, operator_gradient, prepare, setup_operator
from .placement import placement_of
from .registry import Transformable, backend_of, define


def add_relu(x: Tensor, residual: Tensor | None, call: Call) -> Tensor:
    spec, option, odds, training, _ = call
    if not check_flag("training", training) or odds.is_off():
        return drop_blocks(plain_add_relu(x, residual), call)
    if residual is not None and not are_alike(x, residual):
        # torch broadcasts and promotes, or raises. The other two steps are still fused.
        x, residual = x + residual, None
    check_input(x)
    layout = resolve_layout(option, spec.block, x)
    if spec.causal or layout._is_sequence or layout._prefix():  # the kernels have no ReLU for these
        return drop_blocks(plain_add_relu(x, residual), call._replace(inplace=False))

    draw = new_draw(x, odds)
    if is_compiling():
        y, *_ = operator(x, residual, *draw, **Method(spec, layout, None).as_keywords())
    elif is_ordinary(x) and (residual is None or is_ordinary(residual)):
        y = _AddReluDirectly.apply(x, residual, draw, Method(spec, layout, backend_for(x)))
    else:
        y, *_ = _AddRelu.run(x, residual, *draw, Method(spec, layout, backend_of(x)))
    return y


def plain_add_relu(x: Tensor, residual: Tensor | None) -> Tensor:
    return x.relu() if residual is None else (x + residual).relu_()


def are_alike(x: Tensor, residual: Tensor) -> bool:
    if not (x.layout == residual.layout == torch.strided) or x.is_nested or residual.is_nested:
        return False
    if x.dtype != residual.dtype or x.device != residual.device:
        return False
    return x.shape == residual.shape and x.stride() == residual.stride()


def _to_both_inputs(ctx: Any, dx: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    _, residual_needs_it, *_ = ctx.needs_input_grad
    return dx, dx if residual_needs_it else None


class _AddReluDirectly(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Tensor | None, draw: Draw, method: Method) -> Tensor:
        y, saved = on_backend(method.backend, launch, x, residual, draw, method)
        remember(ctx, saved, method.layout, method.backend)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        return *_to_both_inputs(ctx, mask_again(ctx, dy)), None, None


class _AddRelu(Transformable):
    @staticmethod
    def forward(
        x: Tensor, residual: Tensor | None, key: Tensor, p: float, live_p: Tensor | None, method: Method
    ) -> tuple[Tensor, ...]:
        with below_autograd():
            return tuple(operator(x, residual, key, p, live_p, **method.as_keywords()))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        *_, method = inputs
        _, gate, scale, no_padding = output
        remember_for_transforms(ctx, Saved(gate, scale, None), method.layout, method.backend)
        ctx.mark_non_differentiable(gate, scale, no_padding)

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, *_: None) -> Any:
        return *_to_both_inputs(ctx, mask_again(ctx, dy)), None, None, None, None

    @staticmethod
    def jvp(ctx: Any, dx: Tensor | None, dresidual: Tensor | None, *_: None) -> Any:
        tangent = dresidual if dx is None else dx if dresidual is None else dx + dresidual
        return mask_again(ctx, tangent), None, None, None


def _real(
    x: Tensor, residual: Tensor | None, key: Tensor, p: float, live_p: Tensor | None, **keywords: Any
) -> tuple[Tensor, ...]:
    method = method_from(**keywords)
    if residual is not None and not are_alike(x, residual):  # as `vmap` or a compiler may leave them
        x, residual = torch.add(x, residual, out=torch.empty_like(x)), None
    y, saved = on_backend(method.backend, launch, x, residual, Draw(key, p, live_p), method)
    return y, *as_outputs(saved)


def fake(x: Tensor, *_: Any, **keywords: Any) -> tuple[Tensor, ...]:
    y, saved = _allocate(x, method_from(**keywords))
    return y, *as_outputs(saved)


def _differentiate_operator(ctx: Any, dy: Tensor, *_: Tensor) -> Any:
    residual_needs_it = ctx.needs_input_grad[1]
    return *_to_both_inputs(ctx, operator_gradient(ctx, dy, ends_a_block=residual_needs_it)), None, None, None


operator = define(
    f"add_relu(Tensor x, Tensor? residual, {DRAW_SCHEMA}, {METHOD_SCHEMA}) -> (Tensor y, {SAVED_SCHEMA})",
    _real,
    fake,
)
torch.library.register_autograd(operator, _differentiate_operator, setup_context=setup_operator)


def _allocate(x: Tensor, method: Method) -> tuple[Tensor, Saved]:
    y = torch.empty_like(x)
    return y, storage_for(y, method.layout, method.spec, padded=False, gated=True).allocate(y)


def launch(
    backend: Backend, x: Tensor, residual: Tensor | None, draw: Draw, method: Method
) -> tuple[Tensor, Saved]:
    if x.numel() == 0:
        y, saved = _allocate(x, method)
        saved.scale.fill_(1)
        return y, saved
    spec, layout, _ = method
    y = torch.empty_like(x)
    source: Source = "relu(x)" if residual is None else "relu(x + residual)"
    storage, geometry, run = prepare(backend, spec, layout, placement_of(x, y, residual), False, source)
    gate, scale, _ = saved = storage.allocate(y)
    mask = gate if spec.share == "none" else gate.new_empty(*storage.masks, gate.shape[2])
    seed_rate = geometry.seed_rate(draw.chance())
    run(Operands(x, y, mask, scale, key=draw.key, seed_rate=seed_rate, residual=residual, gate=gate))
    return y, saved
