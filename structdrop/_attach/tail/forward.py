"""Stands in for the `forward` of a block that ends in an add and a ReLU, to fuse a site's layer with both.

A site's hook runs too late if it is on the block's output, and too early if it is on the branch. So in
training the stand-in runs the block's twin, which leaves the hook out and runs the layer at the add.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from ..._core.layouts import Layout
from ..._core.torch_internals import first_forward_hook, hooks_of, is_compiled
from ..._layers.fusion import observers_if_fusable
from ..runtime.arguments import Args, Kwargs
from ..runtime.calls import is_traced
from ..runtime.hooks import OfModule, replace
from ..runtime.site import FUSED, OutputSite
from ..runtime.site_guard import descend
from .call import Call, hands_on, runs_only
from .twin import CALL, Twin, children_in_the_sum, twin_of

_RELUS = (F.relu, F.relu_, torch.relu, torch.relu_)
_BLOCK = "_structdrop_block"  # names the block as `FUSED` does, but leaves its hooks as they are


class FusedForward(OfModule):
    """The `forward` attribute of one block. Each call looks at what may have changed since `attach`.

    `path` leads to the site's module, through a child and the ends of Sequentials. It is empty for the block.
    """

    def __init__(self, block: nn.Module, site: OutputSite, path: str = "") -> None:
        super().__init__(block)
        self.fused_site, self.path = site, path
        self._twin: Any = twin_of(type(block).forward)

    def arguments(self) -> dict[str, Any]:
        return {"block": self.module, "site": self.fused_site, "path": self.path}

    def put_on(self, block: nn.Module) -> None:
        block.register_forward_pre_hook(self.offer, with_kwargs=True)
        replace(block, "forward", self)
        replace(block, "extra_repr", self.extra_repr)

    def offer(self, block: nn.Module, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
        """A forward pre-hook. It names the block, since replicas and shallow copies share this object."""
        if block.forward is not self:
            return None
        # Only a call that would run the site's hook first may run the layer in its place.
        return args, kwargs | {FUSED if first_forward_hook(block) is self.fused_site else _BLOCK: block}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        owes_the_layer = FUSED in kwargs
        key = FUSED if owes_the_layer else _BLOCK
        if (block := kwargs.pop(key) if key in kwargs else self.module) is None:
            raise ReferenceError("this is a shallow copy of a block that is gone; call it, not its forward")
        layer = descend(block, self._layer_path) if owes_the_layer or self.path else None
        if layer is not None and layer.training and self._is_ready(block) and not is_traced(args, kwargs):
            call = Call(self.fused_site, self.path, block, args, kwargs)
            output = self._twin.run(block, *args, **kwargs, **{CALL: call})
            owes_the_layer = owes_the_layer and not call.is_fused
        else:
            output = type(block).forward(block, *args, **kwargs)
        return self.fused_site.finish(block, args, kwargs, output) if owes_the_layer else output

    @property
    def _layer_path(self) -> str:
        return f"{self.path}.{self.fused_site.path}".lstrip(".")

    def _is_ready(self, block: nn.Module) -> bool:
        """Whether the twin would give the same results. The block must have the layer."""
        is_there = block.forward is self and first_forward_hook(descend(block, self.path)) is self.fused_site
        return is_there and _is_unwatched(block, self.path, hooks=1) and _ends_in_a_relu(block, self._twin)

    def is_fused(self, block: nn.Module) -> bool:
        """Whether the block's next call in training will be."""
        layer = descend(block, self._layer_path)
        return layer is not None and self._is_ready(block) and can_fuse(block, self.path, layer, hooks=1)

    def extra_repr(self) -> str:
        if (block := self.module) is None:
            return ""
        fused = f"{self._layer_path} is fused with the last add and ReLU" if self.is_fused(block) else ""
        return "\n".join(filter(None, [type(block).extra_repr(block), fused]))


def fused_sites(model: nn.Module) -> list[OutputSite]:
    """Those that will be fused in the model's next call in training."""
    blocks: Any = (each for each in model.modules() if isinstance(vars(each).get("forward"), FusedForward))
    return [block.forward.fused_site for block in blocks if block.forward.is_fused(block)]


def can_fuse(block: nn.Module, path: str, layer: nn.Module, hooks: int = 0) -> bool:
    """Whether the block can fuse this layer, at the module that `path` leads to."""
    if observers_if_fusable(layer) is None or isinstance(getattr(layer, "layout", None), Layout):
        return False
    twin = twin_of(type(block).forward) if _is_unwatched(block, path, hooks) else None
    if twin is None or not _ends_in_a_relu(block, twin):
        return False
    return not path or path.partition(".")[0] in children_in_the_sum(twin, block, hands_on)


def _is_unwatched(block: nn.Module, path: str, hooks: int) -> bool:
    """Whether nothing could tell that the path's modules are not called. The last has that many hooks."""
    module: Any = block
    for name in path.split(".") if path else ():
        if module is not block and not (
            runs_only(module, nn.Sequential) and list(module._modules)[-1] == name
        ):
            return False
        if is_compiled(module := module._modules[name]):
            return False
    return module is block or len(hooks_of(module)) == hooks


def _ends_in_a_relu(block: nn.Module, twin: Twin | None) -> bool:
    """Whether the block's last call is, right now, a ReLU that nothing watches."""
    if twin is None or type(block).forward is not twin.original:
        return False
    if not twin.activation:
        return True
    first, *rest = twin.activation
    activation = block if first == twin.block else twin.original.__globals__.get(first)
    for name in rest:
        activation = getattr(activation, name, None)
    return runs_only(activation, nn.ReLU) or any(activation is relu for relu in _RELUS)
