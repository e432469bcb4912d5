"""Chooses the block whose last add and ReLU a site is fused with, and finds the sites that are."""

from torch import nn

from ..changes import Changes
from ..nodes import Node
from ..runtime.site import OutputSite
from .forward import FusedForward, can_fuse


class Fusing:
    """A block is fused with one site at most."""

    def __init__(self, changes: Changes) -> None:
        self._changes = changes
        self._taken: set[nn.Module] = set()

    def add(self, node: Node, site: OutputSite, layer: nn.Module) -> bool:
        """Returns whether the site on this node will be fused."""
        for holder in node.upwards():
            block, path = holder.module, node.path_from(holder)
            if block not in self._taken and "forward" not in vars(block) and can_fuse(block, path, layer):
                self._taken.add(block)
                self._changes.add(FusedForward(block, site, path).put_on, block)
                return True
        return False


def fused_sites(model: nn.Module) -> list[OutputSite]:
    """Those that will be fused in the model's next call in training."""
    forwards = ((vars(block).get("forward"), block) for block in model.modules())
    return [
        each.fused_site for each, block in forwards if isinstance(each, FusedForward) and each.is_fused(block)
    ]
