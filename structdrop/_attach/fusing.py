"""Stands in for the `forward` of a block that ends in an add and a ReLU, to fuse its layer with both.

A site's hook runs after the ReLU, which is too late. So in training the stand-in runs the block's twin from
`tails`, and hands the terms of the sum to the site. The hook then has nothing left to do.
"""

import weakref
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Proxy

from .._core.layouts import Layout
from .._core.torch_internals import REPLICATE, hooks_of
from .._layers.fusion import observers_if_fusable
from .._ops.norm_add_relu import Norm
from .arguments import Args, Kwargs
from .norms import norm_of
from .tails import ADD, ADD_IN_PLACE, RELU, Tail, tail_of

_RELUS = (F.relu, F.relu_, torch.relu, torch.relu_)


class _Site(Protocol):
    path: str

    def finish(self, module: nn.Module, args: Args, kwargs: Kwargs, output: Any) -> Any: ...

    def finish_sum(
        self, module: nn.Module, args: Args, kwargs: Kwargs, x: Tensor, residual: Any, norm: Norm | None
    ) -> Tensor: ...


class FusedForward:
    """The `forward` attribute of one block. Each call looks at what may have changed since `attach`."""

    def __init__(self, block: nn.Module, site: _Site) -> None:
        self.__setstate__({"block": block, "site": site})

    def __getstate__(self) -> dict[str, Any]:
        return {"block": self._block(), "site": self._site}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A strong reference would be a cycle, and a deleted model would keep its memory until a collection.
        self._block = weakref.ref(state["block"])
        self._site = state["site"]
        self._tail = tail_of(type(state["block"]).forward)

    def attributes(self) -> dict[str, Any]:
        """What the block is given. They hide its class's methods of the same names."""
        assert REPLICATE is not None
        return {"forward": self, "extra_repr": self.extra_repr, REPLICATE: self.replicate}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        block = self._block()
        assert block is not None
        if not self.drops_for(block) or is_traced(args, kwargs):
            return type(block).forward(block, *args, **kwargs)
        if self._tail is None or not _ends_in_a_relu(block, self._tail):
            return self._site.finish(block, args, kwargs, type(block).forward(block, *args, **kwargs))
        output = self._tail.twin(block, *args, **kwargs)
        if not _is_marked(output, RELU):
            return self._site.finish(block, args, kwargs, output)
        _, operand, maker = output
        x, residual = _terms(operand, (*args, *kwargs.values()))
        return self._site.finish_sum(block, args, kwargs, x, residual, norm_of(block, maker))

    def drops_for(self, block: nn.Module) -> bool:
        """Whether this runs the layer, not the hook. Once something wraps `forward`, the hook does."""
        return block.forward is self and block.get_submodule(self._site.path).training

    def extra_repr(self) -> str:
        block = self._block()
        assert block is not None
        own = type(block).extra_repr(block)
        if block.forward is not self or not can_fuse(block, block.get_submodule(self._site.path)):
            return own
        return "\n".join(filter(None, [own, f"{self._site.path} is fused with the last add and ReLU"]))

    def replicate(self) -> nn.Module:
        """DataParallel's copy of the block, which would otherwise run the original's weights."""
        block = self._block()
        assert REPLICATE is not None
        replica = getattr(type(block), REPLICATE)(block)
        vars(replica).update(FusedForward(replica, self._site).attributes())
        return replica


def can_fuse(block: nn.Module, layer: nn.Module) -> bool:
    if REPLICATE is None or observers_if_fusable(layer) is None:
        return False
    if isinstance(getattr(layer, "layout", None), Layout):  # one of those for tokens
        return False
    tail = tail_of(type(block).forward)
    return tail is not None and _ends_in_a_relu(block, tail)


def is_traced(args: Args, kwargs: Kwargs) -> bool:
    """Whether torch.fx makes this call. Its graph needs the model's own steps, to follow the mode."""
    return any(isinstance(each, Proxy) for each in (*args, *kwargs.values()))


def _ends_in_a_relu(block: nn.Module, tail: Tail) -> bool:
    """Whether the block's last call is, right now, a ReLU that nothing watches."""
    if type(block).forward is not tail.original:
        return False
    if not tail.activation:
        return True
    first, *rest = tail.activation
    activation = getattr(block, first, None) if tail.of_block else tail.original.__globals__.get(first)
    for name in rest:
        activation = getattr(activation, name, None)
    if type(activation) is nn.ReLU:
        return not hooks_of(activation) and "forward" not in vars(activation)
    return any(activation is relu for relu in _RELUS)


def _is_marked(value: Any, mark: str) -> bool:
    return type(value) is tuple and len(value) > 1 and isinstance(value[0], str) and value[0] == mark


def _terms(operand: Any, inputs: tuple[Any, ...]) -> tuple[Tensor, Tensor | None]:
    """Two tensors whose sum is the operand, or else that sum and None."""
    in_place = _is_marked(operand, ADD_IN_PLACE)
    if not in_place and not _is_marked(operand, ADD):
        return operand, None
    _, x, residual = operand
    alike = isinstance(x, Tensor) and isinstance(residual, Tensor)
    alike = alike and x.dtype == residual.dtype and x.shape == residual.shape
    if not in_place:
        return (x, residual) if alike else (x + residual, None)
    # In place, the sum has the strides of x, and the caller sees it if x is the caller's own.
    if alike and x.stride() == residual.stride() and not any(x is each for each in inputs):
        return x, residual
    x += residual
    return x, None
