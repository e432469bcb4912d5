"""The registered operators, which make the engines visible to tracers and compilers.

All are pure: the key is an input. An operator that drew its own would be merged with its twin by
`torch.compile`, and would draw again under checkpointing.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import _engine, _token_engine
from ._backends import load_backend
from ._backends.interface import Kept
from ._layouts import Layout
from ._spec import Spec

_library = torch.library.Library("structdrop", "DEF")


def _define(schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    name = _library.define(schema)
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"structdrop::{name}", fake)
    return getattr(torch.ops.structdrop, name).default


def _method(
    layout: str, numbers: list[int], salient: bool, block: list[int], *rest: Any
) -> tuple[Layout, Spec]:
    return Layout(layout, tuple(numbers)), Spec(salient, tuple(block), *rest)


def as_outputs(kept: Kept) -> tuple[Tensor, Tensor, Tensor]:
    """An operator cannot return None, so no padding is an empty tensor."""
    mask, scale, padding = kept
    return mask, scale, mask.new_empty(0) if padding is None else padding


def _drop(
    x: Tensor, attention_mask: Tensor | None, key: Tensor, p: float, live_p: Tensor | None,
    backend: str | None, *method: Any,
) -> tuple[Tensor, ...]:  # fmt: skip
    y, kernels, rate = torch.empty_like(x), load_backend(x, backend), p if live_p is None else live_p
    return y, *as_outputs(_engine.drop(kernels, x, y, attention_mask, key, rate, *_method(*method)))


def _fake_drop(x: Tensor, attention_mask: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    y = torch.empty_like(x)
    return y, *as_outputs(_engine.storage_for(y, *_method(*rest[4:]), attention_mask is not None).allocate(y))


def _apply_mask(
    x: Tensor,
    mask: Tensor,
    scale: Tensor,
    padding: Tensor,
    backend: str | None,
    layout: str,
    numbers: list[int],
) -> Tensor:
    bits = padding if padding.numel() else None
    return _engine.apply_mask(load_backend(x, backend), x, mask, scale, bits, Layout(layout, tuple(numbers)))


def _drop_tokens(
    x: Tensor, weight: Tensor, attention_mask: Tensor | None, key: Tensor, p: float, live_p: Tensor | None,
    backend: str | None, prefix: int,
) -> tuple[Tensor, ...]:  # fmt: skip
    return _token_engine.drop(
        x, weight, attention_mask, key, p if live_p is None else live_p, backend, prefix
    )


# `live_p`, a 0-dim float64 tensor, stands in for `p` where a graph must follow a schedule.
_DRAW = "Tensor? attention_mask, Tensor key, float p, Tensor? live_p, str? backend"
_LAYOUT = "str layout, SymInt[] numbers"
_DROP = f"{_DRAW}, {_LAYOUT}, bool salient, int[] block, str share, str rate, str rescale, float gain"
_KEPT = "Tensor mask, Tensor scale, Tensor padding"

drop = _define(f"drop(Tensor x, {_DROP}) -> (Tensor y, {_KEPT})", _drop, _fake_drop)
apply_mask = _define(
    f"apply_mask(Tensor x, {_KEPT}, str? backend, {_LAYOUT}) -> Tensor",
    _apply_mask,
    lambda x, *_: torch.empty_like(x),
)
drop_tokens = _define(
    f"drop_tokens(Tensor x, Tensor weight, {_DRAW}, int prefix) -> (Tensor y, Tensor dropped, Tensor logits)",
    _drop_tokens,
    lambda x, *_: _token_engine.allocate(x),
)
mask_tokens = _define(
    "mask_tokens(Tensor x, Tensor dropped, Tensor? other, str? backend) -> (Tensor y, Tensor dots)",
    _token_engine.apply_mask,
    lambda x, *_: _token_engine.allocate(x)[::2],
)
