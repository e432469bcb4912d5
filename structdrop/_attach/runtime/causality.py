"""Keeps a layer that looks at later tokens out of a model in which no token may see a later one."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..._core.torch_internals import assert_without_waiting
from ..._layers.modules import AttentionDropout
from ..scratch import scratch_copy
from .arguments import HIDDEN, Args, Argument, Kwargs, can_look
from .calls import is_traced
from .hooks import Stored
from .reading import Reading
from .site import first_tensor

# A module that mixes no tokens yet, as one with zeros for weights, is tried again in these of its calls.
_TRIED_CALLS = {2**power for power in range(12)}

_ENOUGH_CHANGES = 12  # of one token's outputs, to show that another token reaches it


def leak(layer: nn.Module, where: object) -> str:
    if isinstance(layer, AttentionDropout):
        cure = "use ProbDropBlock, DropBlock, BatchDropBlock or Dropout"
    else:
        cure = "leave out causal=False and any layout of maps"
    return (
        f"this {type(layer).__name__} looks at every token, so it would leak later tokens to earlier ones in "
        f"{where}, which is causal; {cure}"
    )


@dataclass(eq=False)
class CausalWatch(Stored):
    """A forward pre-hook, for alike modules, that finds out whether a call of one is causal."""

    layers: list[nn.Module]  # which cannot be causal, so that such a call is an error
    grids: list[tuple[nn.Module, Reading]]  # layers that can, if their patches are read as a sequence
    flags: list[Argument]
    masks: list[Argument]
    token_axes: tuple[int, ...] = ()  # of the input, if the module's own behaviour is to be tried
    is_untried: bool = False  # whether not even the plan could try it
    calls: int = 0

    def __post_init__(self) -> None:
        self._cleared: Callable[[], Any] = lambda: None  # the mask that was last found not to be causal
        self._tried: set[tuple[Any, ...]] = set()  # the kinds of call that were found not to be

    def __call__(self, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        layers = [*self.layers[:1], *(layer for layer, _ in self.grids[:1])]
        if not any(layer.training for layer in layers) or is_traced(args, kwargs):
            return
        message = leak(layers[0], f"this call of {type(module).__name__}")
        if self._is_causal(module, args, kwargs, message):
            if self.layers or torch.compiler.is_compiling():
                raise ValueError(message)
            for _, reading in self.grids:
                reading.leave_the_grid()
            self.grids = []

    def _is_causal(self, module: nn.Module, args: Args, kwargs: Kwargs, message: str) -> bool:
        if any(flag.given(args, kwargs) is True for flag in self.flags):
            return True
        for argument in self.masks:
            mask = argument.given(args, kwargs)
            least = 3 if argument.name == "attention_mask" else 2  # with fewer axes it is padding alone
            if not isinstance(mask, Tensor) or mask.dim() < least or mask.shape[-2] != mask.shape[-1]:
                continue
            if not can_look():
                assert_without_waiting(~_hides_later_tokens(mask), message)
            elif mask is not self._cleared():
                if _hides_later_tokens(mask):
                    return True
                self._cleared = weakref.ref(mask)
        if not can_look():
            if self.is_untried:  # unless the graph must be whole, the compiler now leaves this call to Python
                raise RuntimeError(
                    f"attach must see whether {type(module).__name__} is causal; run one batch "
                    "in training mode before compiling or capturing the model"
                )
            return False
        self.is_untried = False
        if not self.token_axes or (kind := _kind_of_call(args, kwargs)) in self._tried:
            return False
        self.calls += 1
        found = (
            behaves_causally(module, args, kwargs, self.token_axes) if self.calls in _TRIED_CALLS else None
        )
        if found is not None:
            self.calls = 0
        if found is False:
            self._tried.add(kind)
        return bool(found)


def _kind_of_call(args: Args, kwargs: Kwargs) -> tuple[Any, ...]:
    """Which arguments it has, with the values of flags and the number of each tensor's axes."""
    return tuple(
        (name, each if isinstance(each, bool) else each.dim() if isinstance(each, Tensor) else each is None)
        for name, each in (*enumerate(args), *kwargs.items())
    )


