"""What a layer computes, apart from any tensor: its arguments, checked and frozen."""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import NamedTuple

import torch

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)

# Tensors that have memory of their own, unlike a tracer's.
PLAIN = (torch.Tensor, torch.nn.Parameter)

BlockSize = int | Sequence[int]

# `p` as a float, or as a 0-dim float64 tensor, which a compiled or captured graph reads afresh on each run.
Rate = float | torch.Tensor

# 0.29 * 100 is 28.999999999999996. Times this, it rounds down to 29.
ROUNDING_SLACK = 1 + 2.0**-40


class Spec(NamedTuple):
    """One method of dropping. The fields are also the operators' trailing arguments."""

    salient: bool  # whether |x| sets an element's chance of being a seed
    block: tuple[int, ...]  # one size for every axis, or one for each
    share: str  # "none", "channels" or "batch": what has one mask in common
    rate: str  # "fraction" or "seed"; or "torchvision", "timm" or "dropblock" for that peer's geometry
    rescale: str  # "plane", "batch", "none", or "expected" for 1 / (1 - p)
    gain: float = 1.0  # multiplies the seed rate, unless p is a fraction


DROPOUT = Spec(salient=False, block=(1,), share="none", rate="fraction", rescale="expected")


def block_spec(block_size: BlockSize, rate: str, rescale: str, salient: bool = False) -> Spec:
    """The spec of a layer with one mask for each plane."""
    check_choice("rate", rate, ("fraction", "seed"))
    check_choice("rescale", rescale, ("plane", "batch", "none"))
    return Spec(salient, check_sizes("block_size", block_size), "none", rate, rescale)


def shared_spec(block_size: BlockSize, rate: str, rescale: str, share: str) -> Spec:
    """The spec of a layer whose planes have a mask in common."""
    check_choice("share", share, ("channels", "batch"))
    return Spec(False, block_spec(block_size, rate, rescale).block, share, rate, rescale)


def wide_dtype(x: torch.Tensor) -> torch.dtype:
    """The dtype of arithmetic on `x`, and of its scales."""
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def check_choice(name: str, value: object, choices: tuple[str, ...], others: str = "") -> None:
    if value not in choices:
        raise ValueError(f"{name}={value!r} is not known; use one of {', '.join(map(repr, choices))}{others}")


def check_flag(name: str, value: bool) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name}={value!r} is not a bool; pass True or False")
    return value


def full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def is_number(value: object) -> bool:
    return isinstance(value, float) or (isinstance(value, Real) and not isinstance(value, bool))


def check_p(p: float) -> float:
    if not is_number(p):
        raise TypeError(f"p={p!r} is not a number; pass a float from 0 to 1")
    if not 0 <= p <= 1:
        raise ValueError(f"p={p!r} is not a probability; pass a float from 0 to 1")
    return float(p)


def check_input(x: torch.Tensor) -> None:
    if not isinstance(x, torch.Tensor):
        if isinstance(x, torch.fx.Proxy):
            raise TypeError("torch.fx would freeze the layer's mode and p; trace with torch.export instead")
        raise TypeError(f"x is a {type(x).__name__}; pass a tensor")
    if x.dtype not in DTYPES:
        raise TypeError(f"x has dtype {x.dtype}; convert it to float32, bfloat16, float16 or float64")
    if x.layout != torch.strided or x.is_nested:
        raise TypeError("x is a sparse or nested tensor; pass a dense one")


def check_model(model: torch.nn.Module) -> torch.nn.Module:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; pass an nn.Module")
    return model


def check_count(name: str, value: int, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, Integral)):
        raise TypeError(f"{name}={value!r} is not whole; pass an int")
    if value < least:
        raise ValueError(f"{name}={value!r} is too small; use {least} or more")
    return int(value)


def check_sizes(name: str, value: BlockSize) -> tuple[int, ...]:
    if type(value) is int and value >= 1:
        return (value,)
    sizes = []
    for size in value if isinstance(value, (tuple, list)) else (value,):
        if isinstance(size, bool) or not isinstance(size, (int, Integral)):
            raise TypeError(f"{name}={value!r} is not whole; pass an int, or one int an axis")
        if size < 1:
            raise ValueError(f"{name}={value!r} is too small; use 1 or more")
        sizes.append(size if isinstance(size, int) else int(size))
    if not 1 <= len(sizes) <= 3:
        raise ValueError(f"{name}={value!r} has {len(sizes)} axes; give 1, 2 or 3")
    return tuple(sizes)
