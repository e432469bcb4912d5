"""Drops blocks, or single elements: the operation behind every layer but Attention Dropout."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._backends import backend_for, on_backend
from .._backends.interface import Backend, Operands
from .._core.checks import check_flag, check_input, check_tensor
from .._core.layouts import (
    SIGNALS,
    LayoutOption,
    check_attention_mask,
    check_layout,
    resolve_layout,
)
from .._core.masks import Saved, storage_for
from .._core.spec import NOT_A_SEQUENCE, Chance, Spec
from .._core.torch_internals import base_of, below_autograd, is_ordinary
from . import causal
from .draw import DRAW_SCHEMA, Draw, Odds, new_draw
from .mask import SAVED_SCHEMA, as_outputs, from_outputs, mask_again, remember, remember_for_transforms
from .method import METHOD_SCHEMA, Method, method_from, operator_gradient, prepare, setup_operator
from .padding import find_padding
from .placement import placement_of
from .registry import Transformable, backend_of, define


class Call(NamedTuple):
    """What a function or a module asks for."""

    spec: Spec
    layout: LayoutOption
    odds: Odds
    training: bool
    inplace: bool


def drop_blocks(x: Tensor, call: Call, attention_mask: Tensor | None = None) -> Tensor:
    spec, option, odds, training, inplace = call
    if inplace is not False:
        check_flag("inplace", inplace)
    if training is not True and not check_flag("training", training):
        if option is not None:
            check_layout(option, spec.block)
        return check_tensor(x)
    check_input(x)
    layout = resolve_layout(option, spec.block, x)
    if spec.causal or attention_mask is not None:
        if option == "NCL":
            spec, layout = spec._replace(block=(*spec.block, 1)), SIGNALS
        elif spec.causal and not layout._is_sequence:
            raise ValueError(NOT_A_SEQUENCE.format(layout=layout))
    if attention_mask is not None:
        check_attention_mask(attention_mask, x, layout)
        attention_mask = attention_mask.detach()
    if odds.is_off():
        return x
    compiling = is_compiling()
    if inplace and not compiling:
        _check_writable(x)

    draw = new_draw(x, odds)
    if compiling:
        y, *_ = operator(x, attention_mask, *draw, **Method(spec, layout, None).as_keywords())
    elif is_ordinary(x) and (attention_mask is None or is_ordinary(attention_mask)):
        method = Method(spec, layout, backend_for(x))
        if not spec.causal:
            return _DropDirectly.apply(x, (attention_mask, draw, method, inplace))
        # A tile reads the rows before it, which another may have overwritten. So it never works in place.
        y = _DropDirectly.apply(x, (attention_mask, draw, method, False))
    else:
        y, *_ = _Drop.run(x, attention_mask, *draw, Method(spec, layout, backend_of(x)))
    return x.copy_(y) if inplace else y


def _check_writable(x: Tensor) -> None:
    """Autograd makes the first check too, but only once the kernel has overwritten `x`."""
    base = base_of(x)
    if base.requires_grad and base.is_leaf and x.requires_grad and torch.is_grad_enabled():
        raise RuntimeError(
            "inplace=True would overwrite a leaf tensor that requires grad; pass inplace=False"
        )
    reach = 0
    for stride, length in sorted(zip(x.stride(), x.shape, strict=True)):
        if length > 1 and stride <= reach and x.numel():
            raise RuntimeError(
                "inplace=True cannot write to an expanded or overlapping view; pass inplace=False"
            )
        reach += stride * (length - 1)


class _DropDirectly(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, constants: tuple[Tensor | None, Draw, Method, bool]) -> Tensor:
        attention_mask, draw, method, inplace = constants  # as one, since autograd inspects each argument
        y = x if inplace else torch.empty_like(x)
        saved = on_backend(method.backend, drop_into, x, y, attention_mask, draw, method)
        remember(ctx, saved, method.mask_layout, method.backend)
        if inplace:
            ctx.mark_dirty(x)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        return mask_again(ctx, dy), None


class _Drop(Transformable):
    @staticmethod
    def forward(
        x: Tensor, attention_mask: Tensor | None, key: Tensor, p: float, live_p: Tensor | None, method: Method
    ) -> tuple[Tensor, ...]:
        with below_autograd():
            # A subclass of Tensor may turn the operator's tuple into a list.
            return tuple(operator(x, attention_mask, key, p, live_p, **method.as_keywords()))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        *_, method = inputs
        _, mask, scale, padding = output
        remember_for_transforms(ctx, from_outputs(mask, scale, padding), method.mask_layout, method.backend)
        ctx.mark_non_differentiable(mask, scale, padding)

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, *_: None) -> Any:
        return mask_again(ctx, dy), None, None, None, None, None

    @staticmethod
    def jvp(ctx: Any, dx: Tensor, *_: None) -> Any:
        return mask_again(ctx, dx), None, None, None


def _real(
    x: Tensor, attention_mask: Tensor | None, key: Tensor, p: float, live_p: Tensor | None, **keywords: Any
) -> tuple[Tensor, ...]:
    method = method_from(**keywords)
    y = torch.empty_like(x)
    saved = on_backend(method.backend, drop_into, x, y, attention_mask, Draw(key, p, live_p), method)
    return y, *as_outputs(saved)


def _fake(x: Tensor, attention_mask: Tensor | None, *_: Any, **keywords: Any) -> tuple[Tensor, ...]:
    method = method_from(**keywords)
    y = torch.empty_like(x)
    return y, *as_outputs(storage_for(y, method.layout, method.spec, attention_mask is not None).allocate(y))


def _differentiate_operator(ctx: Any, dy: Tensor, *_: Tensor) -> Any:
    return operator_gradient(ctx, dy), None, None, None, None


operator = define(
    f"drop_blocks(Tensor x, Tensor? attention_mask, {DRAW_SCHEMA}, {METHOD_SCHEMA}) "
    f"-> (Tensor y, {SAVED_SCHEMA})",
    _real,
    _fake,
)
torch.library.register_autograd(operator, _differentiate_operator, setup_context=setup_operator)


def drop_into(
    backend: Backend,
    x: Tensor,
    y: Tensor,
    attention_mask: Tensor | None,
    draw: Draw,
    method: Method,
) -> Saved:
    """Write the layer's output to `y`, which is `x` or new."""
    spec, layout, _ = method
    padded = attention_mask is not None
    if x.numel() == 0:
        mask, scale, padding = storage_for(y, layout, spec, padded).allocate(y)
        return Saved(mask.zero_(), scale.fill_(1), padding)
    if spec.causal:
        return causal.drop_into(backend, x, y, attention_mask, draw, method)
    storage, geometry, launch = prepare(backend, spec, layout, placement_of(x, y), padded, "x")
    mask, scale, padding = saved = storage.allocate(y)
    seed_rate: Chance
    if attention_mask is None or padding is None:
        seed_rate, counts = geometry.seed_rate(draw.chance()), None
    else:
        found = find_padding(backend, attention_mask, padding, draw.chance(), layout, geometry)
        seed_rate, counts = found.seed_rates, found.counts
    launch(Operands(x, y, mask, scale, padding, draw.key, seed_rate, counts))
    return saved
