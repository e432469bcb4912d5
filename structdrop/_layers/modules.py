"""The layers as modules. But for a layer vector, they add nothing to a `state_dict`."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from .._core.checks import BlockSize, check_count, check_flag, check_p
from .._core.layouts import ELEMENTS, LayoutOption, check_layout, is_sequence, real_tokens
from .._core.spec import DROPOUT, Spec, block_spec, salient_spec, shared_spec, wide_dtype
from .._core.torch_internals import PLAIN, is_asked_by_tensor_parallelism
from .._core.tracers import NO_TORCHSCRIPT, as_leaf
from .._ops.blocks import Request, drop_blocks
from .._ops.draw import DrawSettings
from .._ops.token_drop import check_tokens, drop_tokens
from .modes import is_switching_a_norm
from .rates import MEMORY

# The devices whose work can be captured in a graph, and replayed without Python.
_WITH_GRAPHS = ("cuda",)

_CPU = torch.device("cpu")


class Layer(nn.Dropout):
    """The base class of every layer: a module with a `p` that a schedule may change on every step.

    Schedules, `monitor` and `monte_carlo` find a model's layers by this class. It derives from
    `torch.nn.Dropout`, so that code which sets `p = 0` on each of those turns these layers off too.

    Args:
        p: how much to drop, from 0 to 1. Setting it checks it. While a schedule moves it, the layer
            remembers the value that you set.
        inplace: overwrite the input.

    Example:
        >>> model = torch.nn.Sequential(sd.DropBlock(0.1), sd.Dropout(0.5))
        >>> rates = [module.p for module in model.modules() if isinstance(module, sd.Layer)]
    """

    _options: tuple[str, ...] = ("p", "inplace")
    _is_models_own = False  # see `is_our_layer`

    def __init__(self, p: float, inplace: bool = False) -> None:
        # Copies of p on each GPU, for CUDA graphs to read. A buffer would not do: `.bfloat16()` rounds
        # it, the meta device loses it, and DDP overwrites it.
        self._live_p: dict[torch.device, Tensor] = {}
        self._home = _CPU  # or the GPU that the layer was moved to; it has no weights that could tell
        super().__init__()  # which sets a p of its own
        self.p = p
        self.inplace = check_flag("inplace", inplace)

    @property
    def p(self) -> float:
        return self._p

    @p.setter
    def p(self, value: float) -> None:
        self._p = check_p(value)
        vars(self).pop(MEMORY, None)  # the user's new rate, even if a schedule had reached the same
        for copy in self._live_p.values():
            copy.fill_(self._p)

    def train(self, mode: bool = True) -> Any:
        """A layer that is attached to a BatchNorm follows the model's mode, and not the BatchNorm's own."""
        return self if is_switching_a_norm(mode) else super().train(mode)

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        """torch's parallel styles are not shown a layer: they take any module in a Linear for a Linear."""
        if not is_asked_by_tensor_parallelism():
            yield from super().named_modules(*args, **kwargs)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in self._options)

    def __getstate__(self) -> dict[str, Any]:
        """The device is saved as an empty tensor, which `map_location` moves as it does a weight."""
        return super().__getstate__() | {"_live_p": {}, "_home": torch.empty(0, device=self._home)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._settle_on(state["_home"].device if "_home" in state else _CPU)

    def __prepare_scriptable__(self) -> nn.Module:
        """`torch.jit.script` calls this first."""
        raise RuntimeError(NO_TORCHSCRIPT)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """torch calls this to move a module, which is when a layer learns of a GPU."""
        self._settle_on(fn(torch.empty(0, device=self._home)).device)
        return super()._apply(fn, recurse)

    def _request(self, x: Tensor, layout: LayoutOption = None) -> Request:
        """What `forward` asks of `drop_blocks`, in the layers for which that is all it does."""
        raise NotImplementedError

    def _settle_beside(self, modules: Iterable[nn.Module]) -> None:
        """Take the device of the first of these modules that has a parameter or a buffer."""
        tensors = (tensor for module in modules for tensor in chain(module.parameters(), module.buffers()))
        if (tensor := next(tensors, None)) is not None:
            self._settle_on(tensor.device)

    def _settle_on(self, device: torch.device) -> None:
        """Put `p` on the device now: a graph that is compiled before it is there cannot follow a schedule."""
        self._home = device if device.type in _WITH_GRAPHS else _CPU
        self._keep_p_on(device)

    def _keep_p_on(self, device: torch.device) -> None:
        if device not in self._live_p and device.type in _WITH_GRAPHS:
            with torch.inference_mode(False):
                self._live_p[device] = torch.full((), self._p, dtype=torch.float64, device=device)

    def _settings(self, x: Tensor) -> DrawSettings:
        """With `p` in device memory too, if this call may become part of a CUDA graph."""
        if not (self.training and isinstance(x, Tensor) and (x.is_cuda or self._live_p)):
            return DrawSettings(self._p)
        if torch.compiler.is_compiling():
            live_p = self._live_p.get(x.device)
            return DrawSettings(self._p) if live_p is None else DrawSettings(0.0, live_p)
        if type(x) not in PLAIN or not x.is_cuda:
            return DrawSettings(self._p)
        if not torch.cuda.is_current_stream_capturing():
            self._keep_p_on(x.device)
            # A capture is warmed up on a side stream. Its kernels must be verified then, even if p is 0.
            warms_up = self._p == 0 and torch.cuda.current_stream(x.device) != torch.cuda.default_stream(
                x.device
            )
            return DrawSettings(self._p, self._live_p[x.device] if warms_up else None)
        if x.device not in self._live_p:
            raise RuntimeError("run the model once in training mode before capturing it in a CUDA graph")
        return DrawSettings(self._p, self._live_p[x.device])


def is_our_layer(module: object) -> TypeGuard[Layer]:
    """Whether it is a `Layer`, other than an `nn.Dropout` of the model's that `accelerate` has swapped."""
    return isinstance(module, Layer) and not module._is_models_own


class Dropout(Layer):
    """Drops each element with chance `p`, and multiplies the rest by `1 / (1 - p)`.

    It is a `torch.nn.Dropout` that keeps one bit an element for backward. From Srivastava et al., "Dropout:
    A Simple Way to Prevent Neural Networks from Overfitting" (2014).

    Args:
        p: the chance that an element is dropped.
        inplace: overwrite the input.

    Shape:
        Any. The output has the input's. Nested tensors go to torch's own dropout.

    Example:
        >>> y = sd.Dropout(0.1)(torch.randn(8, 768))
    """

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__(p, inplace)

    def forward(self, input: Any = None, *, x: Any = None) -> Tensor:
        """The tensor's keyword is `input`, as in `torch.nn.Dropout`, or `x`, as in the other layers."""
        x = x if input is None else input
        if isinstance(x, Proxy):
            return as_leaf(self, x)
        if getattr(x, "is_nested", False):
            return nn.functional.dropout(x, self._p, self.training, self.inplace)
        return drop_blocks(x, self._request(x))

    def _request(self, x: Tensor, layout: LayoutOption = None) -> Request:
        return Request(DROPOUT, ELEMENTS, self._settings(x), self.training, self.inplace)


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
        block = self._spec(layout).block
        if layout is not None:
            check_layout(layout, block)

    def forward(
        self, x: Tensor, attention_mask: Tensor | None = None, *, _layout: LayoutOption = None
    ) -> Tensor:
        """`attention_mask`, `(N, T)`, is nonzero for a real token. It needs a layout of sequences."""
        if isinstance(x, Proxy):
            return as_leaf(self, x, attention_mask, _layout=_layout)
        return drop_blocks(x, self._request(x, _layout), attention_mask)

    def _request(self, x: Tensor, layout: LayoutOption = None) -> Request:
        layout = self.layout if layout is None else layout
        return Request(self._spec(layout), layout, self._settings(x), self.training, self.inplace)

    def _spec(self, layout: LayoutOption = None) -> Spec:
        """What the layer computes on an input in that layout."""
        return block_spec(self.block_size, self.rate, self.rescale)


class ProbDropBlock(BlockLayer):
    """Drops blocks from each plane, more often where `|x|` is large.

    From Zhao et al., "Revisiting Structured Dropout" (2024), https://arxiv.org/abs/2210.02570. On tokens
    and attention it takes the per-token form by default: each token's mask follows from its own values, and
    from random numbers that `block_size` adjacent tokens share. The paper's form is
    `causal=False, max_saliency=math.inf`.

    Its outputs are smaller in training than in eval mode, so a BatchNorm after it learns the wrong
    statistics, and the model can end up worse than with no dropout. `LinearSchedule` ends with a cool-down
    that cures this. Without one, call `recalibrate` after training.

    Args:
        p: the fraction of a flat map that is dropped.
        block_size: an int, or one int for each axis of the map. It may be even, or larger than the map.
        layout: `"NCL"`, `"NCHW"`, `"NCDHW"`, `"NHWC"`, or a `Tokens`, `TokenGrid` or `AttentionMap`.
            4-D and 5-D inputs need none.
        rate: `"fraction"`, or `"seed"` to make `p` the chance of a seed itself, which drops far more.
        rescale: multiply what is kept by `count / kept`, counted over the `"plane"` or the `"batch"`;
            or `"none"`. The per-token form counts over each token's row instead.
        causal: let no output depend on another token's value, or in `"NCL"` on a later one's. By default,
            true for `Tokens`, `AttentionMap` and `"NCL"`. Other layouts are maps, which cannot be causal.
        max_saliency: an element is at most this many times as likely to be a seed as an average one. By
            default 2 for those three layouts, and `math.inf` for maps.
        inplace: overwrite the input.

    Shape:
        `(N, C, *map)`, with a map of 1 to 3 axes, or what `layout` says. The output has the input's. With
        `Tokens`, `AttentionMap` or `"NCL"`, a second argument of `(N, T)` marks the real tokens.

    Example:
        >>> y = sd.ProbDropBlock(p=0.1, block_size=4)(torch.randn(8, 64, 14, 14))
    """

    # A layer that was pickled without these two keeps the paper's form.
    causal: bool | None = False
    max_saliency: float | None = math.inf

    def __init__(
        self,
        p: float = 0.1,
        block_size: BlockSize = 4,
        *,
        layout: LayoutOption = None,
        rate: str = "fraction",
        rescale: str = "plane",
        causal: bool | None = None,
        max_saliency: float | None = None,
        inplace: bool = False,
    ) -> None:
        self.causal = causal
        self.max_saliency = max_saliency
        super().__init__(p, block_size, layout, rate, rescale, inplace)

    def extra_repr(self) -> str:
        """With the form as settled on a sequence, and elsewhere with as much of it as the user gave."""
        settled = self._spec(self.layout) if is_sequence(self.layout) else None
        form = vars(self) if settled is None else settled._asdict()
        shown = [
            f"{name}={form[name]!r}" for name in ("causal", "max_saliency") if form.get(name) is not None
        ]
        return ", ".join([super().extra_repr(), *shown])

    def _spec(self, layout: LayoutOption = None) -> Spec:
        return salient_spec(self.block_size, self.rate, self.rescale, layout, self.causal, self.max_saliency)


class DropBlock(BlockLayer):
    """Drops blocks from each plane, anywhere alike.

    From Ghiasi et al., "DropBlock: A regularization method for convolutional networks" (2018),
    https://arxiv.org/abs/1810.12890.

    Args:
        p: the fraction of the map that is dropped.
        block_size: an int, or one int for each axis of the map. It may be even, or larger than the map.
        layout, rate, rescale, inplace: as in `ProbDropBlock`.

    Shape:
        `(N, C, *map)`, with a map of 1 to 3 axes, or what `layout` says. The output has the input's.

    Example:
        >>> y = sd.DropBlock(p=0.1, block_size=7)(torch.randn(8, 64, 14, 14))
    """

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
    """Drops the same blocks from every channel of a sample, or of the whole batch.

    After Dai et al., "Batch DropBlock Network for Person Re-identification and Beyond" (2019),
    https://arxiv.org/abs/1811.07130.

    Args:
        p: the fraction of the map that is dropped.
        block_size: an int, or one int for each axis of the map. It may be even, or larger than the map.
        share: `"channels"` for one mask a sample, or `"batch"` for one in all.
        layout, rate, rescale, inplace: as in `ProbDropBlock`.

    Shape:
        `(N, C, *map)`, with a map of 1 to 3 axes, or what `layout` says. The output has the input's.

    Example:
        >>> y = sd.BatchDropBlock(0.3, (6, 8), share="batch")(torch.randn(8, 64, 24, 8))
    """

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

    def _spec(self, layout: LayoutOption = None) -> Spec:
        return shared_spec(self.block_size, self.rate, self.rescale, self.share)


class AttentionDropout(Layer):
    """Zeroes whole tokens of `(N, T, C)`, more often those that its layer vector attends to least.

    From Gebotys, "Improving Dropout with Attention".

    Args:
        hidden_size: C, the length of the layer vector, `weight`.
        p: of each sample's real tokens, `max(floor(p * count), 1)` are dropped. Nothing is rescaled.
        prefix: how many of the first real tokens, such as a class token, are never dropped.
        learn: train `weight` by a straight-through estimate, which keeps the input for backward.

    Shape:
        `(N, T, C)`, and the output has the same. A second argument of `(N, T)` marks the real tokens.

    Example:
        >>> y = sd.AttentionDropout(64, p=0.2, prefix=1)(torch.randn(2, 10, 64))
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
        if not self.weight.is_meta:
            nn.init.normal_(self.weight, std=self.hidden_size**-0.5)

    def _new_vector(self, hidden_size: int) -> None:
        self.hidden_size = hidden_size
        vector = torch.empty(hidden_size, dtype=self.weight.dtype)
        self.weight = nn.Parameter(vector, self.weight.requires_grad)
        self.reset_parameters()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`to_empty` initialises the vector, since a model's own `init_weights` does not know this layer."""
        was_meta = self.weight.is_meta
        super()._apply(fn, recurse)
        if was_meta:
            self.reset_parameters()
        return self

    def forward(self, x: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """`attention_mask`, `(N, T)`, is nonzero for a real token."""
        if isinstance(x, Proxy):
            return as_leaf(self, x, attention_mask)
        weight = self.weight if self._learn else self.weight.detach()
        if self._learn and not weight.requires_grad:
            self._warn_of_freezing()
        settings = self._settings(x)
        return drop_tokens(
            x, weight, attention_mask, settings=settings, prefix=self.prefix, training=self.training
        )

    def _warn_of_freezing(self) -> None:
        trains = self.training and torch.is_grad_enabled() and isinstance(self.weight, nn.Parameter)
        if trains and not torch.compiler.is_compiling():
            warnings.warn(
                "AttentionDropout has learn=True, but its vector is frozen; set learn=False if that is "
                "meant, or with peft pass modules_to_save=['structdrop'] in its config",
                stacklevel=1,
            )

    def attention(self, x: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """`(N, T)`: the softmax of `x @ weight` over each sample's real tokens, and 0 at its padding."""
        check_tokens(x, self.weight, attention_mask)
        with torch.autocast(x.device.type, enabled=False):
            scores = x.to(wide_dtype(x.dtype)) @ self.weight.to(wide_dtype(x.dtype))
        if attention_mask is None:
            return scores.softmax(1)
        padding = ~real_tokens(attention_mask)
        return scores.masked_fill(padding, -math.inf).softmax(1).masked_fill(padding, 0)
