"""The way to the kernels of ProbDropBlock's causal forms, in which nothing is summed over a plane."""

from functools import lru_cache, partial

import torch
from torch import Tensor

from .._backends.interface import Backend, Launch, Operands
from .._core.frames import frame_for
from .._core.geometry import Geometry, geometry_for
from .._core.layouts import SIGNALS, Layout, real_tokens
from .._core.masks import Saved, storage_for
from .._core.spec import DROPOUT, Chance, Spec
from .draw import Draw
from .method import Method, Prepared
from .padding import find_padding
from .placement import Placement, UnplacedJob, fit, placement_of, stand_ins

# Below this chance of being kept, a signal is not rescaled, since the scale could overflow.
_LEAST_KEPT = 1e-30


def drop_into(
    backend: Backend, x: Tensor, y: Tensor, attention_mask: Tensor | None, draw: Draw, method: Method
) -> Saved:
    """Write the layer's output to `y`, which is not empty. It may be `x`, except on signals."""
    spec, layout, _ = method
    storage, geometry, launch = prepare(backend, spec, layout, placement_of(x, y), attention_mask is not None)
    mask, scale, padding = saved = storage.allocate(y)
    real = None if attention_mask is None else real_tokens(attention_mask)
    if real is not None and padding is not None:
        pack_padding(backend, real, padding)
    seed_rate = geometry.seed_rate(draw.chance())
    if layout is SIGNALS:
        scale.fill_(_signal_scale(seed_rate, spec))
    launch(Operands(x, y, mask, scale, padding, draw.key, seed_rate, real=real))
    return saved


def pack_padding(backend: Backend, real: Tensor, padding: Tensor) -> None:
    """Set a bit of `padding` for each token that is not real."""
    find_padding(backend, real, padding, 0.0, SIGNALS, _one_column(real.shape[1]))


@lru_cache(maxsize=4096)
def _one_column(tokens: int) -> Geometry:
    return geometry_for(DROPOUT, (tokens, 1), sequence=True)


def _signal_scale(seed_rate: Chance, spec: Spec) -> Chance:
    """One over the chance that no seed's block reaches an element."""
    if spec.rescale == "none":
        return 1.0
    kept = (1 - seed_rate) ** spec.block[0]
    if isinstance(kept, Tensor):
        return 1 / kept.where(kept > _LEAST_KEPT, 1)
    return 1 / kept if kept > _LEAST_KEPT else 1.0


@lru_cache(maxsize=4096)
def prepare(backend: Backend, spec: Spec, layout: Layout, placement: Placement, padded: bool) -> Prepared:
    x, y = stand_ins(placement)
    storage = storage_for(y, layout, spec, padded)
    _, _, *map = layout._planes(y).shape
    geometry = geometry_for(
        spec, tuple(map), sequence=True, attention=layout._pads_columns, signals=layout is SIGNALS
    )
    job = UnplacedJob(storage.masks, storage.scales, padded, geometry)
    if layout is not SIGNALS:
        return Prepared(storage, geometry, fit(backend.drop_rows, job, layout, placement))
    if frame_for(layout, x, y):
        return Prepared(storage, geometry, fit(backend.drop_signals, job, layout, placement))
    # `fit` would run the kernel in place on a copy, which this one cannot do.
    dense = y.new_empty(y.shape)
    launch = fit(backend.drop_signals, job, layout, placement_of(dense, dense))
    return Prepared(storage, geometry, partial(_on_contiguous_copies, launch))


def _on_contiguous_copies(launch: Launch, operands: Operands) -> None:
    x, y = operands.x.clone(memory_format=torch.contiguous_format), operands.y
    dense = y if y.is_contiguous() else torch.empty_like(x)
    launch(operands._replace(x=x, y=dense))
    if dense is not y:
        y.copy_(dense)
