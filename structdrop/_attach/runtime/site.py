"""A site: a place in the model where a layer runs. This file has the sites on a module's output."""

import copy
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from ..._core.layouts import LayoutOption
from ..._core.torch_internals import BatchNorm, backward_pass, has_backward_hooks, is_transforming
from .arguments import Args, Argument, Kwargs, Mask, Source
from .calls import Enclosing
from .first_call import running_call
from .hooks import Stored, left_on, replace
from .reading import OutputReader, View, needs_padding, restore

# The keyword by which a block's pre-hook tells its `forward` to run the layer, and the site's hook not to.
FUSED = "_structdrop_fused_block"

RUN_AGAIN = (
    "site {site!r} is in a module that Opacus runs again for its per-sample gradients, which would not "
    "repeat the mask; register a grad sampler for that module, or leave the site out with exclude="
)


@dataclass(eq=False)
class Site(Stored):
    # A keyword of the model around the site, which `flag` then reads. Many models do not hand theirs on.
    model_flag: ClassVar[str | None] = None

    name: str  # of its module, in the model that was given to `attach`
    path: str = ""  # from the module to the layer; a reference would not follow DataParallel's replicas
    padding: Source | None = None
    flag: Source | None = None
    reads_padding: bool = True  # for attention: whether the keys are the queries, and a mask may pad them
    dropout: str | None = None  # for attention: the child that gets the probabilities, if they are formed
    has_run: bool = False
    is_detached: bool = False
    # The rest is for `plan`, and is as in a `Choice`.
    at: str = "output"
    fuse: bool = True
    mask: str | None = None
    note: str = ""
    replace: bool = False
    replaced: tuple[str, ...] = ()  # the model's own dropout that was turned off for the layer
    staying: tuple[str, ...] = ()  # what else drops here
    levels_up: int = 0  # from the module to the Sequential that it ends, if the plan named that
    chose_layout: bool = False  # whether the layer's layout is the plan's, and not the user's

    def put_on(self, module: nn.Module) -> None:
        """Make the module run the layer."""
        raise NotImplementedError

    def is_on(self, module: nn.Module) -> bool:
        raise NotImplementedError

    def layer_in(self, module: nn.Module) -> nn.Module:
        if is_transforming() and not torch.compiler.is_compiling() and backward_pass() >= 0:
            raise RuntimeError(RUN_AGAIN.format(site=self.name))  # every kind of site passes here
        layer = module._modules.get(self.path)  # which is quicker, and mostly enough
        return module.get_submodule(self.path) if layer is None else layer

    def note_run(self) -> None:
        if not torch.compiler.is_compiling():
            self.has_run = True


def sites_on(module: nn.Module) -> list[Site]:
    found = (getattr(each, "site", each) for each in left_on(module))
    return list({each: None for each in found if isinstance(each, Site)})


