"""diffusers' models. Their blocks may take text, or text and patches together, so no grid is guessed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..introspection import names_with_helpers
from ..nodes import Node
from ..runtime.arguments import Args, Kwargs
from ..runtime.attention import AttentionSite
from .base import Library


class Diffusers(Library):
    package = "diffusers"
    block_padding = "attention_mask"
    model_method = "save_pretrained"
    moves_axes = {"processor"}

    def is_block(self, module: nn.Module) -> bool:
        """A U-Net's attention adds its own input."""
        return getattr(module, "residual_connection", False) is True

    def attention_site(self, node: Node) -> AttentionSite | None:
        if not hasattr(node.module, "processor"):
            return None
        site = ProcessorSite(node.name)
        site.check(node.module.processor)
        return site


class ProcessorSite(AttentionSite):
    """A module that leaves its work to a processor, which the user may change at any time."""

    def run(self, module: nn.Module, forward: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        if not torch.compiler.is_compiling() and self.layer_in(module).training:
            self.check(module.processor)
        return super().run(module, forward, args, kwargs)

    def check(self, processor: Any) -> None:
        names = names_with_helpers(type(processor), "__call__")
        backend = getattr(processor, "_attention_backend", None) or "native"
        if "native" not in backend or not names & {"scaled_dot_product_attention", "dispatch_attention_fn"}:
            raise ValueError(
                f"attention=True needs torch's attention, which the {type(processor).__name__} of "
                f"{self.name!r} does not call; use the model's default processor and the 'native' backend"
            )
