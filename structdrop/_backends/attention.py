"""What a backend's attention kernels are given, and what all of them need to prepare it.

A plane is one head of one sample, with a row for each of `T` queries and a column for each of `S` keys.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.geometry import Geometry
from .._core.masks import WORD
from .interface import Backend, Job, Launch, Operands


class Inputs(NamedTuple):
    """They may have any strides. `key` and `value` have the query's heads, or a divisor of that."""

    query: Tensor  # `(N, heads, T, D)`
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None  # boolean or additive, with 4 axes; it broadcasts to `(N, heads, T, S)`
    real: Tensor | None  # `(N, T)` dense flags: the tokens that are not padding
    softmax_scale: float | None
    causal: bool
    # What the caller gave, which no kernel needs:
    batch: tuple[int, ...] | None = None  # the output's axes before T, if they are not `(N, heads)`
    causal_bias: bool = False  # whether `attn_mask` was one of torch's causal bias objects

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """Of the probabilities."""
        samples, heads, queries, _ = self.query.shape
        return samples, heads, queries, self.key.shape[2]

    @property
    def factor(self) -> float:
        """What the products of queries and keys are multiplied by."""
        return self.query.shape[3] ** -0.5 if self.softmax_scale is None else self.softmax_scale

    @property
    def group(self) -> int:
        """How many of the query's heads share one of the key's."""
        return self.query.shape[1] // max(self.key.shape[1], 1)


class Results(NamedTuple):
    """What forward writes and backward reads. They mean the same on every backend.

    `log_sums` holds each row's log-sum-exp, which is infinity where a query sees no key. With an `attn_mask`
    it is two terms, the row's peak and the rest: a peak of -1e30 would swallow the rest if they were added.

    `mask` and `scale` are those of a block layer: `(N, heads, words of a plane)` and `(N, heads)`, with
    length 1 on an axis that shares them. In the per-token form each row has its own, so they are dense
    `(N, heads, T, ceil(S / 32))` and `(N, heads, T)`. There the bit of a hidden key may be anything.
    """

    out: Tensor  # as `new_tokens` lays it out
    log_sums: Tensor  # `(N, heads, terms, T)`
    mask: Tensor
    scale: Tensor

    @property
    def by_rows(self) -> bool:
        """Whether the mask and the scale are in the per-token form."""
        return self.mask.dim() == 4


class SalientDraw(NamedTuple):
    """How to draw ProbDropBlock's mask. The probabilities are never stored, so `operands.x` is a stand-in.

    In the per-token form the operands have one seed rate, and neither `counts` nor `padding`.
    """

    job: Job
    geometry: Geometry
    operands: Operands


class Gradients(NamedTuple):
    """The first three are laid out by `new_tokens`, with a head for each of the query's, in any dtype."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None = None


class AttentionKernels(ABC):
    """A backend's own way to attend. No tensor that it is given is empty."""

    def can_draw(self, inputs: Inputs, salient: SalientDraw) -> bool:
        """Whether `forward` takes this draw. Backward draws nothing, so it does not ask."""
        return True

    @abstractmethod
    def forward(self, inputs: Inputs, results: Results, salient: SalientDraw | None) -> None:
        """Fill `results`. Without `salient`, their mask and scale are filled already."""

    @abstractmethod
    def backward(self, inputs: Inputs, results: Results, d_out: Tensor, learns_mask: bool) -> Gradients:
        """With `learns_mask`, `attn_mask` gets a gradient too."""


class HasAttention(ABC):
    """A `Backend` with attention kernels of its own."""

    @abstractmethod
    def attention(self, inputs: Inputs, learns_mask: bool, by_rows: bool) -> AttentionKernels | None:
        """The kernels, if they take these inputs. `by_rows` is as `Results` has it."""

    def draw_attention_blocks(self, job: Job) -> Launch | None:
        """A `draw_mask` for uniform blocks that needs less memory on large planes, if it has one."""
        return None


def kernels_for(
    backend: Backend, inputs: Inputs, learns_mask: bool, by_rows: bool
) -> AttentionKernels | None:
    return backend.attention(inputs, learns_mask, by_rows) if isinstance(backend, HasAttention) else None


