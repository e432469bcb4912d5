"""The `dropblock` package's layers: seeds anywhere, and one mask for each sample."""

from torch import Tensor, nn
from torch.fx import Proxy

from .._core.checks import check_p, check_tensor
from .._core.tracers import as_leaf
from .._layers.rates import rate_name
from .._training.schedule import check_steps
from ._rules import dropblock_rule
from ._shared import DropProbLayer, check_side, drop_by, map_of

__all__ = ["DropBlock2D", "DropBlock3D", "LinearScheduler"]


class DropBlock2D(DropProbLayer):
    """`dropblock.DropBlock2D`, for `(N, C, H, W)`. From Ghiasi et al. (2018), https://arxiv.org/abs/1810.12890.

    Args:
        drop_prob: the seed rate times a block's area. `p` is another name for it.
        block_size: the side of a block.

    Example:
        >>> y = sd.compat.dropblock.DropBlock2D(0.1, 3)(torch.randn(2, 8, 14, 14))
    """

    _options = ("drop_prob", "block_size")
    _map_axes = 2

    def __init__(self, drop_prob: float, block_size: int) -> None:
        super().__init__(drop_prob, inplace=False)
        self.block_size = check_side(block_size)

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(x, Proxy):
            return as_leaf(self, x)
        if not self.training:
            return check_tensor(x)
        rule = dropblock_rule(check_side(self.block_size), map_of(x, self._map_axes))
        return drop_by(rule, x, self._settings(x))


class DropBlock3D(DropBlock2D):
    """`dropblock.DropBlock3D`, for `(N, C, D, H, W)`.

    Args:
        drop_prob, block_size: as in `DropBlock2D`.

    Example:
        >>> y = sd.compat.dropblock.DropBlock3D(0.1, 3)(torch.randn(2, 8, 6, 14, 14))
    """

    _map_axes = 3


class LinearScheduler(nn.Module):
    """`dropblock.LinearScheduler`: runs a layer, whose rate each `step()` sets to the next of `drop_values`.

    Those are `nr_steps` evenly spaced rates, both ends included. Its place among them, `i`, is in no
    `state_dict`; `structdrop.LinearSchedule` is the one that can be saved.

    Args:
        dropblock: the layer.
        start_value, stop_value: the first rate and the last.
        nr_steps: how many rates there are.

    Example:
        >>> layer = sd.compat.dropblock.DropBlock2D(0.0, 3)
        >>> sd.compat.dropblock.LinearScheduler(layer, 0.0, 0.25, nr_steps=1000).step()
    """

    def __init__(
        self, dropblock: nn.Module, start_value: float, stop_value: float, nr_steps: int | float
    ) -> None:
        super().__init__()
        rate_name(dropblock)
        start, stop, steps = check_p(start_value), check_p(stop_value), check_steps("nr_steps", nr_steps)
        self.dropblock = dropblock
        self.i = 0
        self.drop_values = [start + i * ((stop - start) / max(steps - 1, 1)) for i in range(steps)]
        if steps > 1:
            self.drop_values[-1] = stop  # rounding could carry it past 0 or 1

    def forward(self, x: Tensor) -> Tensor:
        return self.dropblock(x)

    def step(self) -> None:
        if self.i < len(self.drop_values):
            setattr(self.dropblock, rate_name(self.dropblock), self.drop_values[self.i])
        self.i += 1
