"""What a block's twin does with its children's outputs, and at its last add."""

from typing import Any

import torch
from torch import Tensor, nn

from ..._core.torch_internals import base_of, hooks_of
from ..._core.tracers import is_exporting
from ..._layers.fusion import layer_after_add_relu, layer_before_add_relu
from ..._ops.add_relu import are_alike
from ..._ops.norm_add_relu import Norm
from ..runtime.arguments import Args, Kwargs
from ..runtime.site import OutputSite

# The types of device on which a kernel can apply a BatchNorm's scale and shift.
NORM_DEVICES = ("cuda",)


class _StandIn:
    """For the output of `module(x)`. Once the block has read it, and may have changed it, `x` is None."""

    def __init__(self, module: Any, x: Any, output: Any, is_held: bool) -> None:
        self.module, self.x, self.output = module, x, output
        self.is_held = is_held  # whether the site's layer has yet to run on it
        self.with_gradients = is_held and torch.is_grad_enabled()


class Call:
    """One call of a twin. `path` leads from the block to the site's module, as in `FusedForward`."""

    def __init__(self, site: OutputSite, path: str, block: nn.Module, args: Args, kwargs: Kwargs) -> None:
        self._site, self._block, self._args, self._kwargs = site, block, args, kwargs
        self._branch: Any = block._modules.get(path.partition(".")[0])
        self._depth = path.count(".")  # of Sequentials, which the site's module ends
        self.is_fused = False  # whether `add` has also run the ReLU and the layer

    def child(self, module: Any, x: Any) -> _StandIn:
        """`module(x)`. The site's module is called without its hook, which would run the layer too early."""
        if isinstance(x, _StandIn) and x.is_held and hands_on(module):
            return x
        x = self.read(x)
        if module is not self._branch:
            return _StandIn(module, x, module(x), False)
        for _ in range(self._depth):
            *members, module = module
            for member in members:
                x = member(x)
        return _StandIn(module, x, module.forward(x), True)

    def read(self, value: Any) -> Any:
        """The value itself. A layer that was held back runs now, so the twin is right on any path."""
        if not isinstance(value, _StandIn):
            return value
        if value.is_held and torch.is_grad_enabled() != value.with_gradients:
            # A block may first look at the output where no gradients are kept, as for a statistic.
            with torch.inference_mode(False), torch.set_grad_enabled(value.with_gradients):
                return self.read(value)
        if value.is_held:
            value.output = self._site.finish(value.module, (value.x,), {}, value.output)
        value.x, value.is_held = None, False
        return value.output

    def add(self, first: Any, second: Any, in_place: bool) -> Any:
        """The sum or, if they can be fused with it, the result of the ReLU and the layer."""
        # In place, the sum may overwrite the layer's output unseen, but not the other term.
        swaps = not in_place and isinstance(second, _StandIn) and second.is_held
        term, residual = (second, self.read(first)) if swaps else (first, self.read(second))
        if (output := self._fused(term, residual, in_place)) is not None:
            self.is_fused = True
            return output
        first, second = self.read(first), self.read(second)
        if in_place:
            first += second
        return first if in_place else first + second

    def _fused(self, term: Any, residual: Any, in_place: bool) -> Tensor | None:
        term = term if isinstance(term, _StandIn) else _StandIn(None, None, term, False)
        if not isinstance(x := term.output, Tensor) or not isinstance(residual, Tensor):
            return None
        if self._branch is not None:
            fits = term.is_held and are_alike(x, residual)
            steps, module, args, kwargs = layer_before_add_relu, term.module, (term.x,), {}
        else:
            # In place, the sum has the strides of x, and whoever else holds x sees it.
            fits = are_alike(x, residual) and _is_unshared(term) if in_place else x.shape == residual.shape
            steps, module, args, kwargs = layer_after_add_relu, self._block, self._args, self._kwargs
        if not fits or (view := self._site.view_to_fuse(module, args, kwargs, x)) is None:
            return None
        return steps(self._site.layer_in(module), x, residual, view.layout, _norm_of(term))


def runs_only(module: Any, kind: type[nn.Module], hooks: int = 0) -> bool:
    """Whether a call of the module runs the `forward` of this class, that many hooks, and nothing else."""
    is_plain = isinstance(module, kind) and type(module).forward is kind.forward
    return is_plain and "forward" not in vars(module) and len(hooks_of(module)) == hooks


def hands_on(module: Any) -> bool:
    return runs_only(module, nn.Identity)


def _is_unshared(term: _StandIn) -> bool:
    """Whether nothing else can hold the output: a child has just made it, and no hook saw it."""
    if not isinstance(term.module, nn.Module) or not isinstance(term.x, Tensor):
        return False
    is_new = term.output is not term.x and base_of(term.output) is term.output
    return is_new and not getattr(term.module, "inplace", False) and not hooks_of(term.module)


def _norm_of(term: _StandIn) -> Norm | None:
    """The call that made the term, if it is a BatchNorm's and the block is being compiled."""
    # An exported program keeps the model's own steps, since it may never be compiled.
    if not torch.compiler.is_compiling() or is_exporting():
        return None
    norm, x = term.module, term.x
    if not isinstance(x, Tensor) or x.device.type not in NORM_DEVICES:
        return None
    is_plain = runs_only(norm, nn.BatchNorm2d, hooks=1 if term.is_held else 0)
    return Norm(x, norm.weight, norm.bias, norm.eps) if is_plain and norm.training else None
