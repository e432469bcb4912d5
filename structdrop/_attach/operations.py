"""Sorts torch's functions and a tensor's methods by name, to tell where a residual branch ends.

Between a branch's site and its add there may be scales, gates and reshapes: all that `ALTERS` does not match.
"""

import re
from collections.abc import Iterator
from typing import Any, TypeVar

_Found = TypeVar("_Found")


def _named(pattern: str) -> re.Pattern[str]:
    """With the forms that work in place, and Python's operators."""
    return re.compile(rf"_*[ri]?({pattern})_*")


_WEIGHTS = r"(bi)?linear|conv(_transpose)?[123]d|(add|b|badd)?mm|matmul|\w*attention\w*|lstm|gru|rnn_\w+"
_GATES = r"\w*sigmoid|\w*softmax|topk"
_NONLINEAR = r"\w*(elu6?|glu|silu|mish|swish|tanh|softplus)|exp|sin|cos|pow|square|abs|clamp"

ADDS = _named("add|sub|addcmul|lerp|index_add|scatter_add")
WEIGHS = _named(_WEIGHTS)
GATES = _named(_GATES)
NONLINEAR = _named(_NONLINEAR)
ALTERS = _named(rf"{_WEIGHTS}|einsum|\w*norm(alize)?|{_GATES}|{_NONLINEAR}")
SCALES = _named("mul|truediv|div|neg|getitem|to|type(_as)?|float|contiguous|clone")
RESHAPES = _named(
    r"(view|reshape)(_as)?|(un)?flatten|(un)?squeeze|transpose|permute|movedim|mT|roll|rearrange"
)


def within(value: Any, kind: type[_Found]) -> Iterator[_Found]:
    """The objects of that kind in nested tuples, lists and dicts."""
    if isinstance(value, kind):
        yield value
    elif isinstance(value, (tuple, list, dict)):
        for each in value.values() if isinstance(value, dict) else value:
            yield from within(each, kind)
