"""A block layer's settings once they are checked: as operators take them, and as a backend is given them."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from torch import Tensor

from .._backends.interface import Backend, Epilogue, Launch, LayerInput
from .._core.geometry import Geometry, geometry_for
from .._core.layouts import Layout, layout_from
from .._core.masks import Storage, storage_for
from .._core.spec import Spec
from . import fusible_mask, mask
from .placement import Placement, UnplacedJob, fit, stand_ins

# How operators take a `Method`: by name, with the spec's fields spread out. Programs that were exported
# without the last two get their defaults. Attention has a `causal` of its own, hence `causal_form`.
METHOD_SCHEMA = (
    "*, str? backend, str layout, SymInt[] numbers, bool salient, SymInt[] block, str share, bool fraction, "
    "str rescale, bool leans_back, bool stays_inside, bool causal_form=False, float? max_saliency=None"
)


class Method(NamedTuple):
    spec: Spec
    layout: Layout
    backend: str | None  # None for whichever is in use when it runs

    def as_keywords(self) -> dict[str, Any]:
        layout, numbers = self.layout._for_operators()
        spec = self.spec._asdict()
        spec["causal_form"] = spec.pop("causal")
        if spec["max_saliency"] == math.inf:
            spec["max_saliency"] = None
        return {"backend": self.backend, "layout": layout, "numbers": numbers, **spec}

    @property
    def mask_layout(self) -> Layout:
        """The layout in which backward applies the mask."""
        return self.layout._for_causal_masks() if self.spec.causal else self.layout


def method_from(
    *,
    backend: str | None,
    layout: str,
    numbers: Sequence[int],
    block: Sequence[int],
    causal_form: bool = False,
    max_saliency: float | None = None,
    **others: Any,
) -> Method:
    spec = Spec(block=tuple(block), causal=causal_form, max_saliency=max_saliency or math.inf, **others)
    return Method(spec, layout_from(layout, numbers), backend)


def setup_operator(
    ctx: Any, inputs: tuple[Any, ...], keyword_only_inputs: dict[str, Any], output: tuple[Tensor, ...]
) -> None:
    """For an operator that takes a method, and returns its output and a `Saved`."""
    _, *saved = output
    ctx.mark_non_differentiable(*saved)
    ctx.save_for_backward(*saved)
    method = method_from(**keyword_only_inputs)
    layout, numbers = method.mask_layout._for_operators()
    ctx.keywords = {"backend": method.backend, "layout": layout, "numbers": numbers}


def operator_gradient(
    ctx: Any, dy: Tensor, ends_a_block: bool = False, saved: Sequence[Tensor] = ()
) -> Tensor:
    """The derivative of such an operator, in a form that Inductor can fuse wherever that pays."""
    saved = saved or ctx.saved_tensors
    if not fusible_mask.is_worthwhile(dy, ends_a_block):
        return mask.operator(dy, *saved, **ctx.keywords)
    layout = layout_from(ctx.keywords["layout"], ctx.keywords["numbers"])
    return fusible_mask.apply_mask(dy, mask.from_outputs(*saved), layout)


class Prepared(NamedTuple):
    """All that depends only on a call's method and placement."""

    storage: Storage
    geometry: Geometry
    launch: Launch


@lru_cache(maxsize=4096)
def prepare(
    backend: Backend,
    spec: Spec,
    layout: Layout,
    placement: Placement,
    padded: bool,
    source: LayerInput,
    epilogue: Epilogue = None,
) -> Prepared:
    """For an input that is not empty."""
    _, y = stand_ins(placement)
    storage = storage_for(y, layout, spec, padded, gated=source != "x")
    _, _, *map = layout._planes(y).shape
    geometry = geometry_for(spec, tuple(map), layout._is_sequence)
    job = UnplacedJob(storage.masks, storage.scales, padded, geometry, source, epilogue)
    entry = backend.drop_add_relu if epilogue else backend.drop if source == "x" else backend.add_relu
    return Prepared(storage, geometry, fit(entry, job, layout, placement))
