"""Runs one input through a backend and through the reference, forward and backward."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from .. import functional, fused
from .._backends import first_use, use_backend
from .._core.layouts import check_layout
from .._layers.modules import AttentionDropout, Layer
from .._ops import fusible_drop
from .._ops.draw import new_draw
from .._ops.drop_add_relu import affine_drop_add_relu
from .._ops.norm_add_relu import affine_add_relu
from .._verification.agreement import assert_same, assert_sums_agree, exact_affine, real_tokens_for, spoil

Arrange = Callable[[Tensor], Tensor]

_EXACT = ("output", "gradient", "residual's gradient")


def contiguous(x: Tensor) -> Tensor:
    return x.contiguous()


def channels_last(x: Tensor) -> Tensor:
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


class Case(NamedTuple):
    name: str
    layer: Callable[[], Layer]
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.bfloat16
    arrange: Arrange = contiguous  # gives the input, the residual and the gradient their strides
    fused: Literal["relu", "add_relu", "affine_add_relu", "branch", "affine_branch", "mask"] | None = None
    padded: bool = False
    varying: bool = False  # whether the backend has seen maps change their size

    def __str__(self) -> str:
        words = [
            "x".join(map(str, self.shape)),
            str(self.dtype).removeprefix("torch."),
            self.arrange.__name__,
        ]
        return f"{self.name}: {', '.join(words + ([self.fused] if self.fused else []))}"


def compare(case: Case, backend: str, device: torch.device) -> None:
    """Raise an AssertionError unless the backend drops what the reference does, and gives its values."""
    with first_use.unchecked():
        actual, expected = (outcome(case, each, device) for each in (backend, "reference"))
    assert_same(actual, {name: expected.pop(name) for name in list(expected) if name in _EXACT})
    assert_sums_agree(actual, expected, case.dtype)  # a layer vector's gradient


def outcome(case: Case, backend: str, device: torch.device) -> dict[str, Tensor]:
    torch.manual_seed(0)
    layer = case.layer().to(device)
    values, others = (torch.randn(case.shape).to(device, case.dtype) for _ in range(2))
    if not isinstance(layer, AttentionDropout):
        spoil(values)
    leaf = case.arrange(values).requires_grad_()
    # One tensor serves as the residual and as the gradient, since some cases spread over gigabytes.
    other = case.arrange(others)
    x = leaf.clone() if layer.inplace else leaf
    leaves = {"gradient": leaf}
    with use_backend(backend), _general_kernels(x) if case.varying else _fitted_kernels():
        if case.fused == "affine_add_relu":
            y = affine_add_relu(other, exact_affine(x.shape[1]).to(device), x, layer._request(x))
        elif case.fused in ("branch", "affine_branch"):
            residual = leaves["residual's gradient"] = other.detach().requires_grad_()
            if case.fused == "branch":
                y = fused.add_relu(layer, x, residual, where="branch")
            else:
                y = affine_drop_add_relu(x, exact_affine(x.shape[1]).to(device), residual, layer._request(x))
        elif case.fused == "mask":  # as in a compiled transformer
            spec, layout, settings, *_ = layer._request(x)
            y = fusible_drop.drop(x, new_draw(x, settings), spec, check_layout(layout, spec.block))
        elif case.fused:
            y = fused.add_relu(layer, x, other if case.fused == "add_relu" else None)
        else:
            by_token = x.mT if getattr(layer, "layout", None) == "NCL" else x
            y = layer(x, real_tokens_for(len(x), by_token.shape[-2]).to(device)) if case.padded else layer(x)
        leaves |= {name: each for name, each in layer.named_parameters() if each.requires_grad}
        gradients = torch.autograd.grad(y, list(leaves.values()), other)
    return {"output": y.detach(), **dict(zip(leaves, gradients, strict=True))}


@contextmanager
def _fitted_kernels() -> Iterator[None]:
    """In deterministic mode the earlier cases' sizes do not count, and unwritten memory is NaN."""
    before = torch.are_deterministic_algorithms_enabled()
    warned = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before, warn_only=warned)


@contextmanager
def _general_kernels(x: Tensor) -> Iterator[None]:
    """Show the backend two close sizes, with as many channels."""
    for size in (80, 88):
        functional.dropout(x.new_ones(1, x.shape[1], size))
    yield
