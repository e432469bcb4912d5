"""What every backend offers, and the records that it is given. No tensor in them is empty.

Work on planes has two stages. From a `Job`, which says all that does not change from call to call, a backend
makes a `Launch`, once. Each call then gives that launch its `Operands`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from .._core.frames import Frame
from .._core.geometry import Geometry, geometry_for
from .._core.masks import Planes, pack
from .._core.spec import DROPOUT, Chance, SeedRate

# No kernel is compiled for one size of plane above this, so a shorter plane can stand in for a larger one.
LARGEST_FITTED_PLANE = 2**16

# What the layer is applied to.
LayerInput = Literal["x", "relu(x)", "relu(x + residual)"]

# What else a job does as it writes y: see `drop_add_relu` and `apply_gate_and_mask`. Its source is then "x".
Epilogue = Literal["add_relu", "gate"] | None


class Unavailable(Exception):
    """A backend, or one of its kernels, cannot run here. The message gives the cause and the fix."""


class Job(NamedTuple):
    frame: Frame
    dtype: torch.dtype
    aligned: bool  # whether x, y and the residual begin at multiples of 16 bytes
    masks: Planes
    scales: Planes
    padded: bool
    geometry: Geometry | None = None  # to draw a mask
    source: LayerInput = "x"
    epilogue: Epilogue = None


class Operands(NamedTuple):
    """`x` and `y` lie as the frame says, and may be the same. All other tensors are dense and aligned."""

    x: Tensor
    y: Tensor
    mask: Tensor
    scale: Tensor
    padding: Tensor | None = None
    # To draw a mask:
    key: Tensor | None = None
    seed_rate: SeedRate = 0.0  # with `counts`, one for each sample
    counts: Tensor | None = None  # with padding, `(N,)`: the real elements in each plane of a sample
    first_plane: int = 0  # the first mask's number among the draws, where x is a part of a larger tensor
    real: Tensor | None = None  # for a causal spec with padding, `(N, T)` flags; they replace `counts`
    # With a ReLU:
    residual: Tensor | None = None  # it has the strides of x
    gate: Tensor | None = None  # a mask for each plane; in `add_relu` it is `mask`, unless that is shared
    affine: Tensor | None = None  # `(2, C)` in float32, for `affine_add_relu`
    passed: Tensor | None = None  # for `apply_gate_and_mask`; it has the strides of y
    # In the per-token form:
    first_sample: int = 0  # as `first_plane`, for the phases of samples


Launch = Callable[[Operands], None]


class PaddingJob(NamedTuple):
    real: Tensor  # `(N, T)`: which rows of a sample's maps are real
    square: bool  # whether the same holds for their columns
    geometry: Geometry
    p: Chance
    # To be filled, as `Operands` describes them:
    padding: Tensor
    counts: Tensor
    seed_rates: Tensor


class TokenCopy(NamedTuple):
    """`x`, `y` and `other` are `(N, T, C)`, with adjacent channels. The rest are `(N, T)`."""

    x: Tensor
    y: Tensor
    dropped: Tensor | None = None  # the tokens that become zeros
    other: Tensor | None = None
    dots: Tensor | None = None  # to be filled with each token's product with `other`'s


class TokenSampling(NamedTuple):
    """The arguments of Attention Dropout's Gumbel top-k sampling.

    `y` is `(N, T, C)`, with adjacent channels. The other arrays are `(N, T)`.
    """

    y: Tensor
    scores: Tensor
    real: Tensor | None
    prefix: int
    key: Tensor
    p: Chance
    # To be filled:
    dropped: Tensor
    logits: Tensor  # minus a token's score, or minus infinity if it could not be dropped


class Backend(ABC):
    """`drop` and its fused forms are made of `draw_mask` and `apply_mask`. Override them to go faster."""

    @property
    def simpler(self) -> "Backend | None":
        """The same backend without its tuned kernels, if it has any. It runs where one of those fails."""
        return None

    def stand_ins(self, channels: int, size: int) -> list["Backend"]:
        """Backends that choose the kernels for a small input as this one does for planes of this kind.

        The first serves all but huge tensors.
        """
        return [self]

    @abstractmethod
    def draw_mask(self, job: Job) -> Launch:
        """Fill `mask` and `scale`. `y` is not touched, nor is `x` unless the spec is salient."""

    @abstractmethod
    def apply_mask(self, job: Job) -> Launch:
        """Set `y` to 0 where `mask` is set, to `x` where `padding` is, and to `x * scale` elsewhere."""

    def drop(self, job: Job) -> Launch:
        """Both of those, in turn."""
        draw_mask, apply_mask = self.draw_mask(job), self.apply_mask(job)

        def launch(operands: Operands) -> None:
            draw_mask(operands)
            apply_mask(operands)

        return launch

    def add_relu(self, job: Job) -> Launch:
        """`drop` on the job's source. `gate` is set where the mask is, or the ReLU gave zero."""
        frame = job.frame
        drop = self.drop(job._replace(frame=frame._replace(x=frame.y), source="x"))

        def launch(operands: Operands) -> None:
            x, y, residual = operands.x, operands.y, operands.residual
            y.copy_((x if residual is None else x + residual).relu())
            zeros = pack(frame.planes(y, frame.y).flatten(2) == 0)
            drop(operands._replace(x=y, residual=None, gate=None))
            assert operands.gate is not None
            operands.gate.copy_(operands.mask | zeros)

        return launch

    def drop_add_relu(self, job: Job) -> Launch:
        """`y = relu(drop(x) + residual)`. `gate` is set where that is zero. x and y have the same strides."""
        assert job.geometry is not None
        elementwise = geometry_for(DROPOUT, job.geometry.map)
        job, planes = job._replace(epilogue=None), Planes(job.frame.samples, job.frame.channels)
        drop = self.drop(job)
        # With a Dropout that drops nothing, `add_relu` is one pass that also packs the gate.
        plain = job._replace(masks=planes, scales=Planes(1, 1), source="relu(x + residual)")
        add_relu = self.add_relu(plain._replace(geometry=elementwise))

        def launch(operands: Operands) -> None:
            drop(operands._replace(residual=None, gate=None))
            assert operands.gate is not None
            unused = operands.scale.new_empty(1, 1)
            add_relu(operands._replace(x=operands.y, mask=operands.gate, scale=unused, seed_rate=0.0))

        return launch

    def affine_add_relu(self, job: Job) -> Launch | None:
        """`add_relu` of `x * affine[0] + affine[1]`, by channel. With an epilogue, it is `drop_add_relu`.

        None if no single kernel does that.
        """
        return None

    def apply_gate_and_mask(self, job: Job) -> Launch | None:
        """Set `passed` to x, with 0 where `gate` is set, and `y` to `apply_mask` of that.

        None if no one kernel does that.
        """
        return None

    @abstractmethod
    def drop_rows(self, job: Job) -> Launch:
        """The per-token form: fill `y`, which may be `x`, and each row's mask and scale.

        The geometry's map is `(rows, elements in each)`. With `B = geometry.run`, sample `n` has the phase
        `philox(0, 0xFFFFFFFF, n)[0] * B >> 32`, and its row `t` is in run `(t + phase) // B`. Group `g` of a
        row draws from the counter `(g, run, plane)`. Samples and planes take two words of a counter, and are
        numbered from `first_sample` and `first_plane`.

        A row that is padding gets no bits, and a scale of 1. For attention, `padding` has a bit for each
        padded key.
        """

    def draw_rows(self, job: Job) -> Launch:
        """`drop_rows` for the masks and scales alone. `y` is not touched. Both lie densely, in one order."""
        drop_rows = self.drop_rows(job)
        return lambda operands: drop_rows(operands._replace(y=torch.empty_like(operands.x)))

    @abstractmethod
    def drop_signals(self, job: Job) -> Launch:
        """The causal form of "NCL": fill `y`, `mask` and the one scale. `x` is never `y`.

        Planes, draws, masks and `padding` are as `drop` has them.
        """

    @abstractmethod
    def find_padding(self, job: PaddingJob) -> None:
        """Work out what an attention mask means for each sample's planes."""

    @abstractmethod
    def copy_tokens(self, job: TokenCopy) -> None:
        """Copy `x` to `y`."""

    @abstractmethod
    def choose_tokens(self, sampling: TokenSampling) -> None:
        """Sample tokens from `softmax(-scores)` without replacement, and zero them in `y`."""


def is_out_of_memory(error: BaseException) -> bool:
    """Such a failure says nothing of the backend, which may well run the next time."""
    said = any(words in str(error) for words in ("out of memory", "can't allocate memory"))
    return said or isinstance(error, (MemoryError, torch.OutOfMemoryError))
