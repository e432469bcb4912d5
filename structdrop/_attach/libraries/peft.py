"""peft, which freezes `AttentionDropout`'s vectors and leaves them out of an adapter, unless it is told."""

import torch
from torch import nn

from ..._layers.modules import AttentionDropout, Layer
from ..changes import Changes
from ..nodes import Node
from ..runtime.hooks import OfModule
from .base import Library
from .saving import IN_PEFT, watch_for_peft

_FIX = (
    "peft would neither train nor save AttentionDropout's vectors; attach before get_peft_model and pass "
    "modules_to_save=['structdrop'] in its config, or give the layer learn=False"
)


class Peft(Library):
    package = "peft"
    is_regular = False

    def other_names(self, model: nn.Module, site: str) -> list[str]:
        """A saved plan has the names of the model that peft wraps."""
        return [f"base_model.model.{site}", f"base_model.{site}"]

    def guard(self, root: Node, sites: list[tuple[Node, Layer]], changes: Changes) -> None:
        learning = [node for node, layer in sites if _learns(layer)]
        if learning and any(isinstance(node.library, Peft) for node in root.downwards):
            raise ValueError(_FIX)
        for node in learning:
            changes.add(watch_for_peft)
            changes.add_hooks(node.module, AdapterCheck(root.module))


class AdapterCheck(OfModule):
    """A forward pre-hook for a site, since peft runs none of the model's own. It holds the whole model."""

    def __call__(self, module: nn.Module, *call: object) -> None:
        # Told of the layer, peft wraps it in a module of its own.
        layers = (child for child in module.children() if _learns(child) and child.training)
        is_frozen = torch.is_grad_enabled() and any(not each.weight.requires_grad for each in layers)
        if is_frozen and (hasattr(self.module, "peft_config") or module in IN_PEFT):
            raise RuntimeError(_FIX)


def _learns(layer: nn.Module) -> bool:
    return isinstance(layer, AttentionDropout) and layer.learn
