"""Runs attention on a backend: on its own kernels where they serve, or else in pieces."""

import math
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..._backends.attention import (
    Gradients,
    HasAttention,
    Inputs,
    Results,
    SalientDraw,
    kernels_for,
    new_tokens,
)
from ..._backends.interface import Backend, Job, Launch, Operands
from ..._core.frames import Frame, Strides
from ..._core.geometry import Geometry, geometry_for
from ..._core.layouts import ELEMENTS, AttentionMap
from ..._core.masks import WORD, Storage, pack, storage_for, unpack
from ..._core.spec import DROPOUT, Spec, wide_dtype
from ..draw import Draw
from ..padding import find_padding
from . import chunked
from .arguments import is_autocasting

_LAYOUT = AttentionMap()


def forward(backend: Backend, query: Tensor, inputs: Inputs, draw: Draw, spec: Spec) -> Results:
    if 0 in inputs.shape or inputs.value.numel() == 0:
        return Results(*(each.zero_() for each in empty_results(inputs, spec)))
    padded = _counts_padding(inputs, spec)
    storage, geometry, job, draw_mask = _prepare(backend, spec, inputs.shape, wide_dtype(query.dtype), padded)
    _, _, mask, scale = results = _new_results(inputs, spec, storage)

    # There are no probabilities to be `x` and `y`, which then only say what device this is on.
    operands = Operands(x=scale, y=scale, mask=mask, scale=scale, key=draw.key)
    if padded and inputs.real is not None:
        padding = mask.new_empty(len(query), 1, mask.shape[2])
        found = find_padding(backend, inputs.real, padding, draw.chance(), _LAYOUT, geometry)
        operands = operands._replace(padding=padding, seed_rate=found.seed_rates, counts=found.counts)
    else:
        operands = operands._replace(
            seed_rate=geometry.seed_rate(draw.chance()), real=inputs.real if spec.causal else None
        )

    salient = None
    if draw_mask is None:
        salient = SalientDraw(job, geometry, operands)
    else:
        draw_mask(operands)
    with without_autocast(query):
        kernels = kernels_for(backend, inputs, learns_mask=False, by_rows=results.by_rows)
        if kernels and (salient is None or kernels.can_draw(inputs, salient)):
            kernels.forward(inputs, results, salient)
        else:
            chunked.forward(backend, inputs, results, salient)
    return results


def backward(
    backend: Backend, d_out: Tensor, inputs: Inputs, results: Results, learns_mask: bool
) -> Gradients:
    if 0 in inputs.shape or d_out.numel() == 0:
        d_query, d_key, d_value, d_mask = empty_gradients(inputs, learns_mask)
        return Gradients(
            d_query.zero_(), d_key.zero_(), d_value.zero_(), None if d_mask is None else d_mask.zero_()
        )
    with without_autocast(d_out):
        if kernels := kernels_for(backend, inputs, learns_mask, results.by_rows):
            gradients = kernels.backward(inputs, results, d_out, learns_mask)
        else:
            gradients = chunked.backward(backend, inputs, results, d_out, learns_mask)
        return fitted(gradients, inputs)


def without_autocast(x: Tensor) -> AbstractContextManager[object]:
    return torch.autocast(x.device.type, enabled=False) if is_autocasting(x) else nullcontext()


def empty_results(inputs: Inputs, spec: Spec) -> Results:
    """With the shapes, dtypes and strides that `forward` gives."""
    probabilities = inputs.query.new_empty(()).expand(inputs.shape)
    storage = storage_for(probabilities, _LAYOUT, spec, _counts_padding(inputs, spec))
    return _new_results(inputs, spec, storage)


