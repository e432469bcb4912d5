"""A compiled layer on a transformer's tokens: an operator that only draws the mask, and then torch's steps.

Inductor fuses those steps with the residual add and the norm that follow, as it does `nn.Dropout`, so the
layer's output is never written. A uniform layer's operator does not take `x` at all.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from .._backends import on_backend
from .._backends.interface import Backend, Operands
from .._core.geometry import geometry_for
from .._core.layouts import ELEMENTS, Layout
from .._core.masks import Saved, Storage, storage_for
from .._core.spec import Spec
from .._core.torch_internals import is_transforming
from .._core.tracers import is_exporting
from . import fusible_mask
from .draw import DRAW_SCHEMA, Draw
from .method import METHOD_SCHEMA, Method, Prepared, method_from
from .placement import Placement, UnplacedJob, fit, placement_of, stand_ins
from .registry import define, define_composite


def is_worthwhile(x: Tensor, layout: Layout) -> bool:
    """For a call that is being compiled, and has no padding. An exported program may never meet Inductor."""
    holds_tokens = layout._by_rows or (layout is ELEMENTS and x.dim() <= 3)
    return holds_tokens and fusible_mask.is_fast_on(x) and not (is_exporting() or is_transforming())


def drop(x: Tensor, draw: Draw, spec: Spec, layout: Layout) -> Tensor:
    """Returns the values of the `drop_blocks` operator, and has its derivatives."""
    return torch.ops.structdrop.drop_in_steps(x, *draw, **Method(spec, layout, None).as_keywords())


def _in_steps(x: Tensor, key: Tensor, p: float, live_p: Tensor | None, **keywords: Any) -> Tensor:
    """It is an operator because Dynamo would trace `_Masked` with no second derivative."""
    method = method_from(**keywords)
    values = x.detach() if method.spec.salient else None
    mask, scale = operator(values, x.shape, x.dtype, key, p, live_p, **keywords)
    return _Masked.apply(x, mask, scale, method.mask_layout)


class _Masked(torch.autograd.Function):
    """Backward reads the bits for itself. Autograd would have forward save them, as a byte per element."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: Tensor, scale: Tensor, layout: Layout) -> Tensor:
        ctx.save_for_backward(mask, scale)
        ctx.layout = layout
        return _masked(x, Saved(mask, scale, None), layout, in_forward=True)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        mask, scale = ctx.saved_tensors
        return _masked(dy, Saved(mask, scale, None), ctx.layout, in_forward=False), None, None, None


def _masked(x: Tensor, saved: Saved, layout: Layout, in_forward: bool) -> Tensor:
    masked = fusible_mask.masked_planes(x, saved, layout, in_forward)
    return (masked.transpose(1, 2) if layout._by_rows else masked).reshape(x.shape)


def draw_mask(backend: Backend, x: Tensor, draw: Draw, method: Method) -> Saved:
    """The mask and the scale that a contiguous `x` would get. Only a salient layer reads its values."""
    spec, layout, _ = method
    if x.numel() == 0:
        mask, scale, _ = _storage(x.shape, x.dtype, method).allocate(x)
        return Saved(mask.zero_(), scale.fill_(1), None)
    read = x.contiguous() if spec.salient else torch.empty(x.shape, dtype=x.dtype, device="meta")
    storage, geometry, launch = _prepare(backend, spec, layout, placement_of(read, read))
    mask, scale, _ = saved = storage.allocate(x)
    read = read if spec.salient else scale  # which then only says what device this is on
    launch(Operands(read, read, mask, scale, key=draw.key, seed_rate=geometry.seed_rate(draw.chance())))
    return saved


@lru_cache(maxsize=4096)
def _prepare(backend: Backend, spec: Spec, layout: Layout, placement: Placement) -> Prepared:
    x, _ = stand_ins(placement)
    storage = storage_for(x, layout, spec, padded=False)
    geometry = geometry_for(spec, tuple(layout._planes(x).shape[2:]), layout._is_sequence)
    job = UnplacedJob(storage.masks, storage.scales, False, geometry)
    entry = backend.draw_rows if spec.causal else backend.draw_mask
    return Prepared(storage, geometry, fit(entry, job, layout, placement))


def _storage(shape: Sequence[int], dtype: torch.dtype, method: Method) -> Storage:
    return storage_for(
        torch.empty(shape, dtype=dtype, device="meta"), method.layout, method.spec, padded=False
    )


def _real(
    x: Tensor | None,
    shape: Sequence[int],
    dtype: torch.dtype,
    key: Tensor,
    p: float,
    live_p: Tensor | None,
    **keywords: Any,
) -> tuple[Tensor, Tensor]:
    method = method_from(**keywords)
    x = key.new_empty((), dtype=dtype).expand(shape) if x is None else x
    mask, scale, _ = on_backend(method.backend, draw_mask, x, Draw(key, p, live_p), method)
    return mask, scale


def _fake(
    x: Tensor | None, shape: Sequence[int], dtype: torch.dtype, key: Tensor, *_: Any, **keywords: Any
) -> tuple[Tensor, Tensor]:
    mask, scale, _padding = _storage(shape, dtype, method_from(**keywords)).allocate(key)
    return mask, scale


operator = define(
    f"draw_mask(Tensor? x, SymInt[] shape, ScalarType dtype, {DRAW_SCHEMA}, {METHOD_SCHEMA})"
    " -> (Tensor mask, Tensor scale)",
    _real,
    _fake,
)
define_composite(f"drop_in_steps(Tensor x, {DRAW_SCHEMA}, {METHOD_SCHEMA}) -> Tensor", _in_steps)
