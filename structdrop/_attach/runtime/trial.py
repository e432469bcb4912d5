"""Finds which positions of a module's input reach its output, from the gradients of a copy."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..._core.torch_internals import is_dtensor, whole
from ..scratch import scratch_copy
from .arguments import Args, Kwargs
from .site import first_tensor

# `reach(chosen)` marks the input's positions on which the outputs at the chosen positions depend.
Reach = Callable[[Tensor], Tensor]
# Judges one axis, given each position's index on it and the output's size over the input's.
Judge = Callable[[Reach, int, Tensor, float], bool | None]

_ROUNDING = 1e-6  # of the largest gradient. An FFT spreads smaller ones to all positions.
_CLOSED = 1e-3  # a weight that is smaller throughout, such as a gate that starts at zero, is drawn anew


def try_module(
    module: nn.Module, args: Args, kwargs: Kwargs, channels: int, judge: Judge, is_generated: bool = False
) -> dict[int, bool] | None:
    """The judge's verdicts on the axes of the first argument, counted from its end. None if it cannot run."""
    x = next(iter((*args, *kwargs.values())), None)
    if not isinstance(x, Tensor):
        return None
    try:
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),  # no checkpoint's
            torch.random.fork_rng([] if x.is_cpu else [x.device], device_type=x.device.type),
        ):
            torch.default_generator.manual_seed(0)
            with scratch_copy(module, lambda each: _opened(each, is_generated)) as copy:
                return _judge_axes(*_run(copy, x, args, kwargs), channels, judge)
    except Exception:  # whatever the module's own code makes of these inputs
        return None


def try_on_noise(module: nn.Module, shapes: list[Any], channels: int, judge: Judge) -> dict[int, bool] | None:
    """The same, before any call. The inputs and the copy's weights are on the CPU, in float32."""
    options: Any = {"generator": torch.Generator().manual_seed(0), "dtype": torch.float32, "device": "cpu"}
    args = tuple(shape and torch.randn(shape, **options) for shape in shapes)
    return try_module(module, args, {}, channels, judge, is_generated=True)


def on_maps(reach: Reach, axis: int, index: Tensor, growth: float) -> bool | None:
    """Whether each half of the map reaches the other. None if the module does not show that."""
    first = index <= index.max() // 2
    ahead, back = (bool((reach(half) & ~half).any()) for half in (first, ~first))
    # With a stride, an ordinary convolution also crosses the middle one way only.
    return ahead and back if (ahead and back) or ((ahead or back) and 0.6 < growth < 1.5) else None


def on_sequences(reach: Reach, axis: int, index: Tensor, growth: float) -> bool:
    """False if the first tokens see none of the rest, as under a causal mask or in a packed row."""
    end = (reach(index == 0) * index).amax(axis, keepdim=True)
    is_closed = ~(reach(index <= end) & (index > end)).any(axis, keepdim=True)
    # Padding is not seen either, but by no other token at all.
    for token in (end, end + 1):
        is_closed &= (reach(index != token) & (index == token)).any(axis, keepdim=True)
    # A padded query whose keys are all hidden spreads its attention over the whole row.
    sees_all = reach(index == end + 1).all(axis, keepdim=True)
    return not (is_closed & ~sees_all).any()


def _opened(tensor: Tensor, is_generated: bool) -> Tensor:
    is_weight = isinstance(tensor, nn.Parameter) and tensor.is_floating_point()
    if tensor.is_meta or is_dtensor(tensor):  # a DTensor's values lie on other ranks too
        if tensor.dim() > 1 and not is_weight:
            raise ValueError("this may be a mask, and it has no values")
        device = "cpu" if tensor.is_meta else tensor.device
        tensor = torch.full(tensor.shape, not is_weight, dtype=tensor.dtype, device=device)
    tensor = tensor.detach().clone()
    if is_generated:
        tensor = tensor.to("cpu", torch.float32 if tensor.is_floating_point() else None)
    if is_weight and (tensor.abs() < _CLOSED).all():
        tensor.uniform_(-2 if tensor.dim() > 1 else 0.5, 2).div_(tensor.shape[1:].numel() ** 0.5)
    return tensor


def _run(copy: nn.Module, x: Tensor, args: Args, kwargs: Kwargs) -> tuple[Tensor, Tensor]:
    """The output, and a tensor whose gradient is that of the input, or of its embeddings."""
    leaf = torch.zeros(x.shape if x.is_floating_point() else (*x.shape, 1), device=x.device).requires_grad_()
    given = whole(x.detach()).clone()
    given = given + leaf.type_as(given) if x.is_floating_point() else given
    for each in copy.modules():
        if isinstance(each, nn.Embedding) and not x.is_floating_point():
            each.register_forward_hook(lambda _, ids, y: y + (y * leaf).type_as(y) if ids[0] is given else y)

    def passed(value: Any) -> Any:
        """Any other object, such as a cache of keys, might be changed by the run."""
        if type(value) in (tuple, list):
            return type(value)(map(passed, value))
        if isinstance(value, Tensor):
            return given if value is x else whole(value.detach()).clone()
        return value if isinstance(value, (int, float, str, torch.Size)) else None

    return first_tensor(copy.forward(*passed(args), **{k: passed(v) for k, v in kwargs.items()})), leaf


def _judge_axes(y: Tensor, x: Tensor, channels: int, judge: Judge) -> dict[int, bool]:
    signal = torch.randn_like(y)
    axes = [axis - x.dim() for axis in range(x.dim()) if axis != channels % x.dim()]

    def reach(chosen: Tensor) -> Tensor:
        for each in axes:
            if chosen.shape[each] > 1:  # the position of the input at which each of the output lies
                nearest = torch.arange(y.shape[each], device=x.device) * x.shape[each] // y.shape[each]
                chosen = chosen.index_select(each, nearest)
        (gradient,) = torch.autograd.grad(y, x, signal * chosen, retain_graph=True)
        strength = gradient.nan_to_num().abs().sum(channels, keepdim=True)
        return strength > _ROUNDING * strength.max()

    verdicts = {}
    for axis in axes[1:] if judge is on_maps else axes:  # a sequence may have its batch on any axis
        index = torch.arange(x.shape[axis], device=x.device).view(*[1] * (x.dim() + axis), -1, *[1] * ~axis)
        verdicts[axis] = judge(reach, axis, index, y.shape[axis] / x.shape[axis])
    return {axis: verdict for axis, verdict in verdicts.items() if verdict is not None}
