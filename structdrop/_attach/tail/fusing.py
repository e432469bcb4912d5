"""Chooses the block whose last add and ReLU a site is fused with, and finds the sites that are."""

from collections.abc import Iterator

from torch import nn

from ..changes import Changes
from ..nodes import Node
from ..runtime.site import OutputSite
from .branch import FusedBranch, can_fuse_branch
from .forward import FusedForward, can_fuse


class Fusing:
    """A block is fused with one site at most."""

    def __init__(self, changes: Changes) -> None:
        self._changes = changes
        self._taken: set[nn.Module] = set()

    def add(self, node: Node, site: OutputSite, layer: nn.Module) -> bool:
        """Returns whether the site on this node will be fused."""
        for forward in _stand_ins(node, site, layer):
            block = forward.module
            if block not in self._taken and "forward" not in vars(block):
                self._taken.add(block)
                self._changes.add(forward.put_on, block)
                return True
        return False


def _stand_ins(node: Node, site: OutputSite, layer: nn.Module) -> Iterator[FusedForward]:
    _, *holders = node.upwards()
    if can_fuse(node.module, layer):
        yield FusedForward(node.module, site)
    for holder in holders:
        if can_fuse_branch(holder.module, path := node.path_from(holder), layer):
            yield FusedBranch(holder.module, site, path)


def fused_sites(model: nn.Module) -> list[OutputSite]:
    """Those that will be fused in the model's next call in training."""
    forwards = ((module, vars(module).get("forward")) for module in model.modules())
    return [
        each.fused_site
        for module, each in forwards
        if isinstance(each, FusedForward) and each.is_fused(module)
    ]