def _hides_later_tokens(mask: Tensor) -> Tensor:
    """Whether some token sees an earlier one that may not see it in turn, and neither is padding.

    It holds whichever value marks a hidden key. Padding is a key that all other queries treat alike.
    """
    marked = mask <= HIDDEN if mask.is_floating_point() else mask == 0
    if mask.is_floating_point():  # floats may also be flags
        marked = torch.where(marked.any(), marked, mask == 0)
    own = marked.diagonal(dim1=-2, dim2=-1)
    others = marked.sum(-2) - own.long()
    varies = (others > 0) & (others < mask.shape[-1] - 1)
    sees_earlier = varies[..., None, :] | (marked == own[..., None])
    return ((marked != marked.mT).tril(-1) & varies[..., None] & sees_earlier).any()


def behaves_causally(module: nn.Module, args: Args, kwargs: Kwargs, axes: tuple[int, ...]) -> bool | None:
    """Runs a copy of the module with parts of its input changed, and sees which tokens' outputs change.

    Returns None if that does not tell: the module mixes no tokens, or its copy does not run.
    """
    args, kwargs = (args, kwargs) if args or not kwargs else _first_by_position(kwargs)
    if not args or not isinstance(x := args[0], Tensor) or x.dim() != 2 + x.is_floating_point():
        return None
    # Any other object, such as a cache of keys, might be changed by a run.
    rest = [each if _is_plain(each) else None for each in args[1:]]
    kwargs = {name: each if _is_plain(each) else None for name, each in kwargs.items()}

    def run(x: Tensor) -> Tensor:
        with (
            torch.no_grad(),
            torch.random.fork_rng([] if x.is_cpu else [x.device], device_type=x.device.type),
        ):
            return first_tensor(copy.forward(x.clone(), *rest, **kwargs))

    try:
        with scratch_copy(
            module, lambda each: each if isinstance(each, nn.Parameter) else each.clone()
        ) as copy:
            verdicts = {flows_one_way(run, x.detach(), axis) for axis in axes}
    except Exception:  # whatever the module's own code makes of these inputs
        return None
    return True if True in verdicts else False if False in verdicts else None


def _is_plain(value: Any) -> bool:
    return (
        all(map(_is_plain, value))
        if isinstance(value, tuple)
        else isinstance(value, (Tensor, int, float, str))
    )


def _first_by_position(kwargs: Kwargs) -> tuple[Args, Kwargs]:
    first, *rest = kwargs
    return (kwargs[first],), {name: kwargs[name] for name in rest}


def flows_one_way(run: Callable[[Tensor], Tensor], x: Tensor, axis: int) -> bool | None:
    """Whether, in some sample, there is a cut that influence crosses from earlier to later tokens only."""
    clean, length, batch_axis = run(x), x.shape[axis], int(axis == 0)
    if length < 3 or clean.shape[axis] != length or clean.shape[batch_axis] != x.shape[batch_axis]:
        return None
    other = x + x.flip(-1).roll(1, axis).sin() + 0.5 if x.is_floating_point() else (x + 1) % (x.max() + 1)

    # A branch that is scaled down to the last bit changes a few elements by chance, which shows no direction.
    enough = min(clean.numel() // (x.shape[batch_axis] * length * 4), _ENOUGH_CHANGES)

    def changed_by(start: int, end: int, more_than: int = 0) -> Tensor:
        """`(N, T)`: the tokens of which over `more_than` outputs change with those from `start` to `end`."""
        y = run(x.slice_scatter(other.narrow(axis, start, end - start), axis, start, end))
        differs = (y != clean) & ~clean.isnan()
        by_token = differs.movedim((batch_axis, axis), (0, 1)).reshape(x.shape[batch_axis], length, -1)
        return by_token.sum(2) > more_than

    verdict = None
    for cut in sorted({1, length // 2, length - 2}):
        backward = changed_by(cut, length)
        if 0 < (start := int(backward.any(0).int().argmax())) < cut:  # move to the start of a chunk
            cut, backward = start, changed_by(start, length)
        looks_ahead = backward[:, :cut].any(1)
        verdict = False if looks_ahead.any() else verdict
        if looks_ahead.all():
            continue
        # Influence does not come back from padding either, but padding reaches no other token at all.
        is_real = changed_by(cut, cut + 1, enough)[:, cut + 1 :].any(1)
        if (~looks_ahead & is_real & changed_by(0, cut, enough)[:, cut:].any(1)).any():
            return True
    return verdict
