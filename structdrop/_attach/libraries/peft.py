"""peft, which freezes `AttentionDropout`'s vectors and leaves them out of an adapter, unless it is told."""

import torch
from torch import nn

from ..._layers.modules import AttentionDropout, Layer
from ..changes import Changes
from ..nodes import Node
from ..runtime.hooks import OfModule
from .base import Library

_CURE = (
    "peft would neither train nor save AttentionDropout's vectors; attach before get_peft_model and pass "
    "modules_to_save=['structdrop'] in its config, or give the layer learn=False"
)


class Peft(Library):
    package = "peft"
    is_regular = False

    def guard(self, root: Node, sites: dict[Node, Layer], changes: Changes) -> None:
        learning = [node for node, layer in sites.items() if _learns(layer)]
        if learning and _is_adapted(root.module):
            raise ValueError(_CURE)
        for node in learning:
            changes.add_hooks(node.module, AdapterCheck(root.module))


class AdapterCheck(OfModule):
    """A forward pre-hook for a site, since peft runs none of the model's own. It holds the whole model."""

    def __call__(self, module: nn.Module, *call: object) -> None:
        # Told of the layer, peft wraps it in a module of its own.
        is_bare = any(_learns(child) and child.training for child in module.children())
        if is_bare and torch.is_grad_enabled() and _is_adapted(self.module):
            raise RuntimeError(_CURE)


def _learns(layer: nn.Module) -> bool:
    return isinstance(layer, AttentionDropout) and layer.learn


def _is_adapted(model: nn.Module | None) -> bool:
    return hasattr(model, "peft_config")
