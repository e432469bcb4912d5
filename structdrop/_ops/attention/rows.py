"""ProbDropBlock's causal form on one piece of the probabilities."""

import torch
from torch import Tensor

from ..._backends.attention import Piece, SalientDraw
from ..._backends.interface import Backend
from ..._backends.reference import causal as reference
from ..._core.frames import frame_for
from ..._core.layouts import AttentionMap
from ..._core.masks import WORD
from .. import causal
from ..placement import placement_of

_LAYOUT = AttentionMap()


def with_rows_before(piece: Piece, salient: SalientDraw) -> Piece:
    """The piece, and the earlier rows whose blocks reach into it."""
    reach, _ = salient.geometry.reaches
    return piece._replace(rows=slice(max(piece.rows.start - reach.after, 0), piece.rows.stop))


def drop(
    backend: Backend, probabilities: Tensor, salient: SalientDraw, piece: Piece
) -> tuple[Tensor, Tensor, Tensor]:
    """The piece's weights, mask and scale. Blocks that begin before its first row are missing from them."""
    job, geometry, operands = salient
    samples, heads, rows, keys = probabilities.shape
    weights = torch.empty_like(probabilities)
    mask = weights.new_empty(samples, heads, rows, -(-keys // WORD), dtype=torch.int32)
    scale = weights.new_empty(samples, heads, rows)
    real = None if operands.real is None else operands.real[piece.samples].clone()
    operands = operands._replace(
        x=probabilities,
        y=weights,
        mask=mask.flatten(1, 2),
        scale=scale.flatten(1),
        real=real,
        first_plane=piece.first_plane(job.frame.channels),
    )
    if rows == geometry.map[0]:
        placement = placement_of(probabilities, weights)
        _, _, launch = causal.prepare(backend, geometry.spec, _LAYOUT, placement, real is not None)
        if real is not None:
            padding = mask.new_empty(samples, 1, mask.shape[3])
            causal.pack_padding(backend, real, padding)
            operands = operands._replace(padding=padding)
        launch(operands)
    else:  # a backend's kernels take only whole planes
        frame = frame_for(_LAYOUT, probabilities, weights)
        assert frame is not None
        band = job._replace(frame=frame, geometry=geometry._replace(map=(rows, keys)))
        reference.drop_rows(band, operands, piece.rows.start)
    return weights, mask, scale
