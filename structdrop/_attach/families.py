"""The blocks that `attach` knows. Classes are given by name, so that no library is imported."""

from typing import NamedTuple

from torch import nn

from .._checks import full_name

# What a block returns, beside the layouts that are strings: (N, T, C), as a sequence or as patches.
SEQUENCE = "sequence"
PATCHES = "patches"


class Family(NamedTuple):
    """Blocks that are built alike. A path is a dotted attribute name, and starts at the block."""

    blocks: tuple[str, ...]
    output: str = "NCHW"  # "NCHW", "NHWC", SEQUENCE or PATCHES
    mixed: bool = False  # whether maps of both orders occur in and between the blocks
    width: str | None = None  # the path to C, for tokens
    heads: str | None = None  # the path to the number of heads, for a SEQUENCE
    batch_first: str | None = None  # the path to that flag, where the block has one
    padding: str | None = None  # the argument with the padding; a SEQUENCE without one uses its model's
    mask: str | None = None  # an argument that may hold a causal mask
    grid_argument: str | None = None  # the argument that holds the patches' (H, W), or else
    patches: str | None = None  # the path, from the model, to the convolution that cuts the patches
    attention: str | None = None  # the path to the self-attention, where `attention=True` can serve it
    attention_dropout: str | None = None  # the path to its nn.Dropout, which fused attention never calls


def _timm(*names: str) -> tuple[str, ...]:
    return tuple(f"timm.models.{name}" for name in names)


def _transformers(**classes: str) -> tuple[str, ...]:
    return tuple(f"transformers.models.{model}.modeling_{model}.{name}" for model, name in classes.items())


def _encoder(blocks: tuple[str, ...], attention: str, dropout: str | None = None) -> Family:
    """Layers of transformers whose attention goes through its `AttentionInterface`."""
    return Family(
        blocks,
        SEQUENCE,
        width=f"{attention}.config.hidden_size",
        heads=f"{attention}.config.num_attention_heads",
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
        width="attn.proj.out_features",
        grid_argument="feat_size",
        attention="attn",
        attention_dropout="attn.attn_drop",
    ),
    Family(
        _timm("vision_transformer.Block", "vision_transformer.ResPostBlock"),
        PATCHES,
        width="attn.proj.out_features",
        padding="attn_mask",
        mask="attn_mask",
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
        width="output.dense.out_features",
        heads="attention.self.num_attention_heads",
    ),
    Family(
        _transformers(mpnet="MPNetLayer"),
        SEQUENCE,
        width="output.dense.out_features",
        heads="attention.attn.num_attention_heads",
    ),
    Family(
        ("torch.nn.modules.transformer.TransformerEncoderLayer",),
        SEQUENCE,
        width="self_attn.embed_dim",
        heads="self_attn.num_heads",
        batch_first="self_attn.batch_first",
        padding="src_key_padding_mask",
        mask="src_mask",
    ),
)

_BY_CLASS = {block: family for family in FAMILIES for block in family.blocks}


def class_names(module: nn.Module) -> list[str]:
    """Of the module's class, and then of its bases."""
    return [full_name(kind) for kind in type(module).__mro__]


def libraries(module: nn.Module) -> set[str]:
    """Those that define the module's class or one of its bases."""
    return {name.partition(".")[0] for name in class_names(module)} & {"timm", "torchvision", "transformers"}


def is_whole_model(module: nn.Module) -> bool:
    """Whether it is a model of transformers or of timm, and not a part of one."""
    in_timm = "timm" in libraries(module) and hasattr(module, "forward_features")
    return in_timm or "transformers.modeling_utils.PreTrainedModel" in class_names(module)


def family_of(module: nn.Module) -> Family | None:
    return next((_BY_CLASS[name] for name in class_names(module) if name in _BY_CLASS), None)
