"""transformers' models."""

import inspect
import re
import sys
from collections.abc import Callable
from copy import copy as shallow_copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..._core.torch_internals import LOAD_STATE
from ..._layers import attention
from ..._layers.modules import Layer
from ..changes import Changes
from ..introspection import class_names, names_in_forward, parameters
from ..nodes import Node
from ..runtime.arguments import Args, Kwargs, Padding
from ..runtime.attention import real_keys
from ..runtime.calls import in_open_calls
from ..runtime.hooks import Stored, replace
from ..runtime.site import Site
from ..runtime.site_guard import descend
from .base import PATCHES, SEQUENCE, Family, Library
from .saving import KeepsThePlan

LEAST_VERSION = "5.13"

_NAME = "structdrop"
# The table of the library's attention functions, and the arguments to them that `attend` does not take.
_SHARED = "ALL_ATTENTION_FUNCTIONS"
_FURTHER_TERMS = {"block_indices", "cu_seq_lens_q", "indices", "s_aux", "sinks"}
# The attribute through which a layer calls torch's checkpoint.
_CHECKPOINT = "_gradient_checkpointing_func"
# What a decoder computes from its encoder's tokens.
_CROSS_KEYS = re.compile(
    r"(cross_?att\w+|encoder_attn|EncDecAttention)\.(self\.)?(k|v|key|value|[kv]_proj|c_attn)$"
)


def _named(names: str) -> list[str]:
    """Full names, from such as "bert.BertLayer"."""
    pairs = (name.split(".") for name in names.split())
    return [f"transformers.models.{model}.modeling_{model}.{kind}" for model, kind in pairs]


_TEXT = Family(SEQUENCE, padding="attention_mask")
_FAMILIES = {
    "vit.ViTLayer deit.DeiTLayer dinov2.Dinov2Layer dinov2_with_registers.Dinov2WithRegistersLayer": (
        _TEXT._replace(output=PATCHES)
    ),
    "bert.BertLayer camembert.CamembertLayer electra.ElectraLayer ernie.ErnieLayer roberta.RobertaLayer "
    "xlm_roberta.XLMRobertaLayer": _TEXT._replace(idle="attention.self.dropout"),
    "distilbert.TransformerBlock": _TEXT._replace(idle="attention.dropout"),
    "albert.AlbertLayer": _TEXT._replace(idle="attention.attention_dropout"),
    "modernbert.ModernBertEncoderLayer": _TEXT,
    "deberta_v2.DebertaV2Layer": _TEXT._replace(marks="binary", probabilities="attention.self.dropout"),
    "mpnet.MPNetLayer": Family(SEQUENCE, probabilities="attention.attn.dropout"),
}


