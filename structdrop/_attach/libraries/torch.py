"""torch.nn's modules, and so the models that users write by hand."""

import inspect
import math
import re
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Proxy

from ..._core.torch_internals import BatchNorm
from ..._layers import attention
from ..._layers.modules import Layer
from ..changes import Changes
from ..introspection import names_in_forward, parameters
from ..nodes import Node
from ..runtime.arguments import Padding
from ..runtime.attention import AttentionSite, real_keys
from ..runtime.hooks import Stored
from .base import SEQUENCE, Family, Library

_LAYER = "torch.nn.modules.transformer.Transformer{}Layer"
_TOKENS = Family(SEQUENCE, marks="padded")
_MASKS = ("attention_mask", "tgt_key_padding_mask", "src_key_padding_mask", "key_padding_mask")
_SECOND_SEQUENCE = re.compile(r"(mem|enc|context|cross|source|src)(?!.*(mask|len|pos|causal))\w*")
MULTIHEAD_ARGUMENTS = list(inspect.signature(F.multi_head_attention_forward).parameters)


class Torch(Library):
    package = "torch"
    is_regular = False
    families = {
        _LAYER.format("Encoder"): _TOKENS._replace(padding="src_key_padding_mask", is_causal=False),
        _LAYER.format("Decoder"): _TOKENS._replace(padding="tgt_key_padding_mask", is_causal=True),
    }

    def padding(self, holder: Node, site: Node) -> Padding | None:
        names = list(parameters(type(holder.module)))
        name = next((name for name in _MASKS if name in names), None)
        marks = "real" if name == "attention_mask" else "padded"
        if name in _MASKS[2:] and any(map(_SECOND_SEQUENCE.fullmatch, names[1:])):
            marks = "unknown"  # it may well be the other sequence's
        return Padding.of(holder.module, name, marks=marks) if name else None

    def attention_site(self, node: Node) -> AttentionSite | None:
        module = node.module
        if isinstance(module, nn.MultiheadAttention):
            if module.bias_k is not None or module.add_zero_attn:
                raise ValueError(
                    f"attention=True cannot serve {node}, which has add_bias_kv or add_zero_attn; "
                    "leave its block out with exclude="
                )
            return MultiheadSite(node.name)
        calls_torchs = "scaled_dot_product_attention" in names_in_forward(type(module))
        return AttentionSite(node.name) if calls_torchs else None

    def guard(self, root: Node, sites: list[tuple[Node, Layer]], changes: Changes) -> None:
        for block in [node.block for node, _ in sites if isinstance(node.module, BatchNorm) and node.block][
            :1
        ]:
            changes.add_hooks(block.module, RefusesQuantisation())


@dataclass(eq=False)
class RefusesQuantisation(Stored):
    """A forward pre-hook. FX quantisation folds a BatchNorm into its convolution, which would lose a site."""

    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if args and isinstance(args[0], Proxy) and "Quantization" in type(args[0].tracer).__name__:
            raise TypeError('quantize_fx would lose the sites on BatchNorms; attach with where="block"')


class MultiheadSite(AttentionSite):
    """`nn.MultiheadAttention` does all its work in one function, so this does the projections too."""

    def function(self) -> Any:
        return F.multi_head_attention_forward

    def attend(self, layer: nn.Module, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
        given = dict(zip(MULTIHEAD_ARGUMENTS, args, strict=False)) | kwargs
        is_batched, heads = given["query"].dim() == 3, given["num_heads"]
        query, key, value = _projected(given)
        mask, padding = given.get("attn_mask"), given.get("key_padding_mask")
        # As in torch, the flag is only a promise that the mask is causal.
        causal = bool(given.get("is_causal")) and mask is not None and padding is None
        if mask is not None and mask.dim() == 3:
            mask = mask.unflatten(0, (-1, heads))
        if padding is not None:
            padding = padding.reshape(-1, 1, 1, key.shape[2])
        terms = [_as_scores(each, query) for each in (None if causal else mask, padding) if each is not None]
        real = real_keys(layer, query, key, terms[-1]) if padding is not None and self.reads_padding else None
        scores = sum(terms[1:], terms[0]) if terms else None
        inputs = attention.checked_inputs(query, key, value, scores, real, causal, None, False)
        if given.get("need_weights", True):
            out, weights = attention.attend_in_steps(layer, inputs)
            weights = weights.mean(1) if given.get("average_attn_weights", True) else weights
        else:
            out, weights = attention.attend(layer, inputs), None
        out = F.linear(out.permute(2, 0, 1, 3).flatten(2), given["out_proj_weight"], given["out_proj_bias"])
        return (out, weights) if is_batched else (out[:, 0], None if weights is None else weights[0])


def _projected(given: dict[str, Any]) -> list[Tensor]:
    """The query, key and value as `(N, heads, T, C / heads)`, from `(T, N, C)` or `(T, C)`."""
    if given.get("use_separate_proj_weight"):
        weights = [given[f"{name}_proj_weight"] for name in "qkv"]
    else:
        weights = given["in_proj_weight"].chunk(3)
    biases = [None] * 3 if given["in_proj_bias"] is None else given["in_proj_bias"].chunk(3)
    made = map(F.linear, (given["query"], given["key"], given["value"]), weights, biases)
    batched = (each if each.dim() == 3 else each[:, None] for each in made)
    return [each.unflatten(2, (given["num_heads"], -1)).permute(1, 2, 0, 3) for each in batched]


def _as_scores(mask: Tensor, like: Tensor) -> Tensor:
    """torch.nn's boolean masks are true where a key is hidden."""
    return mask if mask.is_floating_point() else torch.where(mask, -math.inf, 0.0).to(like.dtype)
