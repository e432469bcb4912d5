"""The layers as modules. Only `AttentionDropout` adds a key to a `state_dict`."""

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
    """Base class of all structdrop layers, including those in `structdrop.compat`.

    Schedules, `monitor` and `monte_carlo` find a model's layers by this class. It is a subclass of
    `torch.nn.Dropout`, so code that sets `p = 0` on every `nn.Dropout`, such as TRL's `disable_dropout`,
    turns these layers off too.

    These rules apply to every layer:

    - In training mode, the input must be float32, bfloat16, float16 or float64, and may have any strides. The
      output has the same dtype and, except in `AttentionDropout`, the same memory format.
    - In evaluation mode, the layer accepts any tensor and returns it unchanged.
    - Where a layer takes an `attention_mask`, nonzero values mark real tokens and zeros mark padding. Boolean
      and integer masks need no GPU synchronization. A floating-point mask is checked, and raises `ValueError`
      if it looks like an additive mask: that is, if it has a negative value or only zeros.
    - Only `AttentionDropout` adds a key to the `state_dict`, so a checkpoint loads with or without the other
      layers.

    Args:
        p: the drop rate, from 0 to 1.
        inplace: if `True`, overwrite the input and return it. Autograd raises an error if the input is the
            output of an operation that saves its output for the backward pass, such as ReLU.

    Examples:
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
        """The current drop rate, which you can also set.

        While a schedule changes it, the layer remembers the value that you set, as the schedule's target.
        """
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
    """Randomly zeroes each element with probability `p`, and scales the others by `1 / (1 - p)`.

    This is a replacement for `torch.nn.Dropout` that saves only one bit per element for the backward pass.
    Nested tensors are passed to PyTorch's own dropout.

    Described in Srivastava et al., "Dropout: A Simple Way to Prevent Neural Networks from Overfitting"
    (2014).

    Args:
        p: the probability that an element is zeroed.
        inplace: if `True`, overwrite the input and return it.

    Shape:
        - Input: any shape.
        - Output: the same shape as the input.

    Examples:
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
        """Apply the layer. With a sequence layout, `attention_mask` is nonzero for real tokens."""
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
    """Randomly zeroes blocks of the input, with a higher probability where `abs(x)` is large.

    The input is divided into planes; by default, a plane is one channel of one sample. In each plane the
    layer samples some elements, called seeds, and zeroes a block around each. The probability that an element
    is a seed is proportional to its saliency: its absolute value divided by the plane's mean absolute value.

    With the `Tokens` and `AttentionMap` layouts, the default is the per-token form: each token's mask depends
    only on its own values, and on random numbers that `block_size` adjacent tokens share. To get the paper's
    form instead, pass `causal=False, max_saliency=math.inf`.

    Described in Zhao et al., "Revisiting Structured Dropout" (2024), https://arxiv.org/abs/2210.02570.

    Warning:
        The output has a smaller magnitude in training than in evaluation mode. A BatchNorm after this layer
        therefore learns the wrong running statistics, and the model can end up worse than with no dropout.
        `LinearSchedule` fixes this by ending with a cool-down. If you train without a cool-down, call
        `recalibrate` afterwards.

    Args:
        p: the expected fraction of elements that are zeroed when all have the same magnitude, from 0 to 1.
        block_size (int or sequence of ints): the size of a block, as one int for all dimensions of a plane or
            one int per dimension. It may be even, or larger than the plane, and is at most 65,536.
        layout (str or layout object): how the input is divided into planes: `"NCL"`, `"NCHW"`, `"NCDHW"`,
            `"NHWC"`, or a `Tokens`, `TokenGrid` or `AttentionMap` object. The default is `"NCHW"` for 4D
            inputs and `"NCDHW"` for 5D inputs, in either memory format. A 3D input is ambiguous, and needs a
            layout. `Tokens`, `AttentionMap` and `"NCL"` are the sequence layouts.
        rate: the meaning of `p`. With `"fraction"`, it is the fraction of elements to zero. With `"seed"`, it
            is the probability that an element is a seed, so the same `p` zeroes far more.
        rescale: the kept elements are multiplied by the number of elements divided by the number kept.
            `"plane"` counts these in each plane, `"batch"` counts them in the whole input, and `"none"` turns
            scaling off. The per-token form counts them in each token's part of a plane instead.
        causal: if `True`, a token's output does not depend on the values of other tokens, or with `"NCL"`, on
            later positions. The default is `True` for sequence layouts. Other layouts cannot be causal.
        max_saliency: an upper bound on saliency, so that an element is at most this many times as likely to
            be a seed as an average element. The default is 2 for sequence layouts, and `math.inf` otherwise.
        inplace: if `True`, overwrite the input and return it.

    Shape:
        - Input: `(N, C, H, W)`, `(N, C, D, H, W)`, or the shape that `layout` describes.
        - `attention_mask` (optional second argument): `(N, T)`, or `(..., T)` with `Tokens`. It needs a
          sequence layout.
        - Output: the same shape as the input.

    Examples:
        >>> y = sd.ProbDropBlock(p=0.1, block_size=4)(torch.randn(8, 64, 14, 14))

        Padding passes through unchanged:

        >>> x = torch.randn(2, 10, 64)
        >>> attention_mask = torch.arange(10) < torch.tensor([[10], [6]])
        >>> y = sd.ProbDropBlock(0.1, layout=sd.Tokens(heads=4))(x, attention_mask)
        >>> torch.equal(y[1, 6:], x[1, 6:])
        True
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
    """Randomly zeroes blocks of the input, at uniformly sampled positions.

    Each plane gets its own mask. By default, a plane is one channel of one sample.

    Described in Ghiasi et al., "DropBlock: A regularization method for convolutional networks" (2018),
    https://arxiv.org/abs/1810.12890.

    Args:
        p: the expected fraction of elements that are zeroed, from 0 to 1.
        block_size (int or sequence of ints): the size of a block, as one int for all dimensions of a plane or
            one int per dimension. It may be even, or larger than the plane, and is at most 65,536.
        layout (str or layout object): how the input is divided into planes. See `ProbDropBlock`.
        rate: `"fraction"` or `"seed"`, which sets the meaning of `p`. See `ProbDropBlock`.
        rescale: `"plane"`, `"batch"` or `"none"`, which sets how kept elements are scaled. See
            `ProbDropBlock`.
        inplace: if `True`, overwrite the input and return it.

    Shape:
        - Input: `(N, C, H, W)`, `(N, C, D, H, W)`, or the shape that `layout` describes.
        - `attention_mask` (optional second argument): `(N, T)`, or `(..., T)` with `Tokens`. It needs a
          sequence layout.
        - Output: the same shape as the input.

    Examples:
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
    """Randomly zeroes the same blocks in every channel of a sample, or of the whole batch.

    Based on Dai et al., "Batch DropBlock Network for Person Re-identification and Beyond" (2019),
    https://arxiv.org/abs/1811.07130.

    Args:
        p: the expected fraction of elements that are zeroed, from 0 to 1.
        block_size (int or sequence of ints): the size of a block, as one int for all dimensions of a plane or
            one int per dimension. It may be even, or larger than the plane, and is at most 65,536.
        share: `"channels"` to use one mask per sample, or `"batch"` to use one mask for the whole batch.
        layout (str or layout object): how the input is divided into planes. See `ProbDropBlock`.
        rate: `"fraction"` or `"seed"`, which sets the meaning of `p`. See `ProbDropBlock`.
        rescale: `"plane"`, `"batch"` or `"none"`, which sets how kept elements are scaled. See
            `ProbDropBlock`.
        inplace: if `True`, overwrite the input and return it.

    Shape:
        - Input: `(N, C, H, W)`, `(N, C, D, H, W)`, or the shape that `layout` describes.
        - `attention_mask` (optional second argument): `(N, T)`, or `(..., T)` with `Tokens`. It needs a
          sequence layout.
        - Output: the same shape as the input.

    Examples:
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
    """Randomly zeroes whole tokens, with a higher probability for tokens that have a low attention score.

    The scores are `x @ weight`, where `weight` is a parameter of this layer, called the layer vector. The
    kept tokens are not scaled. To drop attention probabilities instead, see `fused.attention`.

    Described in Gebotys, "Improving Dropout with Attention".

    Args:
        hidden_size: the number of features per token, `C`, which is also the length of `weight`.
        p: the fraction of tokens to zero. If `p > 0`, a sample with `count` real tokens loses
            `max(floor(p * count), 1)` of them.
        prefix: the number of leading real tokens, such as a class token, that are never dropped.
        learn: if `True`, train `weight` with a straight-through estimator, which saves the input for the
            backward pass. The layer then warns if other code has frozen `weight`.

    Shape:
        - Input: `(N, T, C)`.
        - `attention_mask` (optional second argument): `(N, T)`, nonzero for real tokens.
        - Output: `(N, T, C)`. In training mode, its last dimension is contiguous in memory.

    Examples:
        >>> layer = sd.AttentionDropout(64, p=0.5, prefix=1)
        >>> x = torch.randn(2, 10, 64)
        >>> attention_mask = torch.arange(10) < torch.tensor([[10], [6]])
        >>> (layer(x, attention_mask) == 0).all(2).sum(1)  # the number of zeroed tokens
        tensor([5, 3])
        >>> layer.attention(x, attention_mask).sum(1).allclose(torch.ones(2))
        True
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
        """Initialize `weight` so that tokens with unit variance get scores with unit variance."""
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
        """Apply the layer. `attention_mask` has shape `(N, T)`, and is nonzero for real tokens."""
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
                "intended, or with peft pass modules_to_save=['structdrop'] in its config",
                stacklevel=1,
            )

    def attention(self, x: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """Return the softmax of `x @ weight` over each sample's real tokens.

        The result has shape `(N, T)`, and is 0 at padding.
        """
        check_tokens(x, self.weight, attention_mask)
        with torch.autocast(x.device.type, enabled=False):
            scores = x.to(wide_dtype(x.dtype)) @ self.weight.to(wide_dtype(x.dtype))
        if attention_mask is None:
            return scores.softmax(1)
        padding = ~real_tokens(attention_mask)
        return scores.masked_fill(padding, -math.inf).softmax(1).masked_fill(padding, 0)