def _new_results(inputs: Inputs, spec: Spec, storage: Storage) -> Results:
    query = inputs.query
    samples, heads, queries, _ = inputs.shape
    rows = (samples, heads, queries)
    *masks, words = storage.mask_shape
    wide = wide_dtype(query.dtype)
    return Results(
        out=new_tokens(query, (*rows, inputs.value.shape[3])),
        log_sums=query.new_empty(samples, heads, 1 if inputs.attn_mask is None else 2, queries, dtype=wide),
        mask=query.new_empty(*(rows if spec.causal else masks), words, dtype=torch.int32),
        scale=query.new_empty(rows if spec.causal else storage.scales, dtype=wide),
    )


def empty_gradients(inputs: Inputs, learns_mask: bool) -> Gradients:
    """With the shapes, dtypes and strides that `backward` gives."""
    query, key, value = (new_tokens(each, each.shape) for each in (inputs.query, inputs.key, inputs.value))
    attn_mask = inputs.attn_mask if learns_mask else None
    return Gradients(query, key, value, None if attn_mask is None else attn_mask.new_empty(attn_mask.shape))


def fitted(gradients: Gradients, inputs: Inputs) -> Gradients:
    """In the inputs' dtypes, and summed over the heads that share a key."""
    d_query, d_key, d_value, d_mask = gradients
    if inputs.group > 1:
        groups = (inputs.key.shape[1], inputs.group)
        d_key, d_value = (
            each.transpose(1, 2).unflatten(2, groups).sum(3).transpose(1, 2) for each in (d_key, d_value)
        )
    if d_mask is not None and inputs.attn_mask is not None:
        d_mask = d_mask.to(inputs.attn_mask.dtype)
    dtype = inputs.query.dtype
    if {d_query.dtype, d_key.dtype, d_value.dtype} != {dtype}:
        d_query, d_key, d_value = d_query.to(dtype), d_key.to(dtype), d_value.to(dtype)
    return Gradients(d_query, d_key, d_value, d_mask)


def _counts_padding(inputs: Inputs, spec: Spec) -> bool:
    """Whether the seed rate depends on the padding. Dropout's and the per-token form's do not."""
    return inputs.real is not None and spec != DROPOUT and not spec.causal


class _Prepared(NamedTuple):
    storage: Storage
    geometry: Geometry
    job: Job  # of drawing the mask, as if the probabilities were there
    draw_mask: Launch | None  # of a uniform layer, which does not read them


@lru_cache(maxsize=4096)
def _prepare(
    backend: Backend, spec: Spec, shape: tuple[int, int, int, int], dtype: torch.dtype, padded: bool
) -> _Prepared:
    samples, heads, queries, keys = shape
    probabilities = torch.empty(shape, device="meta")
    storage = storage_for(probabilities, _LAYOUT, spec, padded)
    geometry = geometry_for(spec, (queries, keys), sequence=True, attention=spec.causal)
    strides = Strides(sample=heads * queries * keys, channel=queries * keys, step=1)
    frame = Frame(
        samples, heads, queries * keys, interleaved=False, row=0, sequence=True, x=strides, y=strides
    )
    job = Job(frame, dtype, True, storage.masks, storage.scales, padded, geometry)
    if spec.salient:
        return _Prepared(storage, geometry, job, None)
    if spec == DROPOUT and ELEMENTS._planes(probabilities).dim() != probabilities.dim():
        whole = _prepare(backend, spec, (1, 1, 1, max(math.prod(shape), WORD)), dtype, padded)
        return _Prepared(storage, geometry, job, partial(_as_one_plane, whole, shape))
    own = (
        backend.draw_attention_blocks(job) if spec != DROPOUT and isinstance(backend, HasAttention) else None
    )
    return _Prepared(storage, geometry, job, own or backend.draw_mask(job))


def _as_one_plane(whole: _Prepared, shape: tuple[int, ...], operands: Operands) -> None:
    """Dropout draws for a tensor of tiny planes as if it were one plane."""
    assert whole.draw_mask is not None
    mask = operands.mask.new_empty(whole.storage.mask_shape)
    whole.draw_mask(operands._replace(mask=mask))
    operands.mask.copy_(pack(unpack(mask, math.prod(shape)).reshape(*shape[:2], -1)))
