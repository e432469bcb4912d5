"""Applies a saved mask and scale. Both are constants, so this is every derivative of a block layer."""

from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._backends import on_backend
from .._backends.interface import Backend, Job, Launch, Operands
from .._core.layouts import Layout, layout_from
from .._core.masks import Gated, Planes, Saved
from .._core.spec import wide_dtype
from .._core.torch_internals import below_autograd, is_ordinary
from .placement import Placement, UnplacedJob, fit, new_dense, placement_of
from .registry import Transformable, define

# How operators return a `Saved`.
SAVED_SCHEMA = "Tensor mask, Tensor scale, Tensor padding"


def remember(ctx: Any, saved: Saved | Gated, layout: Layout, backend: str | None) -> None:
    """Keep what `mask_again` needs.

    Every way into an operation saves the same tensors, since a checkpoint may take one and then another.
    """
    ctx.save_for_backward(*saved)
    ctx.layout = layout
    ctx.backend = backend


def remember_for_transforms(ctx: Any, saved: Saved | Gated, layout: Layout, backend: str | None) -> None:
    remember(ctx, saved, layout, backend)
    ctx.save_for_forward(*saved)
    ctx.set_materialize_grads(False)


def mask_again(ctx: Any, x: Tensor | None, saved: Saved | None = None) -> Tensor | None:
    """A gradient or a tangent, times what was remembered, or times one part of that."""
    if x is None:
        return None
    if needs_the_operator(x):
        return _ApplyMask.run(x, *(saved or ctx.saved_tensors), ctx.layout, ctx.backend)
    return on_backend(ctx.backend, apply_mask, x, saved or ctx.saved_tensors, ctx.layout)


def needs_the_operator(gradient: Tensor) -> bool:
    """Whether a compiler, a transform or a further derivative must see what is done to it."""
    return is_compiling() or torch.is_grad_enabled() or not is_ordinary(gradient)


class _ApplyMask(Transformable):
    @staticmethod
    def forward(
        x: Tensor, mask: Tensor, scale: Tensor, padding: Tensor | None, layout: Layout, backend: str | None
    ) -> Tensor:
        with below_autograd():
            return operator(x, *as_outputs(Saved(mask, scale, padding)), backend, *layout._for_operators())

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, mask, scale, padding, layout, backend = inputs
        remember_for_transforms(ctx, Saved(mask, scale, padding), layout, backend)

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> Any:
        return mask_again(ctx, dy), None, None, None, None, None

    @staticmethod
    def jvp(ctx: Any, dx: Tensor, *_: None) -> Any:
        return mask_again(ctx, dx)


def as_outputs(saved: Saved) -> tuple[Tensor, Tensor, Tensor]:
    """An operator cannot return None, so no padding is an empty tensor."""
    mask, scale, padding = saved
    return mask, scale, mask.new_empty(0) if padding is None else padding


def from_outputs(mask: Tensor, scale: Tensor, padding: Tensor) -> Saved:
    return Saved(mask, scale, padding if padding.numel() else None)


def _real(
    x: Tensor,
    mask: Tensor,
    scale: Tensor,
    padding: Tensor,
    backend: str | None,
    layout: str,
    numbers: list[int],
) -> Tensor:
    scale = scale.to(wide_dtype(x.dtype))  # a forward-mode tangent may have any dtype
    saved = from_outputs(mask, scale, padding)
    return on_backend(backend, apply_mask, x, saved, layout_from(layout, numbers))


def _fake(x: Tensor, *rest: Any) -> Tensor:
    *_, layout, numbers = rest
    return torch.empty_like(layout_from(layout, numbers)._viewable(x))


def _setup_operator(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, mask, scale, padding, ctx.backend, ctx.layout, ctx.numbers = inputs
    ctx.save_for_backward(mask, scale, padding)


def _differentiate_operator(ctx: Any, dy: Tensor) -> Any:
    return operator(dy, *ctx.saved_tensors, ctx.backend, ctx.layout, ctx.numbers), *[None] * 6


operator = define(
    f"apply_mask(Tensor x, {SAVED_SCHEMA}, str? backend, str layout, SymInt[] numbers) -> Tensor",
    _real,
    _fake,
    any_strides=True,
)
torch.library.register_autograd(operator, _differentiate_operator, setup_context=_setup_operator)


def apply_mask(backend: Backend, x: Tensor, saved: Saved, layout: Layout) -> Tensor:
    x = layout._viewable(x)
    return apply_mask_into(backend, x, torch.empty_like(x), saved, layout)


def apply_mask_into(backend: Backend, x: Tensor, y: Tensor, saved: Saved, layout: Layout) -> Tensor:
    if x.numel() > 0:
        mask, scale, padding = saved
        padded = padding is not None
        launch = _prepare(backend, layout, placement_of(x, y), mask.shape, mask.stride(), scale.shape, padded)
        launch(Operands(x, y, mask, scale.contiguous(), None if padding is None else padding.contiguous()))
    return y


@lru_cache(maxsize=4096)
def _prepare(
    backend: Backend,
    layout: Layout,
    placement: Placement,
    mask_shape: tuple[int, int, int],
    mask_strides: tuple[int, int, int],
    scale_shape: tuple[int, int],
    padded: bool,
) -> Launch:
    mask = torch.empty_strided(mask_shape, mask_strides, device="meta")

    def entry(job: Job) -> Launch:
        """A gradient need not have the memory format that the mask was drawn in."""
        interleaved = job.frame.interleaved
        launch = backend.apply_mask(job)
        return (
            launch if is_in_order(mask, interleaved) else partial(_with_mask_reordered, interleaved, launch)
        )

    samples, channels, _ = mask_shape
    return fit(entry, UnplacedJob(Planes(samples, channels), Planes(*scale_shape), padded), layout, placement)


def is_in_order(mask: Tensor, interleaved: bool) -> bool:
    return (mask.movedim(1, -1) if interleaved else mask).is_contiguous()


def _with_mask_reordered(interleaved: bool, launch: Launch, operands: Operands) -> None:
    launch(operands._replace(mask=new_dense(operands.mask, interleaved).copy_(operands.mask)))
