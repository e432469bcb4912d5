"""The derivatives of `relu(layer(x) + residual)`, from the layer's saved mask and the ReLU's gate.

The residual's gradient is what passes the gate, and that of x is the same times the mask and the scale. So
each is an `apply_mask`, and where nothing needs to see the two steps, one kernel takes both.
"""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from .._backends import on_backend
from .._backends.interface import Backend, Job, Launch, Operands
from .._core.frames import frame_for
from .._core.layouts import Layout
from .._core.masks import Gated, Planes
from .mask import apply_mask_into, is_in_order, mask_again, needs_the_operator
from .placement import Placement, is_aligned, placement_of, stand_ins


def gradients(ctx: Any, dy: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """Those of x and of the residual. `mask.remember` has kept a `Gated`."""
    saved = Gated(*ctx.saved_tensors)
    if dy is None or needs_the_operator(dy):
        passed = mask_again(ctx, dy, saved.of_relu())
        return mask_again(ctx, passed, saved.of_layer()), passed
    dy = ctx.layout._viewable(dy)
    dx, passed = torch.empty_like(dy), torch.empty_like(dy)
    on_backend(ctx.backend, apply_gate_and_mask_into, dy, dx, passed, saved, ctx.layout)
    return dx, passed


def tangent(ctx: Any, dx: Tensor | None, d_residual: Tensor | None) -> Tensor | None:
    saved = Gated(*ctx.saved_tensors)
    dx = mask_again(ctx, dx, saved.of_layer())
    total = d_residual if dx is None else dx if d_residual is None else dx + d_residual
    return mask_again(ctx, total, saved.of_relu())


def apply_gate_and_mask_into(
    backend: Backend, x: Tensor, y: Tensor, passed: Tensor, saved: Gated, layout: Layout
) -> None:
    """`y` and `passed` are new, and have the same strides."""
    mask, scale, gate = saved
    bits = ((mask.shape, mask.stride()), (gate.shape, gate.stride()))
    if x.numel() > 0 and (launch := _prepare(backend, layout, placement_of(x, y, passed), bits, scale.shape)):
        launch(Operands(x, y, mask, scale.contiguous(), gate=gate, passed=passed))
    else:
        apply_mask_into(backend, x, passed, saved.of_relu(), layout)
        apply_mask_into(backend, passed, y, saved.of_layer(), layout)


@lru_cache(maxsize=4096)
def _prepare(
    backend: Backend,
    layout: Layout,
    placement: Placement,
    bits: tuple[tuple[torch.Size, tuple[int, ...]], ...],
    scale_shape: tuple[int, int],
) -> Launch | None:
    """None unless the backend has a kernel for the tensors as they lie. `bits` are shapes and strides."""
    x, y = stand_ins(placement)
    mask, gate = (torch.empty_strided(*each, device="meta") for each in bits)
    frame = frame_for(layout, x, y)
    if frame is None or not (is_in_order(mask, frame.interleaved) and is_in_order(gate, frame.interleaved)):
        return None
    masks, scales = Planes(*mask.shape[:2]), Planes(*scale_shape)
    return backend.apply_gate_and_mask(
        Job(frame, x.dtype, is_aligned(x), masks, scales, False, epilogue="gate")
    )
