"""Measures what a layer does to attention's probabilities, a piece at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..._backends import on_backend
from ..._backends.attention import Inputs
from ..._core.spec import is_visible
from ..blocks import Request
from ..draw import new_draw
from . import chunked, launch, steps
from .entry import with_real_tokens


def rehearse(inputs: Inputs, request: Request) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
    """For each piece of the call that is about to be made: its probabilities, what the layer makes of them,
    which are dropped, and which are neither padding nor hidden.
    """
    if 0 in inputs.shape or inputs.value.numel() == 0:
        return
    inputs = with_real_tokens(inputs)
    query = inputs.query
    with torch.random.fork_rng([] if query.is_cpu else [query.device], device_type=query.device.type):
        results = on_backend(
            None, launch.forward, query, inputs, new_draw(query, request.settings), request.spec
        )
    for piece in chunked.pieces_of(inputs, whole_planes=False):
        part = chunked.part_of(inputs, piece)
        with launch.without_autocast(query):
            probabilities = chunked.probabilities_of(part, results, piece)
        _, _, rows, keys = probabilities.shape
        dropped, scale = steps.unpacked(chunked.with_mask_of(piece, results, keys), rows, keys)
        real = is_visible(probabilities)
        if part.real is not None:
            real &= part.real[:, None, piece.rows, None] & part.real[:, None, None, :]
        weights = probabilities.masked_fill(dropped, 0) * scale
        yield probabilities, weights, dropped & real, real
