"""What the three libraries' layers have in common."""

import math

from torch import Tensor

from .._core.checks import check_block, check_count, check_input, is_number
from .._layers.modules import Layer
from .._ops.blocks import Request, drop_blocks
from .._ops.draw import DrawSettings
from ._rules import Rule

LAYOUTS = {2: "NCHW", 3: "NCDHW"}


class DropProbLayer(Layer):
    """A layer whose `p` also goes by the name `drop_prob`."""

    @property
    def drop_prob(self) -> float:
        return self.p

    @drop_prob.setter
    def drop_prob(self, value: float) -> None:
        self.p = value


def map_of(x: Tensor, map_axes: int) -> tuple[int, ...]:
    """The sides of the input's map. An empty one counts as 1, so that a block can be cut to it."""
    check_input(x)
    if x.dim() != 2 + map_axes:
        raise ValueError(f"the input has shape {tuple(x.shape)}; pass ({', '.join(LAYOUTS[map_axes])})")
    return tuple(max(length, 1) for length in x.shape[2:])


def check_side(block_size: int) -> int:
    (size,) = check_block(check_count("block_size", block_size, 1))
    return size


def check_amount(name: str, value: float) -> float:
    if not is_number(value):
        raise TypeError(f"{name}={value!r} is not a number; pass a float, 0 or more")
    if not 0 <= value < math.inf:
        raise ValueError(f"{name}={value!r} is out of range; pass a finite float, 0 or more")
    return float(value)


def drop_by(rule: Rule, x: Tensor, settings: DrawSettings, inplace: bool = False) -> Tensor:
    settings = DrawSettings(settings.p, settings.live_p, gain=rule.gain)
    return drop_blocks(x, Request(rule.spec, LAYOUTS[x.dim() - 2], settings, True, inplace))
