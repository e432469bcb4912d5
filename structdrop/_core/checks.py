"""Validators of users' arguments. Each error names the argument, its value and the fix."""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import TypeVar

import torch

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)

BlockSize = int | Sequence[int]

# On each axis. Kernels multiply a block's size by strides and counts, in integers of a fixed width.
LARGEST_BLOCK = 2**16

_Choice = TypeVar("_Choice", bound=str)


def check_choice(name: str, value: object, choices: tuple[_Choice, ...], others: str = "") -> _Choice:
    for choice in choices:
        if value == choice:
            return choice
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


def check_max_saliency(bound: float) -> float:
    if not is_number(bound):
        raise TypeError(f"max_saliency={bound!r} is not a number; pass a float, or math.inf for no bound")
    if not bound > 0:
        raise ValueError(f"max_saliency={bound!r} is not positive; pass a float, or math.inf for no bound")
    return float(bound)


def check_tensor(x: torch.Tensor, name: str = "x") -> torch.Tensor:
    """All that a layer asks of its input in eval mode."""
    if not isinstance(x, torch.Tensor):
        if isinstance(x, torch.fx.Proxy):
            raise TypeError(
                "torch.fx would freeze this function's training flag and p; call a layer instead, "
                "which torch.fx keeps as a leaf module"
            )
        raise TypeError(f"{name} is a {type(x).__name__}; pass a tensor")
    return x


def check_input(x: torch.Tensor) -> None:
    """What the kernels ask of it."""
    if not isinstance(x, torch.Tensor) or x.dtype not in DTYPES:
        check_tensor(x)
        raise TypeError(f"x has dtype {x.dtype}; convert it to float32, bfloat16, float16 or float64")
    if x.layout != torch.strided or x.is_nested:
        raise TypeError("x is a sparse or nested tensor; pass a dense one")


def check_model(model: torch.nn.Module) -> torch.nn.Module:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; pass an nn.Module")
    return model


def check_count(name: str, value: int, least: int) -> int:
    if not _is_whole(value):
        raise TypeError(f"{name}={value!r} is not an integer; pass an int")
    if value < least:
        raise ValueError(f"{name}={value!r} is too small; use {least} or more")
    return as_int(value)


def check_sizes(name: str, value: BlockSize) -> tuple[int, ...]:
    """An int, or any sequence of 1 to 3 of them."""
    if type(value) is int and value >= 1:
        return (value,)
    sizes = []
    for size in value if isinstance(value, Sequence) else (value,):
        if not _is_whole(size):
            raise TypeError(f"{name}={value!r} is not an integer; pass an int, or one int per axis")
        if size < 1:
            raise ValueError(f"{name}={value!r} is too small; use 1 or more")
        sizes.append(as_int(size))
    if not 1 <= len(sizes) <= 3:
        raise ValueError(f"{name}={value!r} has {len(sizes)} axes; give 1, 2 or 3")
    return tuple(sizes)


def check_block(block_size: BlockSize) -> tuple[int, ...]:
    block = check_sizes("block_size", block_size)
    if any(size > LARGEST_BLOCK for size in block):
        raise ValueError(f"block_size={block_size!r} is too large; use at most {LARGEST_BLOCK} on each axis")
    return block


def as_int(value: int) -> int:
    """NumPy's integers become Python's. A tracer's symbolic ones stay symbolic."""
    return value if isinstance(value, (int, torch.SymInt)) else int(value)


def _is_whole(value: object) -> bool:
    return isinstance(value, (int, Integral, torch.SymInt)) and not isinstance(value, bool)
