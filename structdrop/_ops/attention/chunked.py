"""Attention a piece at a time, on torch's products and any backend's block kernels.

It serves whatever a backend's own attention kernels do not take. All of it is in float32 or wider.
"""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from ..._backends.attention import (
    Gradients,
    Inputs,
    Piece,
    Results,
    SalientDraw,
    fill_scale,
    new_gradients,
    pieces,
)
from ..._backends.first_use import call_verified
from ..._backends.interface import Backend
from ..._core.layouts import AttentionMap
from ..._core.masks import WORD, Saved, count_bits
from ..._core.spec import wide_dtype
from ..mask import apply_mask
from ..method import prepare
from ..placement import placement_of
from . import rows
from .steps import scores_of

# The probabilities in a piece: on a CPU as many as stay in cache, and on a GPU enough to keep it busy.
_CPU_PIECE = 2**20
_GPU_PIECE = 2**25

_LAYOUT = AttentionMap()


def forward(backend: Backend, inputs: Inputs, results: Results, salient: SalientDraw | None) -> None:
    if salient is not None and results.by_rows:
        _forward_by_rows(backend, inputs, results, salient)
    else:
        _forward_by_planes(backend, inputs, results, salient)


def _forward_by_rows(backend: Backend, inputs: Inputs, results: Results, salient: SalientDraw) -> None:
    for piece in pieces_of(inputs, whole_planes=False):
        part = part_of(inputs, piece)
        weights = _softmax(part, results, piece)
        mask, scale = rows.drop(backend, weights, salient, piece)
        piece.rows_of(results.out).copy_(weights @ part.value)
        piece.rows_of(results.mask).copy_(mask)
        piece.rows_of(results.scale).copy_(scale)
        del weights  # before the next are made


def _forward_by_planes(
    backend: Backend, inputs: Inputs, results: Results, salient: SalientDraw | None
) -> None:
    out = torch.empty_like(results.out, dtype=results.scale.dtype)
    # ProbDropBlock's scale is known only once every piece is drawn, so it comes last.
    unscaled = results._replace(scale=results.scale.new_ones(1, 1))
    dropped = results.mask.new_zeros(inputs.shape[:2], dtype=torch.int64)
    for piece in pieces_of(inputs, whole_planes=salient is not None):
        part = part_of(inputs, piece)
        weights = _softmax(part, results, piece)
        if salient is None:
            weights = _masked(backend, weights, unscaled, piece)
        else:
            piece.planes_of(results.mask).copy_(_drop(backend, weights, salient, piece, inputs.shape[1]))
        piece.rows_of(out).copy_(weights @ part.value)
        del weights  # before more is allocated
        if salient is not None:
            piece.planes_of(dropped).copy_(count_bits(piece.planes_of(results.mask)))
    if salient is not None:
        fill_scale(salient.job, salient.operands, dropped)
    torch.mul(out, results.scale[:, :, None, None], out=results.out)


def backward(
    backend: Backend, inputs: Inputs, results: Results, d_out: Tensor, learns_mask: bool
) -> Gradients:
    wide = results.scale.dtype
    d_query, d_key, d_value, _ = new_gradients(inputs, wide)
    d_key.zero_()
    d_value.zero_()
    d_mask = None
    if learns_mask and inputs.attn_mask is not None:
        d_mask = inputs.attn_mask.new_zeros(inputs.attn_mask.shape, dtype=wide)
    for piece in pieces_of(inputs, whole_planes=False):
        part = part_of(inputs, piece)
        d_rows = piece.rows_of(d_out).to(wide)
        probabilities = probabilities_of(part, results, piece)
        piece.planes_of(d_value).add_(_masked(backend, probabilities, results, piece).mT @ d_rows)
        d_scores = _masked(backend, d_rows @ part.value.mT, results, piece).mul_(probabilities)
        d_scores.addcmul_(probabilities, d_scores.sum(3, keepdim=True), value=-1)
        piece.rows_of(d_query).copy_(d_scores @ part.key)
        piece.planes_of(d_key).add_(d_scores.mT @ part.query)
        if d_mask is not None:
            d_part = piece.rows_of(d_mask)
            d_part.add_(d_scores.sum_to_size(d_part.shape))
        del probabilities, d_scores  # before the next are made
    return Gradients(d_query.mul_(inputs.factor), d_key.mul_(inputs.factor), d_value, d_mask)


