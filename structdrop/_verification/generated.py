"""Makes the tensors and the draws of a trial, and runs its rounds."""

from collections.abc import Callable, Iterator, Sequence
from typing import overload

import torch
from torch import Generator, Tensor

from .._ops.draw import Draw
from .._ops.placement import ALIGNMENT

_P = 0.3

# A comparison of fewer elements than this is repeated on other values, up to a limit.
_ENOUGH_ELEMENTS = 2**12
_MOST_ROUNDS = 16
_MOST_FAILURES = 2
_PASSES_FOR_A_FAILURE = 5


def compare_in_rounds(compare: Callable[[Generator], None], elements: int, description: str) -> None:
    """A few rounds may fail, since backends can differ on a draw that is within rounding of its threshold.

    That is rare, so each failure must be outweighed by further passes. A race would fail again among those.
    """
    failures = 0
    passes_needed = min(-(-_ENOUGH_ELEMENTS // elements), _MOST_ROUNDS)
    generator = Generator().manual_seed(0)
    while passes_needed:
        try:
            compare(generator)
            passes_needed -= 1
        except AssertionError as error:
            failures += 1
            passes_needed += _PASSES_FOR_A_FAILURE
            if failures > _MOST_FAILURES:
                raise AssertionError(f"on {description}: {error}") from None


def shortened(length: int, least: int, period: int) -> int:
    """The least length from `least` on with the same remainder by `period`, unless `length` is shorter."""
    return min(length, least + (length - least) % period)


def normal(shape: Sequence[int], dtype: torch.dtype, generator: Generator) -> Tensor:
    return torch.randn(tuple(shape), dtype=torch.float32, generator=generator).to(dtype)


def empty_like(model: Tensor, shape: Sequence[int]) -> Tensor:
    """A tensor of `shape` with the device, dtype, alignment, memory order and gaps of `model`."""
    meta = torch.empty_strided(model.shape, model.stride(), device="meta")
    strides = model.stride()
    grows = any(new > old for new, old in zip(shape, model.shape, strict=True))
    if shape != model.shape and (grows or torch.empty_like(meta).stride() == strides):
        order = sorted(range(model.dim()), key=lambda axis: (-strides[axis], -model.shape[axis]))
        strides = torch.empty_permuted(tuple(shape), order, device="meta").stride()
    offset = model.data_ptr() % ALIGNMENT // model.itemsize
    reach = sum(stride * (length - 1) for stride, length in zip(strides, shape, strict=True))
    return model.new_empty(offset + reach + 1).as_strided(tuple(shape), strides, offset)


def without_repeats(x: Tensor) -> Tensor:
    """The part of an expanded tensor that can be written to."""
    return x[tuple(slice(None) if stride else slice(1) for stride in x.stride())]


@overload
def placed_like(model: Tensor, values: Tensor) -> Tensor: ...
@overload
def placed_like(model: None, values: Tensor) -> None: ...
def placed_like(model: Tensor | None, values: Tensor) -> Tensor | None:
    """`empty_like`, with the values written to it. If `model` is expanded, only some of them are kept."""
    return None if model is None else write(empty_like(model, values.shape), values)


def write(target: Tensor, values: Tensor) -> Tensor:
    writable = without_repeats(target)
    writable.copy_(values[tuple(map(slice, writable.shape))])
    return target


def on_cpu(x: Tensor | None) -> Tensor | None:
    return None if x is None else copied(x)


def copied(x: Tensor) -> Tensor:
    return x.to("cpu", copy=True, memory_format=torch.contiguous_format)


def new_draw(generator: Generator) -> Draw:
    """For the reference."""
    return Draw(torch.randint(-(2**63), 2**63 - 1, (), generator=generator), _P, None)


def both_ways(draw: Draw, model: Draw) -> Iterator[Draw]:
    """The draw on the device of `model`: with `p` given by value, and then in memory, as a graph gives it."""
    key, p = placed_like(model.key, draw.key), torch.tensor(draw.p, dtype=torch.float64)
    yield Draw(key, draw.p, None)
    yield Draw(key, 0.0, p.to(key.device) if model.live_p is None else placed_like(model.live_p, p))
