"""timm's models."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

from ..introspection import names_in_forward, parameters
from ..nodes import Node
from ..runtime.arguments import Args, Kwargs
from ..runtime.attention import AttentionSite
from ..runtime.hooks import Stored
from .base import PATCHES, Family, Library


def _named(names: str) -> list[str]:
    return [f"timm.models.{name}" for name in names.split()]


_RESNETS = _named(
    "resnet.BasicBlock resnet.Bottleneck resnetv2.PreActBasic resnetv2.PreActBottleneck resnetv2.Bottleneck "
    "res2net.Bottle2neck resnest.ResNestBottleneck"
)
_SWINS = _named("swin_transformer.SwinTransformerBlock swin_transformer_v2.SwinTransformerV2Block")
_VITS = _named("vision_transformer.Block vision_transformer.ResPostBlock")


class Timm(Library):
    package = "timm"
    is_for_images = True
    model_method = "forward_features"
    moves_axes = {"nchw_to"}
    patch_dropout = "patch_drop"
    block_padding = "attn_mask"
    families = {
        **dict.fromkeys(_RESNETS, Family()),
        **dict.fromkeys(_SWINS, Family("NHWC", mixed=True, idle="attn.attn_drop")),
        **dict.fromkeys(_VITS, Family(PATCHES, padding="attn_mask", idle="attn.attn_drop")),
        "timm.models.pvt_v2.Block": Family(PATCHES, idle="attn.attn_drop"),
        "timm.models.convnext.ConvNeXtBlock": Family(mixed=True),
    }
    whole_blocks = set(_named("mobilevit.MobileVitBlock mobilevit.MobileVitV2Block nest.NestLevel"))
    off_the_grid = set(_named("hiera.HieraBlock tnt.Block"))

    def fixed_grid(self, embedding: Any) -> "FixedGrid | None":
        is_strict = getattr(embedding, "strict_img_size", False) and embedding.img_size is not None
        is_padded = getattr(embedding, "dynamic_img_pad", False)
        return FixedGrid(embedding) if is_strict and not is_padded else None

    def attention_site(self, node: Node) -> AttentionSite | None:
        kind = type(node.module)
        if not (node.find("attn_drop") and "softmax" in names_in_forward(kind)):
            return None
        # A window's mask has another name, and marks no padding.
        return TimmAttention(node.name, reads_padding="attn_mask" in parameters(kind), dropout="attn_drop")


@dataclass(eq=False)
class FixedGrid(Stored):
    embedding: Any

    def read(self, args: Args, kwargs: Kwargs) -> tuple[int, ...]:
        return tuple(self.embedding.grid_size)


class TimmAttention(AttentionSite):
    def trace(self, module: Any, forward: Callable[[], Any]) -> Any:
        """A graph can hold the site on `attn_drop`, which the module calls while `fused_attn` is off."""
        with patch.object(module, "fused_attn", False, create=True):
            return forward()
