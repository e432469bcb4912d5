"""Runs one input of `fused.attention` through a backend and through the reference, forward and backward."""

from typing import Any

import torch
from torch import Tensor

from .. import fused
from .._backends import first_use, use_backend
from .._verification.agreement import assert_attention_agrees
from .attention_cases import AttentionCase


def compare_attention(case: AttentionCase, backend: str, device: torch.device) -> None:
    """Raise an AssertionError unless the backend gives the reference's output and gradients."""
    with first_use.unchecked():
        actual, expected = (outcome(case, each, device) for each in (backend, "reference"))
    assert_attention_agrees(actual, expected, case.dtype)


def outcome(case: AttentionCase, backend: str, device: torch.device) -> dict[str, Tensor]:
    torch.manual_seed(0)
    tensors = {name: each.to(device) for name, each in _tensors(case).items()}
    learned = {name: each.requires_grad_() for name, each in tensors.items() if each.is_floating_point()}
    arguments: dict[str, Any] = {**tensors, "is_causal": case.causal, "enable_gqa": case.grouped}
    with use_backend(backend):
        out = fused.attention(case.layer(), **arguments)
        if case.padded:  # what a padded query returns is unspecified
            out = out * tensors["attention_mask"][:, None, :, None]
        gradients = torch.autograd.grad(out, list(learned.values()), torch.randn(out.shape).to(out))
    names = [f"gradient of {name}" for name in learned]
    return {"output": out.detach(), **dict(zip(names, gradients, strict=True))}


def _tensors(case: AttentionCase) -> dict[str, Tensor]:
    """The tensors among the arguments of `fused.attention`, on the CPU."""
    samples, heads, queries, keys = case.shape

    def tokens(length: int, heads: int) -> Tensor:
        return torch.randn(samples, length, heads, case.head_size).to(case.dtype).transpose(1, 2)

    key_heads = 1 if case.grouped else heads
    tensors = {
        "query": tokens(queries, heads),
        "key": tokens(keys, key_heads),
        "value": tokens(keys, key_heads),
    }
    if case.attn_mask == "learned":
        tensors["attn_mask"] = torch.randn(1, heads, queries, keys).to(case.dtype)
    elif case.attn_mask == "boolean":
        tensors["attn_mask"] = torch.rand(samples, 1, queries, keys) > 0.3
        tensors["attn_mask"][:, :, 1] = False  # a query that sees no key
    if case.padded:
        real = tensors["attention_mask"] = torch.ones(samples, keys, dtype=torch.bool)
        real[0, 2 * keys // 3 :] = real[-1, :2] = False
    return tensors
