"""The operator `structdrop::drop`, which programs exported with version 0.1.0 call. No new graph does.

Its `rate` may name a library, whose rules then apply. So it is defined here, above those rules.
"""

from typing import Any

from torch import Tensor

from .._core.layouts import layout_from
from .._core.spec import Rescale, Share, Spec
from .._ops import blocks
from .._ops.draw import Draw, with_gain
from .._ops.method import Method
from .._ops.registry import define_composite
from ..compat._rules import dropblock_rule, timm_rule, torchvision_rule
from ..compat._shared import map_of


def _drop(
    x: Tensor,
    attention_mask: Tensor | None,
    key: Tensor,
    p: float,
    live_p: Tensor | None,
    backend: str | None,
    layout: str,
    numbers: list[int],
    salient: bool,
    block: list[int],
    share: Share,
    rate: str,
    rescale: Rescale,
    gain: float,
) -> Any:
    draw = Draw(key, p, live_p)
    if rate in ("fraction", "seed"):
        spec = Spec(salient, tuple(block), share, rate == "fraction", rescale)
    else:
        (side,) = block
        map = map_of(x, x.dim() - 2)
        if rate == "torchvision":
            rule = torchvision_rule(side, map, rescale)
        elif rate == "timm":
            rule = timm_rule(side, map, share, rescale, gain)
        else:
            rule = dropblock_rule(side, map)
        spec, draw = rule.spec, with_gain(draw, rule.gain)
    method = Method(spec, layout_from(layout, numbers), backend)
    return blocks.operator(x, attention_mask, *draw, **method.as_keywords())


define_composite(
    "drop(Tensor x, Tensor? attention_mask, Tensor key, float p, Tensor? live_p, str? backend, str layout, "
    "SymInt[] numbers, bool salient, int[] block, str share, str rate, str rescale, float gain) "
    "-> (Tensor y, Tensor mask, Tensor scale, Tensor padding)",
    _drop,
)
