"""The layers as modules. They hold plain attributes only, so they add nothing to a `state_dict`."""

from typing import Any

import torch
from torch import Tensor, nn

from ._layer import run_layer
from ._layouts import check_layout
from ._spec import DROPOUT, PLAIN, BlockSize, Spec, block_spec, check_flag, check_p, shared_spec


class Layer(nn.Module):
    """A module with a `p` that a schedule may change on every step."""

    _options: tuple[str, ...] = ("p", "inplace")

    def __init__(self, p: float, inplace: bool) -> None:
        super().__init__()
        # Copies of p on each GPU, for CUDA graphs to read. A buffer would not do: `.bfloat16()` rounds
        # it, the meta device loses it, and DDP overwrites it.
        self._live_p: dict[torch.device, Tensor] = {}
        self.p = p
        self.inplace = check_flag("inplace", inplace)

    @property
    def p(self) -> float:
        return self._p

    @p.setter
    def p(self, value: float) -> None:
        self._p = check_p(value)
        for copy in self._live_p.values():
            copy.fill_(self._p)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in self._options)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_live_p": {}}

    def _run(self, x: Tensor, spec: Spec, layout: str | None) -> Tensor:
        return run_layer(x, self._p, spec, layout, self.training, self.inplace, live_p=self._p_to_capture(x))

    def _p_to_capture(self, x: Tensor) -> Tensor | None:
        """`p` in device memory, while a CUDA graph is being captured."""
        if torch.compiler.is_compiling() or not (self.training and type(x) in PLAIN and x.is_cuda):
            return None
        capturing = torch.cuda.is_current_stream_capturing()
        if x.device not in self._live_p:
            if capturing:
                raise RuntimeError("run the model once in training mode before capturing it in a CUDA graph")
            with torch.inference_mode(False):
                self._live_p[x.device] = torch.full((), self._p, dtype=torch.float64, device=x.device)
        return self._live_p[x.device] if capturing else None


class Dropout(Layer):
    """Drops each element with chance `p`, and multiplies the rest by `1 / (1 - p)`. The input has any shape.

    It is `torch.nn.Dropout` with one bit an element kept for backward.
    """

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__(p, inplace)

    def forward(self, x: Tensor) -> Tensor:
        return self._run(x, DROPOUT, None)


class BlockLayer(Layer):
    _options: tuple[str, ...] = ("p", "block_size", "layout", "rate", "rescale", "inplace")

    def __init__(
        self, p: float, block_size: BlockSize, layout: str | None, rate: str, rescale: str, inplace: bool
    ) -> None:
        super().__init__(p, inplace)
        self.block_size = block_size
        self.layout = layout
        self.rate = rate
        self.rescale = rescale
        check_layout(layout, self._spec().block)

    def forward(self, x: Tensor) -> Tensor:
        return self._run(x, self._spec(), self.layout)

    def _spec(self) -> Spec:
        return block_spec(self.block_size, self.rate, self.rescale)


class ProbDropBlock(BlockLayer):
    """Drops blocks from each plane of `(N, C, *map)`, more often where `|x|` is large.

    Args:
        p: the share of a flat map that is dropped.
        block_size: an int, or one int for each axis of the map. It may be even, or larger than the map.
        layout: `"NCL"`, `"NCHW"`, `"NCDHW"` or `"NHWC"`. 4-D and 5-D inputs need none.
        rate: `"fraction"`, or `"seed"` to make `p` the chance of a seed itself, which drops far more.
        rescale: multiply what is kept by `count / kept`, counted over the `"plane"` or the `"batch"`;
            or `"none"`.
        inplace: overwrite the input.
    """

    def __init__(
        self,
        p: float = 0.1,
        block_size: BlockSize = 4,
        *,
        layout: str | None = None,
        rate: str = "fraction",
        rescale: str = "plane",
        inplace: bool = False,
    ) -> None:
        super().__init__(p, block_size, layout, rate, rescale, inplace)

    def _spec(self) -> Spec:
        return block_spec(self.block_size, self.rate, self.rescale, salient=True)


class DropBlock(BlockLayer):
    """Drops blocks from each plane of `(N, C, *map)`, anywhere alike. For arguments, see `ProbDropBlock`."""

    def __init__(
        self,
        p: float = 0.1,
        block_size: BlockSize = 4,
        *,
        layout: str | None = None,
        rate: str = "fraction",
        rescale: str = "batch",
        inplace: bool = False,
    ) -> None:
        super().__init__(p, block_size, layout, rate, rescale, inplace)


class BatchDropBlock(BlockLayer):
    """`DropBlock` with one mask for a sample (`share="channels"`) or for all of them (`share="batch"`)."""

    _options = (*BlockLayer._options, "share")

    def __init__(
        self,
        p: float = 0.1,
        block_size: BlockSize = 4,
        *,
        share: str = "channels",
        layout: str | None = None,
        rate: str = "fraction",
        rescale: str = "batch",
        inplace: bool = False,
    ) -> None:
        self.share = share
        super().__init__(p, block_size, layout, rate, rescale, inplace)

    def _spec(self) -> Spec:
        return shared_spec(self.block_size, self.rate, self.rescale, self.share)
