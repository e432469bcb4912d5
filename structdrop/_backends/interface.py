"""What every backend offers."""

from typing import Protocol

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from .._plan import Plan, plan_for
from .._spec import DROPOUT, Rate


class Unavailable(Exception):
    """A backend cannot run here. The message gives the cause and the cure."""


class Backend(Protocol):
    """`x` and `y` are `(N, C, size)` views, not empty, both planar or both interleaved, and maybe the same.

    `scale` is contiguous. `mask` is dense, and in the same order as `x`. Both broadcast over N and C,
    and mean the same on every backend. `rate` is the seed rate.
    """

    def drop(
        self, x: Tensor, y: Tensor, mask: Tensor, scale: Tensor, key: Tensor, rate: Rate, plan: Plan
    ) -> None:
        """Fill `mask` and `scale`, and then `y` as `apply_mask` would."""

    def apply_mask(self, x: Tensor, y: Tensor, mask: Tensor, scale: Tensor) -> None:
        """`y` is 0 where `mask` is set, and `x * scale` elsewhere."""


def try_a_launch(backend: Backend, device: torch.device, cure: str) -> None:
    """A GPU backend can import and yet not run. Find that out while the next one can still take over."""
    try:
        # The first call may come from within a transform or a tracer, whose tensors have no memory.
        with torch._C._DisableFuncTorch(), _disable_current_modes():
            x = torch.zeros(1, 1, 32, dtype=torch.float32, device=device)
            mask, scale = x.new_empty(1, 1, 1, dtype=torch.int32), x.new_empty(1, 1)
            backend.drop(x, x, mask, scale, x.new_zeros((), dtype=torch.int64), 0.5, plan_for(DROPOUT, (32,)))
    except Exception as error:  # compilers and drivers fail in many ways
        raise Unavailable(f"a first launch failed ({error!r}). {cure}") from error
