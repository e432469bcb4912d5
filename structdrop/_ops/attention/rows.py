"""ProbDropBlock's per-token form on one piece of the probabilities."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..._backends.attention import Piece, SalientDraw
from ..._backends.first_use import call_verified
from ..._backends.interface import Backend, Operands
from ..._backends.reference import causal as reference
from ..._core.frames import frame_for
from ..._core.layouts import AttentionMap
from ..._core.masks import WORD
from ..._core.spec import Spec
from .. import causal
from ..blocks import drop_into
from ..draw import Draw
from ..method import Method
from ..placement import placement_of

_LAYOUT = AttentionMap()


def drop(
    backend: Backend, probabilities: Tensor, salient: SalientDraw, piece: Piece
) -> tuple[Tensor, Tensor]:
    """Drop the piece's probabilities in place. Returns their mask and scale."""
    job, geometry, operands = salient
    samples, heads, rows, keys = probabilities.shape
    mask = probabilities.new_empty(samples, heads, rows, -(-keys // WORD), dtype=torch.int32)
    scale = probabilities.new_empty(samples, heads, rows)
    real = None if operands.real is None else operands.real[piece.samples].clone()
    operands = operands._replace(
        x=probabilities,
        y=probabilities,
        mask=mask.flatten(1, 2),
        scale=scale.flatten(1),
        real=real,
        first_sample=piece.samples.start,
        first_plane=piece.first_plane(job.frame.channels),
    )
    if rows == geometry.map[0]:
        placement = placement_of(probabilities, probabilities)
        _, _, launch = causal.prepare(backend, geometry.spec, _LAYOUT, placement, real is not None)
        padding = None if real is None else mask.new_empty(samples, 1, mask.shape[3])

        def pack_and_launch() -> None:
            if real is not None and padding is not None:
                causal.pack_padding(backend, real, padding)
            launch(operands._replace(padding=padding))

        launch_as_layer(pack_and_launch, backend, operands, geometry.spec)
    else:  # a backend's kernels take only whole planes
        frame = frame_for(_LAYOUT, probabilities, probabilities)
        assert frame is not None
        band = job._replace(frame=frame, geometry=geometry._replace(map=(rows, keys)))
        reference.drop_rows(band, operands, piece.rows.start)
    return mask, scale


def launch_as_layer(launch: Callable[[], None], backend: Backend, operands: Operands, spec: Spec) -> None:
    """Its kernels are those of a layer on the same probabilities, and are verified as such."""
    x, key = operands.x, operands.key
    assert key is not None
    is_padded = operands.real is not None or operands.padding is not None
    real = x.new_empty(0, 0, dtype=torch.bool) if is_padded else None
    call_verified(launch, drop_into, backend, x, x, real, Draw(key, 0.0, None), Method(spec, _LAYOUT, None))
