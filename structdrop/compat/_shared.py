"""What the three libraries' layers have in common."""

import math

from torch import Tensor

from .._modules import Layer
from .._spec import check_count, check_input, is_number

LAYOUTS = {2: "NCHW", 3: "NCDHW"}


class DropProbLayer(Layer):
    """A layer whose `p` also goes by the name `drop_prob`."""

    @property
    def drop_prob(self) -> float:
        return self.p

    @drop_prob.setter
    def drop_prob(self, value: float) -> None:
        self.p = value


def layout_of(x: Tensor, map_axes: int) -> str:
    check_input(x)
    layout = LAYOUTS[map_axes]
    if x.dim() != len(layout):
        raise ValueError(f"the input has shape {tuple(x.shape)}; pass ({', '.join(layout)})")
    return layout


def check_side(block_size: int) -> int:
    return check_count("block_size", block_size, 1)


def check_amount(name: str, value: float) -> float:
    if not is_number(value):
        raise TypeError(f"{name}={value!r} is not a number; pass a float, 0 or more")
    if not 0 <= value < math.inf:
        raise ValueError(f"{name}={value!r} is out of range; pass a finite float, 0 or more")
    return float(value)