@dataclass(eq=False)
class CarryIntoCheckpoints(Stored):
    """A forward pre-hook. A checkpointed layer is run again without its hooks, so the open calls go along.

    Checkpointing may be turned on at any time, which is why this is not done once by `attach`.
    """

    paths: list[str]  # from the hooked module to such layers

    def __call__(self, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        if torch.compiler.is_compiling():
            return  # a graph that is run again has its inputs
        for layer in (descend(module, path) for path in self.paths):  # None for one that has been removed
            checkpoint = getattr(layer, "__dict__", {}).get(_CHECKPOINT)
            if checkpoint is not None and not isinstance(checkpoint, Carrying):
                replace(layer, _CHECKPOINT, Carrying(checkpoint))


@dataclass(eq=False)
class Carrying(Stored):
    """Stands in for a checkpoint function, and runs its function in the calls that are open now."""

    checkpoint: Callable[..., Any]

    def __call__(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        function = function if torch.compiler.is_compiling() else in_open_calls(function)
        return self.checkpoint(function, *args, **kwargs)


class Transformers(Library):
    package = "transformers"
    is_for_any_input = True
    model_method = "save_pretrained"
    carrier = CarryIntoCheckpoints
    attention_calls = Library.attention_calls | {_SHARED}
    families = {name: family for names, family in _FAMILIES.items() for name in _named(names)}
    whole_blocks = set(_named("mobilevit.MobileViTLayer mobilevitv2.MobileViTV2Layer"))
    off_the_grid = set(_named("hiera.HieraLayer vit_mae.ViTMAELayer yolos.YolosLayer"))
    batch_second = set(_named("xlnet.XLNetLayer"))
    linears = {"transformers.pytorch_utils.Conv1D"}  # GPT-2's

    def check_version(self) -> None:
        from packaging.version import Version

        version = sys.modules["transformers"].__version__
        if Version(version) < Version(LEAST_VERSION):
            raise ValueError(
                f"attach needs transformers {LEAST_VERSION} or later, but {version} is installed; "
                f"run pip install 'transformers>={LEAST_VERSION}'"
            )

    def is_block(self, module: nn.Module) -> bool:
        return "transformers.modeling_layers.GradientCheckpointingLayer" in class_names(type(module))

    def is_causal(self, node: Node) -> bool | None:
        if not node.is_model:
            return super().is_causal(node)
        # As in CLIP's text tower, whose layers are also those of its image tower.
        names = names_in_forward(type(node.module))
        return ("create_causal_mask" in names and "create_bidirectional_mask" not in names) or None

    def padding(self, holder: Node, site: Node) -> Padding | None:
        """A model's own mask, or a block's if it uses the shared attention. Others vary in form."""
        if _CROSS_KEYS.search(site.name):
            raise ValueError(
                f"{site} returns the encoder's tokens, whose padding differs; leave it out with exclude="
            )
        module, inside = holder.module, site.path_from(holder)
        if "attention_mask" not in parameters(type(module)):
            return None
        if not holder.is_model:
            files = (kind.__module__ for kind in type(module).__mro__)
            own = next((vars(sys.modules[f]) for f in files if f.startswith("transformers.models.")), {})
            shares = _SHARED in own and getattr(holder.tower.module, "_supports_sdpa", False)
            return Padding.of(module, "attention_mask") if holder.is_block and shares else None
        if module.main_input_name != "input_ids" and hasattr(module, "_get_feature_vector_attention_mask"):
            # An adapter shortens the frames again, at the end of the base model.
            takes = inspect.signature(module._get_feature_vector_attention_mask).parameters
            is_before = "add_adapter" in takes and module.base_model is module and "adapter" not in inside
            options = {"add_adapter": False} if is_before else {}
            return WaveformPadding.of(module, "attention_mask", model=module, options=options)
        pads_further = hasattr(module, "_pad_to_window_size") or hasattr(module, "_pad_to_block_size")
        return (WindowPadding if pads_further else Padding).of(module, "attention_mask")

    def attention_site(self, node: Node) -> Site | None:
        config, names = vars(node.module).get("config"), names_in_forward(type(node.module))
        is_capped = getattr(config, "attn_logit_softcapping", None) is not None
        if config is None or _SHARED not in names or is_capped or names & _FURTHER_TERMS:
            return None
        _check_implementation(_own_config(config))
        return RoutedAttention(node.name)

    def simplify(self, copy: nn.Module) -> None:
        config = vars(copy).get("config")
        if getattr(config, "_attn_implementation", None) not in (None, "sdpa", "eager"):
            config = vars(copy)["config"] = shallow_copy(_own_config(config))
            vars(config)["_attn_implementation_internal"] = "sdpa"  # the setter would reach shared parts

    def other_names(self, model: Any, site: str) -> list[str]:
        """A model with a head holds the bare one under a prefix, such as "bert"."""
        prefix = getattr(model, "base_model_prefix", "")
        return [f"{prefix}.{site}", site.removeprefix(f"{prefix}.")]

    def guard(self, root: Node, sites: list[tuple[Node, Layer]], changes: Changes) -> None:
        if any(node.library.package in ("transformers", "peft") for node in root.downwards):
            changes.add(lambda: replace(root.module, LOAD_STATE, KeepsThePlan(root.module)))


@dataclass(eq=False)
class WaveformPadding(Padding):
    """The `attention_mask` of an audio model, which can work out that of its frames."""

    model: Any = None
    options: Any = None

    def real_keys(self, mask: Tensor, length: int) -> Tensor:
        if mask.shape[1] == length:
            return mask != 0
        return self.model._get_feature_vector_attention_mask(length, mask.long(), **self.options)


class WindowPadding(Padding):
    """The `attention_mask` of a model that pads its input further, to a whole number of windows."""

    def real_keys(self, mask: Tensor, length: int) -> Tensor:
        return nn.functional.pad(mask != 0, (0, max(length - mask.shape[1], 0)))


@dataclass(eq=False)
class RoutedAttention(Site):
    """A site in a module that looks its attention function up by the name in its config."""

    model_flag = "output_attentions"

    at: str = "attention"

    def put_on(self, module: Any) -> None:
        replace(module, "config", RoutingConfig(module.config, module.get_submodule(self.path), self))

    def is_on(self, module: nn.Module) -> bool:
        return isinstance(vars(module).get("config"), RoutingConfig)


@dataclass(eq=False)
class RoutingConfig(Stored):
    """Stands in for the `config` of an attention module, and names `attend` while the layer trains.

    The model's own config is left alone: it is saved with the model, may be shared with other models, and
    decides the form of the masks.
    """

    config: Any
    layer: nn.Module
    site: RoutedAttention

    def __post_init__(self) -> None:
        from transformers import AttentionInterface

        AttentionInterface.register(_NAME, attend)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "config":
            raise AttributeError(name)
        return getattr(self.config, name)

    @property
    def _attn_implementation(self) -> str:
        if not self.layer.training:
            return self.config._attn_implementation
        _check_implementation(self.config)
        return _NAME


def _own_config(config: Any) -> Any:
    return config.config if isinstance(config, RoutingConfig) else config


def _check_implementation(config: Any) -> None:
    """Raise unless it is sdpa or eager. Others pass windows outside the mask, where `attend` misses them."""
    if config._attn_implementation not in ("sdpa", "eager"):
        raise ValueError(
            f"attention=True cannot stand in for attn_implementation={config._attn_implementation!r}; "
            "call model.set_attn_implementation('sdpa') first"
        )


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    output_attentions: bool | None = None,
    **_: Any,
) -> tuple[Tensor, Tensor | None]:
    """transformers' attention on `(N, heads, T, C / heads)`, with the layer in the place of its dropout."""
    site, config, mask = module.config.site, module.config.config, attention_mask
    layer = site.layer_in(module)
    site.note_run()
    # With no mask, one query is the last token, and sees all keys. Several are the first tokens.
    causal = mask is None and query.shape[2] > 1 and (module.is_causal if is_causal is None else is_causal)
    real = real_keys(layer, query, key, mask) if site.reads_padding else None
    if position_bias is not None and mask is not None:
        mask = position_bias + mask if mask.is_floating_point() else position_bias.where(mask, -torch.inf)
    mask = position_bias if mask is None else mask
    inputs = attention.checked_inputs(query, key, value, mask, real, bool(causal), scaling, enable_gqa=True)
    if output_attentions is None and site.flag is not None:
        output_attentions = site.flag.read((), {})
    if config.output_attentions if output_attentions is None else output_attentions:
        out, weights = attention.attend_in_steps(layer, inputs)
    else:
        out, weights = attention.attend(layer, inputs), None
    return out.transpose(1, 2).contiguous(), weights
