"""The hook that runs a layer at a site. It is an object, not a closure, so that a model can be pickled."""

import copy
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from .._layers.fusion import layer_after_add_relu
from .._ops.add_relu import plain_add_relu
from .._ops.norm_add_relu import Norm
from .arguments import Args, Argument, Kwargs
from .calls import Enclosing
from .fusing import FusedForward, is_traced
from .guards import CausalGuard
from .reading import Reading, View, restore

__all__ = ["CausalGuard", "Site", "Source"]  # release 0.1.0 pickled the guard as a name of this module


class Source(Protocol):
    """Of a site's padding or grid. It is given the arguments of the site's own call."""

    def read(self, args: Args, kwargs: Kwargs) -> Any: ...


@dataclass(eq=False)
class Site:
    """A forward hook that passes a module's output through a layer."""

    name: str
    path: str = ""  # from the module to the layer; a reference would not follow DataParallel's replicas
    reading: Reading | None = None  # None if the layer takes the output as it is
    padding: Source | None = None
    grid: Source | None = None
    has_run: bool = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "reading" not in state:  # release 0.1.0
            old = {name: state.pop(name) for name in ("on_grid", "batch_first", "missing_axis")}
            state["reading"] = Reading(state["name"], **old)
        vars(self).update(state)

    def __call__(self, module: nn.Module, args: Args, kwargs: Kwargs, output: Any) -> Any:
        forward = module.forward
        if isinstance(forward, FusedForward) and forward.drops_for(module) and not is_traced(args, kwargs):
            return output
        return self.finish(module, args, kwargs, output)

    def finish(self, module: nn.Module, args: Args, kwargs: Kwargs, output: Any) -> Any:
        """The module's output, after the layer."""
        if not torch.compiler.is_compiling():
            self.has_run = True
        layer = module.get_submodule(self.path)
        key = _first_key(output)
        x = output if key is None else output[key]
        if isinstance(x, torch.fx.Proxy):
            y = self._trace(layer, x, args, kwargs)
        elif layer.training:
            y = self._drop(layer, x, args, kwargs, _returned_grid(output))
        else:
            return output
        return y if key is None else _replaced(output, key, y)

    def finish_sum(
        self,
        module: nn.Module,
        args: Args,
        kwargs: Kwargs,
        x: Tensor,
        residual: Tensor | None,
        norm: Norm | None,
    ) -> Tensor:
        """`finish`, in training, of the output `relu(x + residual)`, which is never formed if it is a map."""
        view = View(x) if self.reading is None else self._view(self.reading, x, args, kwargs, None)
        if view.x is not x or view.padding is not None:
            return self.finish(module, args, kwargs, plain_add_relu(x, residual))
        if not torch.compiler.is_compiling():
            self.has_run = True
        return layer_after_add_relu(module.get_submodule(self.path), x, residual, view.layout, norm)

    def _drop(self, layer: nn.Module, x: Any, args: Args, kwargs: Kwargs, new_grid: Any) -> Tensor:
        if not isinstance(x, Tensor):
            raise TypeError(
                f"site {self.name!r} returns a {type(x).__name__}; "
                "name in after= a module that returns a tensor, or a tuple or dict that holds one first"
            )
        if x.is_nested:
            return _drop_nested(layer, x, padded=self.reading is not None)
        if self.reading is None:
            return layer(x)
        view = self._view(self.reading, x, args, kwargs, new_grid)
        inputs = (view.x,) if view.padding is None else (view.x, view.padding)
        y = layer(*inputs) if view.layout is None else layer(*inputs, _layout=view.layout)
        return restore(y, view.back, x)

    def _view(self, reading: Reading, x: Tensor, args: Args, kwargs: Kwargs, new_grid: Any) -> View:
        padding = grid = None
        if not reading.is_map(x):
            padding = self.padding.read(args, kwargs) if self.padding else None
            grid = (new_grid or self.grid.read(args, kwargs)) if self.grid else None
        return reading.view(x, padding, grid)

    def _trace(self, layer: Any, x: Any, args: Args, kwargs: Kwargs) -> Any:
        """`_drop` for torch.fx. The layer is a leaf in either mode, and shapes are read when it runs."""
        if self.reading is None:
            return layer(x)
        if isinstance(self.padding, Enclosing):
            raise self.padding.untraceable()
        layer._site = self  # a graph can name modules, but no other objects
        padding = self.padding.read(args, kwargs) if self.padding else None
        grid = self.grid.read(args, kwargs) if isinstance(self.grid, Argument) else None
        view: Any = view_in_graph(layer, x, padding, grid)
        options = {"_layout": view[2]} if hasattr(layer, "layout") else {}
        return restore(layer(view[0], view[1], **options), view[3], x)


def view_in_graph(layer: Any, x: Tensor, padding: Any, grid: Any) -> View:
    if not layer.training:
        return View(x)
    site = layer._site
    if grid is None and site.grid and not site.reading.is_map(x):
        grid = site.grid.read((x,), {})
    return site.reading.view(x, padding, grid)


torch.fx.wrap("view_in_graph")
torch.fx.wrap("restore")


def _first_key(output: Any) -> Any:
    """Where the tensor is in an output of several things: first, as libraries have it."""
    if isinstance(output, (tuple, list)) and output:
        return 0
    if isinstance(output, dict):
        return next((key for key, value in output.items() if _is_feature(value)), None)
    return None


def _is_feature(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.is_floating_point() and value.dim() > 0
    return isinstance(value, torch.fx.Proxy)


def _returned_grid(output: Any) -> Any:
    """A block that pools its tokens returns their new grid after them."""
    grid = output[1] if isinstance(output, tuple) and len(output) == 2 else None
    is_grid = isinstance(grid, (tuple, list)) and all(isinstance(side, (int, torch.SymInt)) for side in grid)
    return grid if is_grid else None


def _replaced(output: Any, key: Any, y: Any) -> Any:
    if isinstance(output, dict):
        output = copy.copy(output)
        output[key] = y
        return output
    items = [y, *output[1:]]
    return type(output)(*items) if hasattr(output, "_fields") else type(output)(items)


def _drop_nested(layer: nn.Module, x: Tensor, padded: bool) -> Tensor:
    """torch's encoder makes a nested tensor of a padded batch, when it infers."""
    lengths = [len(sample) for sample in x.unbind()]
    batch = x.to_padded_tensor(0.0)
    real = torch.arange(batch.shape[1], device=x.device) < torch.tensor(lengths, device=x.device)[:, None]
    y = layer(batch, real) if padded else layer(batch)
    return torch.nested.as_nested_tensor([y[index, :length] for index, length in enumerate(lengths)])
