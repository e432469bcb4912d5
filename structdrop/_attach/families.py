"""The blocks that `attach` knows by name, and the exceptions to the rules by which it finds all others."""

from typing import NamedTuple

from torch import nn

from .libraries import class_names

# What a block returns, beside the layouts that are strings: (N, T, C), as a sequence or as patches.
SEQUENCE = "sequence"
PATCHES = "patches"


class Family(NamedTuple):
    """Blocks that are built alike. A path is a dotted attribute name, and starts at the block."""

    blocks: tuple[str, ...]
    output: str = "NCHW"  # "NCHW", "NHWC", SEQUENCE or PATCHES
    mixed: bool = False  # whether maps of both orders occur in and between the blocks
    padding: str | None = None  # the argument with the padding; a SEQUENCE without one uses its model's
    binary_padding: bool = False  # whether that holds 0 and 1 even in floats, and is not added to scores
    patches: str | None = None  # the path, from the model, to the convolution that cuts the patches
    attention: str | None = None  # the path to the self-attention, where `attention=True` can serve it
    attention_dropout: str | None = None  # the path to its nn.Dropout, which fused attention never calls
    probabilities: str | None = None  # the path to such an nn.Dropout that is always called


def _timm(*names: str) -> tuple[str, ...]:
    return tuple(f"timm.models.{name}" for name in names)


def _transformers(**classes: str) -> tuple[str, ...]:
    return tuple(f"transformers.models.{model}.modeling_{model}.{name}" for model, name in classes.items())


def _encoder(blocks: tuple[str, ...], attention: str, dropout: str | None = None) -> Family:
    """Layers of transformers whose attention goes through its `AttentionInterface`."""
    return Family(
        blocks,
        SEQUENCE,
        padding="attention_mask",
        attention=attention,
        attention_dropout=dropout and f"{attention}.{dropout}",
    )


FAMILIES = (
    Family(("torchvision.models.resnet.BasicBlock", "torchvision.models.resnet.Bottleneck")),
    Family(
        _timm(
            "resnet.BasicBlock",
            "resnet.Bottleneck",
            "resnetv2.PreActBasic",
            "resnetv2.PreActBottleneck",
            "resnetv2.Bottleneck",
            "res2net.Bottle2neck",
            "resnest.ResNestBottleneck",
        )
    ),
    Family(_timm("convnext.ConvNeXtBlock"), mixed=True),
    Family(
        _timm("swin_transformer.SwinTransformerBlock", "swin_transformer_v2.SwinTransformerV2Block"),
        "NHWC",
        mixed=True,
        attention="attn",
        attention_dropout="attn.attn_drop",
    ),
    Family(
        _timm("pvt_v2.Block"),
        PATCHES,
        attention="attn",
        attention_dropout="attn.attn_drop",
    ),
    Family(
        _timm("vision_transformer.Block", "vision_transformer.ResPostBlock"),
        PATCHES,
        padding="attn_mask",
        patches="patch_embed.proj",
        attention="attn",
        attention_dropout="attn.attn_drop",
    ),
    _encoder(
        _transformers(
            vit="ViTLayer",
            deit="DeiTLayer",
            dinov2="Dinov2Layer",
            dinov2_with_registers="Dinov2WithRegistersLayer",
        ),
        "attention",
    )._replace(output=PATCHES, patches="embeddings.patch_embeddings.projection"),
    _encoder(
        _transformers(
            bert="BertLayer",
            camembert="CamembertLayer",
            electra="ElectraLayer",
            ernie="ErnieLayer",
            roberta="RobertaLayer",
            xlm_roberta="XLMRobertaLayer",
        ),
        "attention.self",
        "dropout",
    ),
    _encoder(_transformers(distilbert="TransformerBlock"), "attention", "dropout"),
    _encoder(_transformers(albert="AlbertLayer"), "attention", "attention_dropout"),
    _encoder(_transformers(modernbert="ModernBertEncoderLayer"), "attn"),
    Family(
        _transformers(deberta_v2="DebertaV2Layer"),
        SEQUENCE,
        padding="attention_mask",
        binary_padding=True,
        probabilities="attention.self.dropout",
    ),
    Family(
        _transformers(mpnet="MPNetLayer"),
        SEQUENCE,
        probabilities="attention.attn.dropout",
    ),
    Family(
        ("torch.nn.modules.transformer.TransformerEncoderLayer",),
        SEQUENCE,
        padding="src_key_padding_mask",
    ),
)

_BY_CLASS = {block: family for family in FAMILIES for block in family.blocks}

# Blocks of NCHW that the rules would take for stages. The layers inside see the map cut into pieces.
WHOLE_BLOCKS = {
    *_timm("mobilevit.MobileVitBlock", "mobilevit.MobileVitV2Block", "nest.NestLevel"),
    *_transformers(mobilevit="MobileViTLayer", mobilevitv2="MobileViTV2Layer"),
}

# Blocks whose tokens are patches, but not in the grid's order, or with other tokens after them.
OFF_THE_GRID = {
    *_timm("hiera.HieraBlock", "tnt.Block"),
    *_transformers(hiera="HieraLayer", vit_mae="ViTMAELayer", yolos="YolosLayer"),
}

# Blocks that return (T, N, C), with no flag that says so.
BATCH_SECOND = set(_transformers(xlnet="XLNetLayer"))


def family_of(module: nn.Module) -> Family | None:
    return next((_BY_CLASS[name] for name in class_names(module) if name in _BY_CLASS), None)


def is_among(module: nn.Module, classes: set[str]) -> bool:
    return not classes.isdisjoint(class_names(module))