@dataclass(eq=False)
class OutputSite(Site):
    """A forward hook that passes a module's output through a layer."""

    reader: OutputReader | None = None  # None if the layer takes the output as it is
    grid: Source | None = None
    seen: tuple[tuple[int, ...], LayoutOption] | None = None  # the shape and layout in the latest eager call
    is_checked: bool = True  # False for a branch's site, until a call has shown it to lie before the add

    def put_on(self, module: nn.Module) -> None:
        # First, so that hooks that collect outputs see what the next module does. But in transformers 5.13,
        # tensor parallelism's hook has yet to add up the ranks' outputs, which are ordinary tensors.
        module.register_forward_hook(self, prepend=not hasattr(module, "_hf_tp_plan"), with_kwargs=True)
        if isinstance(self.padding, Enclosing) and type(module).__module__.startswith("torch.nn"):
            # By this attribute torch.fx would take the module for a leaf, and trace away the call around it.
            replace(module, "__module__", "structdrop")

    def is_on(self, module: nn.Module) -> bool:
        for hook in module._forward_hooks.values():  # noqa: SIM110, as every step asks and `any` is slower
            if isinstance(hook, OutputSite):
                return True
        return False

    def __call__(self, module: nn.Module, args: Args, *rest: Any) -> Any:
        if len(rest) == 1:  # a tool has copied the hook to another module; the `SiteGuard` sees to the site
            return None
        kwargs, output = rest
        if has_backward_hooks(module):
            self._check_backward_hooks(module)
        if FUSED in kwargs:
            return None
        if torch.compiler.is_compiling() or type(output) is not Tensor or not self._needs_no_view(output):
            return self.finish(module, args, kwargs, output)
        # Most calls come here, and on small tensors the steps of `finish` would show in the host's time.
        if not (layer := self.layer_in(module)).training:
            return None
        self.has_run, self.seen = True, (tuple(output.shape), None)
        return layer(output)

    def _check_backward_hooks(self, module: nn.Module) -> None:
        """Tools such as Opacus work out the gradients of a module's own weights in its backward hooks."""
        learns = torch.is_grad_enabled() and any(each.requires_grad for each in module.parameters(False))
        if learns and self.layer_in(module).training:
            raise RuntimeError(
                f"the backward hooks of site {self.name!r}, such as Opacus's, would get the gradient from "
                'after its layer; attach with where="block", or after a module with no weights of its own'
            )

    def _needs_no_view(self, x: Tensor) -> bool:
        """Whether the layer takes `x` as it is, with no other argument."""
        if self.padding or self.grid or x.is_nested or not self.is_checked:
            return False
        return self.reader is None or (self.reader.has_plain_tokens and x.dim() == 3)

    def finish(self, module: nn.Module, args: Args, kwargs: Kwargs, output: Any) -> Any:
        """The module's output, after the layer."""
        layer = self.layer_in(module)
        key = _first_key(output)
        x = output if key is None else output[key]
        if isinstance(x, Proxy):
            y = self._trace(module, layer, x, args, kwargs)
        elif layer.training:
            y = self._drop(layer, x, args, kwargs, _returned_grid(output))
            if not (torch.compiler.is_compiling() or self.is_checked) and (call := running_call()):
                call.follow(self, y)
        else:
            return output
        return y if key is None else _replaced(output, key, y)

    def view_to_fuse(self, module: nn.Module, args: Args, kwargs: Kwargs, x: Tensor) -> View | None:
        """For a fused step in the place of `finish`. None unless the layer needs only `x` as it is."""
        view = self._view(self.layer_in(module), x, args, kwargs, None)
        return view if view.x is x and view.padding is None else None

    def _drop(self, layer: nn.Module, x: Any, args: Args, kwargs: Kwargs, new_grid: Any) -> Tensor:
        if not isinstance(x, Tensor):
            raise TypeError(
                f"site {self.name!r} returns a {type(x).__name__}; "
                "name in after= a module that returns a tensor, or a tuple or dict that holds one first"
            )
        if x.is_nested:
            return _drop_nested(layer, x)
        view = self._view(layer, x, args, kwargs, new_grid)
        inputs = (view.x,) if view.padding is None else (view.x, view.padding)
        y = layer(*inputs) if view.layout is None else layer(*inputs, _layout=view.layout)
        return restore(y, view.back, x)

    def _view(self, layer: nn.Module, x: Tensor, args: Args, kwargs: Kwargs, new_grid: Any) -> View:
        view = View(x)
        if self.reader is not None:
            view = self.reader.view(x, lambda: self.grid and (new_grid or self.grid.read(args, kwargs)))
            if self.padding:
                view = self.reader.padded(view, layer, x, partial(self.padding.read, args, kwargs))
        if not torch.compiler.is_compiling():
            self.has_run, self.seen = True, (tuple(x.shape), view.layout)
        return view

    def _trace(self, module: nn.Module, layer: Any, x: Any, args: Args, kwargs: Kwargs) -> Any:
        """`_drop` for torch.fx. The layer is a leaf in either mode, and shapes are read when it runs."""
        if self.reader is None:
            return layer(x)
        if "__module__" in vars(module) and isinstance(module, (nn.Dropout, BatchNorm)):
            raise TypeError(
                f"torch.fx cannot both follow the mode of {self.name!r} and bring it {self.padding}; "
                'attach with where="block", or have the tracer take the block as a leaf'
            )
        layer._site = self  # a graph can name modules, but no other objects
        mask = self.padding.read(args, kwargs) if self.padding else None
        grid = self.grid.read(args, kwargs) if isinstance(self.grid, (Argument, Enclosing)) else None
        view: Any = view_in_graph(layer, x, mask and mask.value, grid)
        options = {"_layout": view[2]} if hasattr(layer, "layout") else {}
        return restore(layer(view[0], view[1], **options), view[3], x)


def view_in_graph(layer: Any, x: Tensor, mask: Any, grid: Any) -> View:
    if not layer.training:
        return View(x)
    site = layer._site
    view = site.reader.view(x, lambda: site.grid.read((x,), {}) if site.grid and grid is None else grid)
    argument: Any = getattr(site.padding, "argument", site.padding)
    return view if mask is None else site.reader.padded(view, layer, x, lambda: Mask(argument, mask, None))


torch.fx.wrap("view_in_graph")
torch.fx.wrap("restore")


def _first_key(output: Any) -> Any:
    """Where the tensor is in an output of several things: first, as libraries have it."""
    if isinstance(output, (tuple, list)) and output:
        return 0
    if isinstance(output, dict):
        return next((key for key, value in output.items() if _is_feature(value)), None)
    return None


def first_tensor(output: Any) -> Any:
    return output if (key := _first_key(output)) is None else output[key]


def _is_feature(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.is_floating_point() and value.dim() > 0
    return isinstance(value, Proxy)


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


def _drop_nested(layer: nn.Module, x: Tensor) -> Tensor:
    """torch's encoder makes a nested tensor of a padded batch, when it infers."""
    lengths = [len(sample) for sample in x.unbind()]
    batch = x.to_padded_tensor(0.0)
    real = torch.arange(batch.shape[1], device=x.device) < torch.tensor(lengths, device=x.device)[:, None]
    y = layer(batch, real) if needs_padding(layer) else layer(batch)
    return torch.nested.as_nested_tensor([y[index, :length] for index, length in enumerate(lengths)])
