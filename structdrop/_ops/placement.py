"""Fits a backend's launch to tensors of any strides.

NCHW, channels_last, tokens, and their slices along N or C have a frame as they are. Anything else is copied
once, into the output if it can be, and worked on there. All this is decided once for each `Placement`.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, NewType

import torch
from torch import Tensor

from .._backends.interface import Epilogue, Job, Launch, LayerInput, Operands
from .._core.frames import frame_for, is_interleaved
from .._core.geometry import Geometry
from .._core.layouts import PLANES, Layout
from .._core.masks import Planes

ALIGNMENT = 16  # bytes: the widest access of a GPU's thread


# How an input and its output lie in memory. Every call makes one, only to look it up, so it is a bare tuple.
Placement = NewType("Placement", tuple[torch.Size, tuple[int, ...], tuple[int, ...], torch.dtype, bool])


def placement_of(x: Tensor, y: Tensor, residual: Tensor | None = None) -> Placement:
    addresses = x.data_ptr() | y.data_ptr() | (0 if residual is None else residual.data_ptr())
    return Placement((x.shape, x.stride(), y.stride(), x.dtype, addresses % ALIGNMENT == 0))


def stand_ins(placement: Placement) -> tuple[Tensor, Tensor]:
    """An input and an output with no memory, on which views can be worked out."""
    shape, x_strides, y_strides, dtype, aligned = placement
    x, y = (
        torch.empty_strided(shape, strides, dtype=dtype, device="meta") for strides in (x_strides, y_strides)
    )
    return x if aligned else x.as_strided(shape, x_strides, storage_offset=1), y


def is_aligned(stand_in: Tensor) -> bool:
    return bool(stand_in.storage_offset() * stand_in.itemsize % ALIGNMENT == 0)


class UnplacedJob(NamedTuple):
    """The fields of a `Job` that do not depend on how the tensors lie in memory."""

    masks: Planes
    scales: Planes
    padded: bool
    geometry: Geometry | None = None
    source: LayerInput = "x"
    epilogue: Epilogue = None


def fit(entry: Callable[[Job], Launch], job: UnplacedJob, layout: Layout, placement: Placement) -> Launch:
    """The launch of one of a backend's entries, with whatever copies the placement needs around it."""
    x, y = stand_ins(placement)
    if prefix := layout._prefix():
        return partial(_after_prefix, prefix, _fit(entry, job, layout, x[:, prefix:], y[:, prefix:]))
    return _fit(entry, job, layout, x, y)


def _fit(entry: Callable[[Job], Launch], job: UnplacedJob, layout: Layout, x: Tensor, y: Tensor) -> Launch:
    frame = frame_for(layout, x, y)
    if frame and (job.epilogue is None or frame.x == frame.y):
        aligned = is_aligned(x) and is_aligned(y)
        return entry(Job(frame=frame, dtype=x.dtype, aligned=aligned, **job._asdict()))
    # A copy adds the residual as it goes.
    job = job if job.source == "x" else job._replace(source="relu(x)")
    if job.epilogue is None and frame_for(layout, y, y):
        return partial(_within_output, _fit(entry, job, layout, y, y))
    interleaved = is_interleaved(layout._planes(y), layout)
    # A dense copy of a sequence keeps its layout, which may be by rows. Any other is a copy of the planes.
    view, inner = (PLANES, layout) if layout._is_sequence else (layout, PLANES)
    dense = new_dense(view._planes(y), interleaved)
    within = _within_a_copy if job.epilogue is None else _with_both_terms_copied
    return partial(within, view, interleaved, _fit(entry, job, inner, dense, dense))


def new_dense(like: Tensor, interleaved: bool) -> Tensor:
    if not interleaved:
        return like.new_empty(like.shape)
    return like.new_empty(like.movedim(1, -1).shape).movedim(-1, 1)


def _after_prefix(prefix: int, launch: Launch, operands: Operands) -> None:
    x, y = operands.x, operands.y
    if y is not x:
        y[:, :prefix] = x[:, :prefix]
    launch(operands._replace(x=x[:, prefix:], y=y[:, prefix:]))


def _within_output(launch: Launch, operands: Operands) -> None:
    _gather(operands, operands.y, PLANES)
    launch(operands._replace(x=operands.y, residual=None))


def _within_a_copy(view: Layout, interleaved: bool, launch: Launch, operands: Operands) -> None:
    y = view._planes(operands.y)
    dense = new_dense(y, interleaved)
    _gather(operands, dense, view)
    launch(operands._replace(x=dense, y=dense, residual=None))
    y.copy_(dense)


def _with_both_terms_copied(view: Layout, interleaved: bool, launch: Launch, operands: Operands) -> None:
    assert operands.residual is not None
    y = view._planes(operands.y)
    x, residual = (
        new_dense(y, interleaved).copy_(view._planes(each)) for each in (operands.x, operands.residual)
    )
    launch(operands._replace(x=x, y=x, residual=residual))
    y.copy_(x)


def _gather(operands: Operands, target: Tensor, view: Layout) -> None:
    target.copy_(view._planes(operands.x))
    if operands.residual is not None:
        target.add_(view._planes(operands.residual))
