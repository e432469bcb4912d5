"""Drops blocks, or single elements: the operation behind every layer but Attention Dropout."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._backends.interface import Backend, Operands
from .._core.checks import check_flag, check_input, check_tensor
from .._core.layouts import (
    ELEMENTS,
    SIGNALS,
    Layout,
    LayoutOption,
    Tokens,
    check_attention_mask,
    check_layout,
    resolve_layout,
)
from .._core.masks import Saved, storage_for
from .._core.spec import NOT_A_SEQUENCE, SeedRate, Spec
from .._core.torch_internals import base_of, is_dtensor
from . import causal, fusible_drop
from .draw import Draw, DrawSettings, new_draw
from .masking import MaskingOperation
from .method import Method, prepare
from .padding import find_padding
from .placement import placement_of


class Request(NamedTuple):
    """What a function or a module asks for."""

    spec: Spec
    layout: LayoutOption
    settings: DrawSettings
    training: bool
    inplace: bool


def drop_blocks(x: Tensor, request: Request, attention_mask: Tensor | None = None) -> Tensor:
    spec, option, settings, training, inplace = request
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
    if settings.is_off():
        return x
    if type(x) is not Tensor and is_dtensor(x):
        return _drop_shards(x, request, layout, attention_mask)
    if inplace and not is_compiling():
        _check_writable(x)
    # A running mean reads the elements before a tile, which in place another tile may have overwritten.
    overwrites = inplace and not (spec.causal and layout is SIGNALS)
    batch = x
    if x.dim() != 3 and isinstance(layout, Tokens):  # operations take exactly one axis of samples
        batch = x.reshape(math.prod(x.shape[:-2]), *x.shape[-2:])
        attention_mask = None if attention_mask is None else attention_mask.reshape(batch.shape[:2])
    if is_compiling() and attention_mask is None and fusible_drop.is_worthwhile(batch, layout):
        y = fusible_drop.drop(batch, new_draw(x, settings), spec, layout)
    else:
        y = _operation.run(batch, attention_mask, new_draw(x, settings), spec, layout, overwrites)
    if y is batch and y.data_ptr() == x.data_ptr():
        return x
    y = y if batch is x else y.view(x.shape)
    return x.copy_(y) if inplace else y


def _drop_shards(x: Tensor, request: Request, layout: Layout, attention_mask: Tensor | None) -> Tensor:
    from .shards import Shards

    shards = Shards(x, independent_axes(request.spec, layout, x.dim()))
    local = shards.local(x)
    real = shards.local_padding(attention_mask, range(x.dim() - 1 if isinstance(layout, Tokens) else 1))
    own = request._replace(settings=shards.local_settings(request.settings, local), inplace=False)
    y = shards.output(drop_blocks(local, own, real), x.shape)
    return x.copy_(y) if request.inplace else y


def independent_axes(spec: Spec, layout: Layout, dims: int) -> list[int]:
    """The axes on which an input may be cut, since no mask or scale in one part needs another part."""
    if layout is ELEMENTS:
        return list(range(dims))
    if spec.share == "batch" or (spec.rescale == "batch" and not spec.causal):
        return []
    if isinstance(layout, Tokens):
        return list(range(dims - 1 if spec.causal else dims - 2))
    channels = layout._channel_axis()
    return [0] if channels is None or spec.share == "channels" else [0, channels]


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


def _allocate(y: Tensor, attention_mask: Tensor | None, method: Method) -> Saved:
    return storage_for(y, method.layout, method.spec, attention_mask is not None).allocate(y)


def drop_into(
    backend: Backend, x: Tensor, y: Tensor, attention_mask: Tensor | None, draw: Draw, method: Method
) -> Saved:
    """Write the layer's output to `y`, which is `x` or new."""
    spec, layout, _ = method
    padded = attention_mask is not None
    if x.numel() == 0:
        mask, scale, padding = _allocate(y, attention_mask, method)
        return Saved(mask.zero_(), scale.fill_(1), padding)
    if spec.causal:
        return causal.drop_into(backend, x, y, attention_mask, draw, method)
    storage, geometry, launch = prepare(backend, spec, layout, placement_of(x, y), padded, "x")
    mask, scale, padding = saved = storage.allocate(y)
    seed_rate: SeedRate
    if attention_mask is None or padding is None:
        seed_rate, counts = geometry.seed_rate(draw.chance()), None
    else:
        found = find_padding(backend, attention_mask, padding, draw.chance(), layout, geometry)
        seed_rate, counts = found.seed_rates, found.counts
    launch(Operands(x, y, mask, scale, padding, draw.key, seed_rate, counts))
    return saved


_operation = MaskingOperation("drop_blocks", "attention_mask", drop_into, _allocate)
operator = _operation.operator
