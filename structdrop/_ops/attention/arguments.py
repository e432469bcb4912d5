"""Checks attention's arguments, before anything is drawn or launched."""

import math
import sys
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._backends.attention import Inputs
from ..._core.checks import DTYPES, check_flag, check_tensor, is_number
from ..._core.layouts import AttentionMap, check_attention_mask
from ..._core.torch_internals import constant_when_compiled
from . import axes
from .sharded import check_whole_sequences


def is_autocasting(x: Tensor) -> bool:
    if x.is_cpu or x.is_cuda:  # these are quick to ask, unlike `device.type`
        return torch.is_autocast_enabled("cpu" if x.is_cpu else "cuda")
    return _has_autocast(x.device.type) and torch.is_autocast_enabled(x.device.type)


@constant_when_compiled
def _has_autocast(device_type: str) -> bool:
    """The compiler of torch 2.11 cannot trace this question."""
    return torch.amp.is_autocast_available(device_type)


def checked_inputs(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    attention_mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Inputs:
    """With four axes, and cast as autocast would. `real` is still `attention_mask`, of any dtype."""
    query, key, value = (
        _checked_tokens(name, each) for name, each in (("query", query), ("key", key), ("value", value))
    )
    check_whole_sequences(query, key, value)
    for name, each in (("key", key), ("value", value)):
        _check_device(name, each, query)
        if each.dtype != query.dtype:
            raise TypeError(
                f"{name} has dtype {each.dtype} and query {query.dtype}; convert them to the same dtype"
            )
    if key.shape[-1] != query.shape[-1] or value.shape[-2] != key.shape[-2]:
        raise ValueError(
            f"{axes.shapes_of(query, key, value)}; pass (..., T, D), (..., S, D) and (..., S, any width)"
        )
    batch, (query, key, value) = axes.broadcast(query, key, value, check_flag("enable_gqa", enable_gqa))
    if query.shape[3] == 0:  # every product is then 0, as it is with one channel of zeros
        query, key = pad(query, (0, 1)), pad(key, (0, 1))
    shape = (*query.shape[:3], key.shape[2])

    check_flag("is_causal", is_causal)
    causal_bias = _is_causal_bias(attn_mask)
    if causal_bias:
        attn_mask = _mask_of_bias(attn_mask, query)
        is_causal = is_causal or attn_mask is None
    if attn_mask is not None:
        attn_mask = axes.broadcast_mask(_checked_attn_mask(attn_mask, query, (*batch, *shape[2:])), batch)
    if attention_mask is not None:
        if query.shape[2] != key.shape[2]:
            raise ValueError(
                f"attention_mask marks both queries and keys, but there are {query.shape[2]} queries and "
                f"{key.shape[2]} keys; mask padded keys with attn_mask instead"
            )
        check_attention_mask(attention_mask, query[..., :1].expand(shape), AttentionMap())
        attention_mask = attention_mask.detach()
    return Inputs(
        query,
        key,
        value,
        attn_mask,
        attention_mask,
        _checked_scale(scale),
        is_causal,
        batch=None if len(batch) == 2 else batch,
        causal_bias=causal_bias,
    )


def _checked_tokens(name: str, x: Tensor) -> Tensor:
    if check_tensor(x, name).dtype not in DTYPES:
        raise TypeError(f"{name} has dtype {x.dtype}; convert it to float32, bfloat16, float16 or float64")
    if x.layout != torch.strided or x.is_nested:
        raise TypeError(f"{name} is a sparse or nested tensor; pass a dense one")
    if x.dim() < 2:
        raise ValueError(
            f"{name} has shape {tuple(x.shape)}; pass (..., tokens, D), such as (N, heads, T, D)"
        )
    if x.dtype != torch.float64 and is_autocasting(x):
        return x.to(torch.get_autocast_dtype(x.device.type))
    return x


def _check_device(name: str, x: Tensor, query: Tensor) -> None:
    if x.device != query.device:
        raise ValueError(f"{name} is on {x.device}; move it to {query.device}, where query is")


def _is_causal_bias(attn_mask: object) -> bool:
    """Whether it is one of `torch.nn.attention.bias`'s. That takes seconds to import, so this does not."""
    if attn_mask is None or type(attn_mask) is Tensor:
        return False
    module = sys.modules.get("torch.nn.attention.bias")
    return module is not None and isinstance(attn_mask, module.CausalBias)


def _mask_of_bias(bias: Any, query: Tensor) -> Tensor | None:
    """What a causal bias stands for, since its own elements mean nothing. None is `is_causal=True`."""
    queries, keys = bias.seq_len_q, bias.seq_len_kv
    if queries == keys or bias.variant.name == "UPPER_LEFT":
        return None
    return query.new_ones(queries, keys, dtype=torch.bool).tril_(keys - queries)


def _checked_attn_mask(attn_mask: Tensor, query: Tensor, shape: tuple[int, ...]) -> Tensor:
    _check_device("attn_mask", check_tensor(attn_mask, "attn_mask"), query)
    if attn_mask.dtype not in (torch.bool, *DTYPES) or attn_mask.layout != torch.strided:
        raise TypeError(
            f"attn_mask is sparse or has dtype {attn_mask.dtype}; pass a dense one, either True where a "
            "query may see a key or floats to add to the scores"
        )
    lengths = zip(attn_mask.shape[::-1], shape[::-1], strict=False)
    if attn_mask.dim() > len(shape) or any(length != 1 and length != full for length, full in lengths):
        raise ValueError(
            f"attn_mask has shape {tuple(attn_mask.shape)}, which does not broadcast to the scores' {shape}; "
            "pass an (N, T) padding mask as attention_mask instead"
        )
    if attn_mask.dtype not in (torch.bool, torch.float32, query.dtype):
        attn_mask = attn_mask.to(torch.promote_types(query.dtype, torch.float32))
    return attn_mask


def _checked_scale(scale: float | None) -> float | None:
    if scale is None:
        return None
    if isinstance(scale, Tensor) and scale.dim() == 0 and not scale.requires_grad:  # as torch takes it
        scale = scale.item()
    if not (is_number(scale) or isinstance(scale, torch.SymFloat)):
        raise TypeError(
            f"scale={scale!r} is not a number; pass a float, or multiply query by a learned scale"
        )
    if not torch.compiler.is_compiling() and not math.isfinite(scale):
        raise ValueError(f"scale={scale!r} is not finite; pass a finite float")
    return float(scale)
