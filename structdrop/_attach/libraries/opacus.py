"""Opacus, which gets some modules' per-sample gradients by running a copy of them again."""

from ..._layers.modules import Layer
from ..changes import Changes
from ..nodes import Node
from ..runtime.site import RUN_AGAIN
from .base import Library


class Opacus(Library):
    package = "opacus"
    is_regular = False

    def guard(self, root: Node, sites: list[tuple[Node, Layer]], changes: Changes) -> None:
        """A copy that it has made already would never get the layer."""
        for node, _ in sites:
            if any(hasattr(holder.module, "ft_compute_sample_grad") for holder in node.upwards()):
                raise ValueError(RUN_AGAIN.format(site=node.name))
