"""The layers as modules. But for a layer vector, they add nothing to a `state_dict`."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ._layer import check_tokens, run_attention_dropout, run_layer
from ._layouts import LayoutOption, check_layout
from ._spec import (
    DROPOUT,
    PLAIN,
    BlockSize,
    Spec,
    block_spec,
    check_count,
    check_flag,
    check_p,
    shared_spec,
    wide_dtype,
)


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

    def _run(
        self, x: Tensor, spec: Spec, layout: LayoutOption, attention_mask: Tensor | None = None
    ) -> Tensor:
        live_p = self._p_to_capture(x)
        return run_layer(x, self._p, spec, layout, self.training, self.inplace, None, live_p, attention_mask)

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
        self, p: float, block_size: BlockSize, layout: LayoutOption, rate: str, rescale: str, inplace: bool
    ) -> None:
        super().__init__(p, inplace)
        self.block_size = block_size
        self.layout = layout
        self.rate = rate
        self.rescale = rescale
        block = self._spec().block
        if layout is not None:
            check_layout(layout, block)

    def forward(
        self, x: Tensor, attention_mask: Tensor | None = None, *, _layout: LayoutOption = None
    ) -> Tensor:
        """`attention_mask`, `(N, T)`, is nonzero for a real token. It needs `Tokens` or `AttentionMap`."""
        return self._run(x, self._spec(), self.layout if _layout is None else _layout, attention_mask)

    def _spec(self) -> Spec:
        return block_spec(self.block_size, self.rate, self.rescale)


class ProbDropBlock(BlockLayer):
    """Drops blocks from each plane of `(N, C, *map)`, more often where `|x|` is large.

    Args:
        p: the share of a flat map that is dropped.
        block_size: an int, or one int for each axis of the map. It may be even, or larger than the map.
        layout: `"NCL"`, `"NCHW"`, `"NCDHW"`, `"NHWC"`, or a `Tokens`, `TokenGrid` or `AttentionMap`.
            4-D and 5-D inputs need none.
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
        layout: LayoutOption = None,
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
        layout: LayoutOption = None,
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
        layout: LayoutOption = None,
        rate: str = "fraction",
        rescale: str = "batch",
        inplace: bool = False,
    ) -> None:
        self.share = share
        super().__init__(p, block_size, layout, rate, rescale, inplace)

    def _spec(self) -> Spec:
        return shared_spec(self.block_size, self.rate, self.rescale, self.share)


class AttentionDropout(Layer):
    """Zeroes whole tokens of `(N, T, C)`, more often those that its layer vector attends to least.

    Args:
        hidden_size: C, the length of the layer vector, `weight`.
        p: of each sample's real tokens, `max(floor(p * count), 1)` are dropped. Nothing is rescaled.
        prefix: how many of the first real tokens, such as a class token, are never dropped.
        learn: train `weight` by a straight-through estimate, which keeps the input for backward.
    """

    _options = ("hidden_size", "p", "prefix", "learn")

    def __init__(self, hidden_size: int, p: float = 0.1, *, prefix: int = 0, learn: bool = True) -> None:
        super().__init__(p, False)
        self.hidden_size = check_count("hidden_size", hidden_size, 1)
        self.prefix = check_count("prefix", prefix, 0)
        self.weight = nn.Parameter(torch.empty(self.hidden_size))
        self.learn = learn
        self.reset_parameters()

    @property
    def learn(self) -> bool:
        return self._learn

    @learn.setter
    def learn(self, value: bool) -> None:
        self._learn = check_flag("learn", value)
        self.weight.requires_grad_(value)

    def reset_parameters(self) -> None:
        """Tokens of unit variance start with scores of unit variance."""
        nn.init.normal_(self.weight, std=self.hidden_size**-0.5)

    def forward(self, x: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """`attention_mask`, `(N, T)`, is nonzero for a real token."""
        weight = self.weight if self._learn else self.weight.detach()
        return run_attention_dropout(
            x, weight, attention_mask, self._p, self.prefix, self.training, None, self._p_to_capture(x)
        )

    def attention(self, x: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """`(N, T)`: the softmax of `x @ weight` over each sample's real tokens, and 0 at its padding."""
        check_tokens(x, self.weight, attention_mask)
        with torch.autocast(x.device.type, enabled=False):
            scores = x.to(wide_dtype(x)) @ self.weight.to(wide_dtype(x))
        if attention_mask is None:
            return scores.softmax(1)
        padding = attention_mask == 0
        return scores.masked_fill(padding, -math.inf).softmax(1).masked_fill(padding, 0)
