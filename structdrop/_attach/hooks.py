"""The hooks that run the layers. They are objects, not closures, so that a model can be pickled."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .._layouts import TokenGrid
from .arguments import Args, Argument, Kwargs, may_attend
from .relay import Relay

LEAK = (
    "{layer} looks at every token, so it would leak later tokens to earlier ones in {where}, which is "
    "causal; use DropBlock, BatchDropBlock or Dropout"
)

# An argument of the site's own call, or a value from elsewhere in the model.
Source = Argument | Relay


@dataclass(eq=False)
class Site:
    """A forward hook that passes a module's output through a layer."""

    name: str
    path: str = ""  # from the module to the layer; a reference would not follow DataParallel's replicas
    padding: Source | None = None
    grid: Source | None = None
    on_grid: bool = False  # whether the layer reads tokens as a grid, which cannot hold padding
    batch_first: bool = True
    missing_axis: int | None = None  # which of N and T an output of two axes lacks

    def __call__(self, module: nn.Module, args: Args, kwargs: Kwargs, output: Any) -> Any:
        layer = module.get_submodule(self.path)
        several = type(output) in (tuple, list)
        x = output[0] if several else output
        if isinstance(x, torch.fx.Proxy):
            layer(x)  # which refuses, in either mode
        if not layer.training:
            return output
        if not isinstance(x, Tensor):
            raise TypeError(
                f"site {self.name!r} returns a {type(x).__name__}; "
                "name in after= a module that returns a tensor, or a tuple that begins with one"
            )
        padding, grid = _read(self.padding, args, kwargs, x), _read(self.grid, args, kwargs, x)
        if x.dim() == 2 and self.missing_axis == 1:
            x = self._drop(layer, x[:, None], None, grid)[:, 0]
        elif x.dim() == 2 and self.missing_axis == 0:
            x = self._drop(layer, x[None], None if padding is None else padding[None], grid)[0]
        elif self.batch_first:
            x = self._drop(layer, x, padding, grid)
        else:
            x = self._drop(layer, x.transpose(0, 1), padding, grid).transpose(0, 1)
        return type(output)([x, *output[1:]]) if several else x

    def _drop(self, layer: nn.Module, x: Tensor, padding: Tensor | None, grid: Any) -> Tensor:
        if padding is not None and not self.on_grid:
            return layer(x, padding.to(x.device).expand(x.shape[0], -1))
        if padding is not None and _can_look() and not padding.all():
            raise ValueError(
                f"site {self.name!r} got padding, which no grid holds; attach with layout=Tokens()"
            )
        if self.grid is None:
            return layer(x)
        if grid is None or x.dim() != 3 or x.shape[1] < grid[0] * grid[1]:
            raise ValueError(
                f"site {self.name!r} returns {tuple(x.shape)}, which does not fill the model's grid of "
                f"patches, {grid}; attach a layer that has a layout= of its own"
            )
        return layer(x, _layout=TokenGrid((grid[0], grid[1]), x.shape[1] - grid[0] * grid[1]))


@dataclass(eq=False)
class CausalGuard:
    """A forward pre-hook that refuses a causal call while the layer is on."""

    layer: nn.Module
    flag: Argument
    mask: Argument | None

    def __call__(self, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        if self.layer.training and (self.flag.read(args, kwargs) or self._hides_the_future(args, kwargs)):
            where = f"this call of {type(module).__name__}"
            raise ValueError(LEAK.format(layer=type(self.layer).__name__, where=where))

    def _hides_the_future(self, args: Args, kwargs: Kwargs) -> bool:
        mask = self.mask.read(args, kwargs) if self.mask else None
        if self.mask is None or mask is None or not _can_look() or mask.shape[-2] < 2:
            return False
        # torch.nn marks what is hidden, and timm what is allowed.
        allowed = ~mask if mask.dtype == torch.bool and self.mask.name == "src_mask" else may_attend(mask)
        return bool(allowed.tril(-1).any() & ~allowed.triu(1).any())


def _read(source: Source | None, args: Args, kwargs: Kwargs, x: Tensor) -> Any:
    if source is None:
        return None
    return source.read(x.device) if isinstance(source, Relay) else source.read(args, kwargs)


def _can_look() -> bool:
    """Whether Python may branch on a tensor's values."""
    if torch.compiler.is_compiling():
        return False
    return not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
