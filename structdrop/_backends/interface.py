"""What every backend offers. No tensor that a backend is given is empty."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from .._frames import Frame
from .._plan import Plan, plan_for
from .._spec import DROPOUT, Rate

# What backward needs of a block layer: the mask, the scale, and the bits of the padding if there is any.
Kept = tuple[Tensor, Tensor, Tensor | None]


class Unavailable(Exception):
    """A backend cannot run here. The message gives the cause and the cure."""


class Padding(NamedTuple):
    bits: Tensor  # `(N, 1, words)`, packed as a mask is, and set where an element is padding
    counts: Tensor  # `(N,)`: the real elements in each plane of a sample


class Choice(NamedTuple):
    """What Attention Dropout chose. Both are `(N, T)`."""

    dropped: Tensor
    logits: Tensor  # minus a token's score, or minus infinity if it could not be dropped


class Backend(Protocol):
    """`x` and `y` may be the same. With a `frame`, that says where their elements are.

    `mask` is dense, and interleaved if the frame is. It and `scale` broadcast over N and C, and mean the
    same on every backend. All other tensors are contiguous, but that tokens need be so only along C.
    """

    def drop(
        self, frame: Frame, x: Tensor, y: Tensor, mask: Tensor, scale: Tensor, padding: Padding | None,
        key: Tensor, rate: Rate, plan: Plan,
    ) -> None:  # fmt: skip
        """Fill `mask` and `scale`, and then `y`. With padding, there is a seed rate for each sample."""

    def apply_mask(
        self, frame: Frame, x: Tensor, y: Tensor, mask: Tensor, scale: Tensor, padding: Tensor | None
    ) -> None:
        """`y` is 0 where `mask` is set, `x` where `padding` is, and `x * scale` elsewhere."""

    def find_padding(
        self, real: Tensor, square: bool, padding: Padding, rates: Tensor, p: Rate, plan: Plan
    ) -> None:
        """Fill `padding` and `rates`. `real`, `(N, T)`, marks a map's rows, and its columns if `square`."""

    def copy_tokens(
        self, x: Tensor, y: Tensor, dropped: Tensor | None, other: Tensor | None, dots: Tensor | None
    ) -> None:
        """Copy `(N, T, C)`, with zeros where `dropped`. `dots` gets each token's product with `other`'s."""

    def choose_tokens(
        self,
        y: Tensor,
        scores: Tensor,
        real: Tensor | None,
        prefix: int,
        key: Tensor,
        p: Rate,
        choice: Choice,
    ) -> None:
        """Fill `choice` from the `(N, T)` scores, and zero those tokens of `y`."""


def try_a_launch(backend: Backend, device: torch.device, cure: str) -> None:
    """A GPU backend can import and yet not run. Find that out while the next one can still take over."""
    frame, plan = Frame(1, 1, 32, False, 0, False, (0, 0, 1), (0, 0, 1)), plan_for(DROPOUT, (32,))
    try:
        # The first call may come from within a transform or a tracer, whose tensors have no memory.
        with torch._C._DisableFuncTorch(), _disable_current_modes():
            x = torch.zeros(1, 1, 32, dtype=torch.float32, device=device)
            mask, scale = x.new_empty(1, 1, 1, dtype=torch.int32), x.new_empty(1, 1)
            backend.drop(frame, x, x, mask, scale, None, x.new_zeros((), dtype=torch.int64), 0.5, plan)
    except Exception as error:  # compilers and drivers fail in many ways
        raise Unavailable(f"a first launch failed ({error!r}). {cure}") from error