def new_tokens(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> Tensor:
    """`(N, heads, T, D)`, lying as `(N, T, heads, D)`, so that a model joins its heads with no copy."""
    _, heads, tokens, channels = shape
    return like.new_empty_strided(
        shape, (tokens * heads * channels, channels, heads * channels, 1), dtype=dtype
    )


def new_gradients(inputs: Inputs, dtype: torch.dtype | None = None) -> Gradients:
    samples, heads, _, _ = inputs.shape
    query, key, value = (
        new_tokens(each, (samples, heads, *each.shape[2:]), dtype)
        for each in (inputs.query, inputs.key, inputs.value)
    )
    return Gradients(query, key, value)


def as_bias(attn_mask: Tensor, keys: int, dtype: torch.dtype, alignment: int = 1) -> Tensor:
    """A new additive mask with adjacent keys. Zeros pad its rows to a multiple of `alignment`.

    What the mask was expanded from is converted once, and the result has length 1 on those axes.
    """
    if 0 in (strides := attn_mask.stride()):
        attn_mask = attn_mask[tuple(slice(None) if stride else slice(1) for stride in strides)]
    bias = attn_mask.new_zeros(*attn_mask.shape[:3], keys + -keys % alignment, dtype=dtype)
    bias = bias[..., :keys] if keys % alignment else bias
    return (
        bias.masked_fill_(~attn_mask, -torch.inf) if attn_mask.dtype == torch.bool else bias.copy_(attn_mask)
    )


def broadcast_strides(tensor: Tensor) -> tuple[int, ...]:
    """Its strides, with 0 on each axis of length 1."""
    return tuple(stride * (length > 1) for length, stride in zip(tensor.shape, tensor.stride(), strict=True))


def fill_scale(job: Job, operands: Operands, dropped: Tensor) -> None:
    """Fill `operands.scale`, from how many elements each plane has `dropped`."""
    assert job.geometry is not None
    rescale, counts, scale = job.geometry.spec.rescale, operands.counts, operands.scale
    counts = torch.full_like(dropped, job.frame.size) if counts is None else counts[:, None]
    kept = counts - dropped
    if rescale == "plane":
        scale.copy_(counts).div_(kept.clamp(min=1))
    elif rescale == "batch":
        scale.copy_(counts.expand_as(kept).sum()).div_(kept.sum().clamp(min=1))
    else:
        scale.fill_(1)


class Piece(NamedTuple):
    """Some rows of some adjacent planes: those of whole samples, or some heads of one sample."""

    samples: slice
    heads: slice
    rows: slice

    def first_plane(self, heads: int) -> int:
        return self.samples.start * heads + self.heads.start

    def planes_of(self, tensor: Tensor) -> Tensor:
        """Of a tensor whose first axes broadcast to `(N, heads)`."""
        samples, heads, *_ = tensor.shape
        return tensor[self.samples if samples > 1 else slice(None), self.heads if heads > 1 else slice(None)]

    def rows_of(self, tensor: Tensor) -> Tensor:
        """Of a tensor whose first axes broadcast to `(N, heads, T)`."""
        return self.planes_of(tensor)[:, :, self.rows if tensor.shape[2] > 1 else slice(None)]


def pieces(shape: tuple[int, int, int, int], most: int, whole_planes: bool) -> Iterator[Piece]:
    """Cut the probabilities into pieces of `most` elements or fewer, each beginning on a word of the mask.

    The smallest piece is 32 rows, or one plane if `whole_planes`.
    """
    samples, heads, queries, keys = shape
    planes = most // (queries * keys)
    rows = queries if planes or whole_planes else max(most // keys // WORD, 1) * WORD
    for some_samples in _runs(samples, max(planes // heads, 1)):
        for some_heads in _runs(heads, max(planes, 1)):
            for some_rows in _runs(queries, rows):
                yield Piece(some_samples, some_heads, some_rows)


def _runs(length: int, step: int) -> Iterator[slice]:
    return (slice(start, min(start + step, length)) for start in range(0, length, step))
