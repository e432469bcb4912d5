"""Stands in for the `forward` of a block whose branch has a site, to fuse that layer with the add and ReLU.

The site's hook runs as soon as its module returns, which is too early. So in training the block's twin calls
that module without its hook, and the layer waits until something needs its output.
"""

from typing import Any, cast

import torch
from torch import Tensor, nn

from ..._core.torch_internals import hooks_of, is_compiled
from ..._ops.add_relu import are_alike
from ..runtime.arguments import Args, Kwargs
from ..runtime.keeper import descend
from ..runtime.site import OutputSite
from .forward import FusedForward, ends_in_a_relu, is_fusable, is_marked, norm_of
from .holding import BRANCH, children_in_the_sum, hold_branches
from .twin import ADD, ADD_IN_PLACE, RELU, tail_of


class FusedBranch(FusedForward):
    """`path` leads from the block to the site's module: through a child, and the ends of Sequentials."""

    _FUSED = "_structdrop_fused_branch"

    def __init__(self, block: nn.Module, site: OutputSite, path: str) -> None:
        super().__init__(block, site)
        self.path = path
        self._tail = tail_of(type(block).forward, hold_branches)

    def arguments(self) -> dict[str, Any]:
        return super().arguments() | {"path": self.path}

    @property
    def _layer_path(self) -> str:
        return f"{self.path}.{self.fused_site.path}"

    def _may_fuse(self, block: nn.Module) -> bool:
        return (
            _chain(block, self.path, [self.fused_site]) is not None
            and descend(block, self._layer_path) is not None
        )

    def _run(self, block: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        assert self._tail is not None
        branch = _Branch(self.fused_site, _chain(block, self.path, [self.fused_site]))
        output = self._tail.twin(block, *args, **kwargs, **{BRANCH: branch})
        if not is_marked(output, RELU):
            return output
        _, operand, _, activation = output
        in_place = is_marked(operand, ADD_IN_PLACE)
        if not in_place and not is_marked(operand, ADD):
            return activation(branch.release(operand))
        _, first, second = operand
        # In place, the sum may overwrite the layer's output unseen, but not the other term.
        held, residual = (first, second) if in_place or isinstance(first, _Held) else (second, first)
        residual = branch.release(residual)
        if isinstance(held, _Held) and held.is_waiting_for(residual):
            return held.finish_sum(residual)
        first, second = branch.release(first), branch.release(second)
        if in_place:
            first += second
        return activation(first if in_place else first + second)

    def is_fused(self, block: nn.Module) -> bool:
        is_there = block.forward is self and self._may_fuse(block)
        return is_there and _reaches_the_sum(block, self.path, descend(block, self._layer_path))


def can_fuse_branch(block: nn.Module, path: str, layer: nn.Module) -> bool:
    """For a site that is not yet on the module at `path`."""
    return _chain(block, path, []) is not None and _reaches_the_sum(block, path, layer)


def _reaches_the_sum(block: nn.Module, path: str, layer: nn.Module) -> bool:
    tail = tail_of(type(block).forward, hold_branches) if is_fusable(layer) else None
    if tail is None or not ends_in_a_relu(block, tail):
        return False
    return path.partition(".")[0] in children_in_the_sum(tail.body, block, _hands_on)


def _chain(block: nn.Module, path: str, hooks: list[OutputSite]) -> list[nn.Module] | None:
    """The modules along the path, unless something could tell that they are not called.

    The last may have these `hooks`, and no others.
    """
    chain: list[nn.Module] = []
    for name in path.split("."):
        holder = chain[-1] if chain else block
        if (module := descend(holder, name)) is None or is_compiled(module):
            return None
        if chain and not (_runs_only(holder, nn.Sequential) and list(holder._modules)[-1] == name):
            return None
        chain.append(module)
    found = hooks_of(chain[-1])
    return chain if len(found) == len(hooks) and all(each is hooks[0] for each in found) else None


def _runs_only(module: Any, kind: type[nn.Module]) -> bool:
    """Whether a call of the module runs the `forward` of this class, and nothing else."""
    is_plain = isinstance(module, kind) and type(module).forward is kind.forward
    return is_plain and "forward" not in vars(module) and not hooks_of(module)


def _hands_on(child: Any) -> bool:
    return _runs_only(child, nn.Identity)


class _Held:
    """Stands in for the output of a site's module, after its layer."""

    def __init__(self, site: OutputSite, module: nn.Module, x: Any) -> None:
        self._site, self._module, self._x = site, module, x
        self._output, self._has_run = module.forward(x), False
        self._with_gradients = torch.is_grad_enabled()

    def release(self) -> Any:
        if not self._has_run and torch.is_grad_enabled() != self._with_gradients:
            # A block may first look at the output where no gradients are kept, as for a statistic.
            with torch.inference_mode(False), torch.set_grad_enabled(self._with_gradients):
                return self.release()
        if not self._has_run:
            self._output, self._has_run = self._site.finish(self._module, (self._x,), {}, self._output), True
        return self._output

    def is_waiting_for(self, residual: Any) -> bool:
        terms = isinstance(self._output, Tensor) and isinstance(residual, Tensor)
        return not self._has_run and terms and are_alike(self._output, residual)

    def finish_sum(self, residual: Tensor) -> Tensor:
        norm = norm_of(self._module, self._x)
        return self._site.finish_branch(self._module, (self._x,), self._output, residual, norm)


class _Branch:
    """What a twin is given, for one call."""

    def __init__(self, site: OutputSite, chain: list[nn.Module] | None) -> None:
        assert chain is not None
        self._site, self._chain = site, chain

    def call(self, child: Any, x: Any) -> Any:
        if isinstance(x, _Held) and _hands_on(child):
            return x
        x = self.release(x)
        if child is not self._chain[0]:
            return child(x)
        *sequentials, module = self._chain
        for sequential in sequentials:
            for member in list(cast(nn.Sequential, sequential))[:-1]:
                x = member(x)
        return _Held(self._site, module, x)

    def release(self, value: Any) -> Any:
        return value.release() if isinstance(value, _Held) else value
