"""Replacements for the `dropblock` package's layers. All channels of a sample share one mask."""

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
    """A replacement for `dropblock.DropBlock2D`, for inputs of shape `(N, C, H, W)`.

    Described in Ghiasi et al. (2018), https://arxiv.org/abs/1810.12890.

    Args:
        drop_prob: the drop rate, also available as `p`. Each position is the center of a block with
            probability `drop_prob / block_size**2`.
        block_size: the side length of a block.

    Examples:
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
    """A replacement for `dropblock.DropBlock3D`, for inputs of shape `(N, C, D, H, W)`.

    Args:
        drop_prob: the drop rate, also available as `p`. Each position is the center of a block with
            probability `drop_prob / block_size**3`.
        block_size: the side length of a block.

    Examples:
        >>> y = sd.compat.dropblock.DropBlock3D(0.1, 3)(torch.randn(2, 8, 6, 14, 14))
    """

    _map_axes = 3


class LinearScheduler(nn.Module):
    """A replacement for `dropblock.LinearScheduler`, which wraps a layer and changes its rate linearly.

    `drop_values` holds `nr_steps` evenly spaced rates, including both ends. The current index, `i`, is not
    saved in the `state_dict`. For a schedule that can be saved, use `structdrop.LinearSchedule`.

    Args:
        dropblock: the layer to wrap.
        start_value: the first rate.
        stop_value: the last rate.
        nr_steps: the number of rates.

    Examples:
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
        """Set the layer's rate to the next entry of `drop_values`, if there is one."""
        if self.i < len(self.drop_values):
            setattr(self.dropblock, rate_name(self.dropblock), self.drop_values[self.i])
        self.i += 1
