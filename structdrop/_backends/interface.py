"""What every backend offers."""

from typing import Protocol

from torch import Tensor

from .._plan import Plan
from .._spec import Rate


class Unavailable(Exception):
    """A backend cannot run here. The message gives the cause and the cure."""


class Backend(Protocol):
    """`x` and `y` are `(N, C, size)` views, not empty, both planar or both interleaved, and maybe the same.

    `scale` is contiguous. `mask` is dense, and in the same order as `x`. Both broadcast over N and C,
    and mean the same on every backend. `rate` is the seed rate.
    """

    def drop(self, x: Tensor, y: Tensor, mask: Tensor, scale: Tensor, key: Tensor, rate: Rate, plan: Plan) -> None:
        """Fill `mask` and `scale`, and then `y` as `apply_mask` would."""

    def apply_mask(self, x: Tensor, y: Tensor, mask: Tensor, scale: Tensor) -> None:
        """`y` is 0 where `mask` is set, and `x * scale` elsewhere."""
