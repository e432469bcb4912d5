"""The registered operators, which make the engine visible to tracers and compilers.

Both are pure: the key is an input. An operator that drew its own would be merged with its twin by
`torch.compile`, and would draw again under checkpointing.
"""

from typing import Any

import torch
from torch import Tensor

from . import _engine
from ._spec import Spec

_library = torch.library.Library("structdrop", "DEF")

# `live_p`, a 0-dim float64 tensor, stands in for `p` where a graph must follow a schedule.
_DROP_ARGUMENTS = (
    "Tensor key, float p, Tensor? live_p, str? backend, str layout, "
    "bool salient, int[] block, str share, str rate, str rescale"
)
_library.define(f"drop(Tensor x, {_DROP_ARGUMENTS}) -> (Tensor y, Tensor mask, Tensor scale)")
_library.define(f"drop_(Tensor(a!) x, {_DROP_ARGUMENTS}) -> (Tensor mask, Tensor scale)")
_library.define("apply_mask(Tensor x, Tensor mask, Tensor scale, str? backend, str layout) -> Tensor")

drop = torch.ops.structdrop.drop.default
drop_ = torch.ops.structdrop.drop_.default
apply_mask = torch.ops.structdrop.apply_mask.default


def _spec(salient: bool, block: list[int], *options: str) -> Spec:
    return Spec(salient, tuple(block), *options)


def _drop_into(
    x: Tensor, y: Tensor, key: Tensor, p: float, live_p: Tensor | None, backend: str, layout: str, *spec: Any
) -> tuple[Tensor, Tensor]:
    return _engine.drop(x, y, key, p if live_p is None else live_p, backend, layout, _spec(*spec))


def _drop(x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    y = torch.empty_like(x)
    return y, *_drop_into(x, y, *arguments)


def _fake_drop_(
    x: Tensor, key: Tensor, p: float, live_p: Tensor | None, backend: str, layout: str, *spec: Any
) -> tuple[Tensor, Tensor]:
    return _engine.allocate(x, layout, _spec(*spec))


def _fake_drop(x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    y = torch.empty_like(x)
    return y, *_fake_drop_(y, *arguments)


_library.impl("drop", _drop, "CompositeExplicitAutograd")
_library.impl("drop_", lambda x, *arguments: _drop_into(x, x, *arguments), "CompositeExplicitAutograd")
_library.impl("apply_mask", _engine.apply_mask, "CompositeExplicitAutograd")

torch.library.register_fake(drop, _fake_drop)
torch.library.register_fake(drop_, _fake_drop_)
torch.library.register_fake(apply_mask, lambda x, *_: torch.empty_like(x))