def pieces_of(inputs: Inputs, whole_planes: bool) -> Iterator[Piece]:
    return pieces(inputs.shape, _CPU_PIECE if inputs.query.is_cpu else _GPU_PIECE, whole_planes)


def part_of(inputs: Inputs, piece: Piece) -> Inputs:
    """The inputs of one piece, widened, with a key and a value for each of its heads."""
    wide = wide_dtype(inputs.query.dtype)
    heads: slice | Tensor = piece.heads
    if inputs.group > 1:
        heads = torch.arange(piece.heads.start, piece.heads.stop, device=inputs.key.device) // inputs.group
    return inputs._replace(
        query=piece.rows_of(inputs.query).to(wide),
        key=inputs.key[piece.samples, heads].to(wide),
        value=inputs.value[piece.samples, heads].to(wide),
        attn_mask=None if inputs.attn_mask is None else piece.rows_of(inputs.attn_mask),
        real=None if inputs.real is None else inputs.real[piece.samples],
    )


def probabilities_of(part: Inputs, results: Results, piece: Piece) -> Tensor:
    """Those of one piece, from what forward kept."""
    scores = scores_of(part, piece.rows.start)
    for term in piece.planes_of(results.log_sums).unbind(2):
        scores.sub_(term[:, :, piece.rows, None])
    return scores.exp_()


def with_mask_of(piece: Piece, results: Results, keys: int) -> Results:
    """`results`, with the mask and the scale cut down to those of one piece."""
    if results.by_rows:
        return results._replace(mask=piece.rows_of(results.mask), scale=piece.rows_of(results.scale))
    words = slice(piece.rows.start * keys // WORD, -(-piece.rows.stop * keys // WORD))
    mask = piece.planes_of(results.mask)[..., words]
    return results._replace(mask=mask, scale=piece.planes_of(results.scale))


def _softmax(part: Inputs, results: Results, piece: Piece) -> Tensor:
    """One piece's probabilities, with zeros where a query sees no key. It fills the piece's `log_sums`."""
    scores = scores_of(part, piece.rows.start)
    log_sums = piece.planes_of(results.log_sums)[..., piece.rows]
    peaks = scores.amax(3).clamp_(min=torch.finfo(scores.dtype).min)
    totals = scores.sub_(peaks[..., None]).exp_().sum(3)
    totals.masked_fill_(totals == 0, torch.inf)
    terms = torch.stack([peaks, totals.log()], 2)
    log_sums.copy_(terms.sum_to_size(log_sums.shape))
    return scores.div_(totals[..., None])


def _masked(backend: Backend, x: Tensor, results: Results, piece: Piece) -> Tensor:
    _, _, mask, scale = with_mask_of(piece, results, x.shape[3])
    # Copies, since kernels take a mask and a scale to be dense and aligned.
    mask, scale = (each.clone(memory_format=torch.contiguous_format) for each in (mask, scale))
    layout = _LAYOUT._for_causal_masks() if results.by_rows else _LAYOUT
    arguments = (backend, x, Saved(mask.flatten(1, -2), scale.flatten(1), None), layout)
    return call_verified(partial(apply_mask, *arguments), apply_mask, *arguments)


def _drop(backend: Backend, weights: Tensor, salient: SalientDraw, piece: Piece, heads: int) -> Tensor:
    """ProbDropBlock on whole planes, in place and with no scale. Returns their mask."""
    spec = salient.geometry.spec._replace(rescale="none")
    storage, _, launch = prepare(
        backend, spec, _LAYOUT, placement_of(weights, weights), salient.job.padded, "x"
    )
    mask = weights.new_empty(storage.mask_shape, dtype=torch.int32)
    operands = salient.operands._replace(
        x=weights, y=weights, mask=mask, scale=weights.new_empty(1, 1), first_plane=piece.first_plane(heads)
    )
    if salient.job.padded:
        names = ("padding", "counts", "seed_rate")  # each has a row for each sample
        operands = operands._replace(
            **{name: getattr(operands, name)[piece.samples].clone() for name in names}
        )
    rows.launch_as_layer(partial(launch, operands), backend, operands, spec)
    return mask
