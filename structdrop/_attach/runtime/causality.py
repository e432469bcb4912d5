"""Keeps a layer that looks at later tokens out of a model in which no token may see a later one."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..._core.torch_internals import assert_without_waiting
from ..._layers.modules import AttentionDropout
from .arguments import HIDDEN, Args, Argument, Kwargs, can_look
from .calls import is_traced
from .hooks import Stored
from .reading import OutputReader
from .trial import on_sequences, try_module


def leak(layer: nn.Module, where: object, fault: str = "is causal") -> str:
    if isinstance(layer, AttentionDropout):
        fix = "use ProbDropBlock, DropBlock, BatchDropBlock or Dropout"
    else:
        fix = "leave out causal=False and any layout of maps"
    return (
        f"this {type(layer).__name__} looks at every token, so it would leak later tokens to earlier ones in "
        f"{where}, which {fault}; {fix}"
    )


@dataclass(eq=False)
class CausalWatch(Stored):
    """A forward pre-hook, for alike modules, that finds out whether a call of one is causal."""

    layers: list[nn.Module]  # which cannot be causal, so that such a call is an error
    grids: list[tuple[nn.Module, OutputReader]]  # layers that can, if their patches are read as a sequence
    flags: list[Argument]
    masks: list[Argument]
    channels: int | None = None  # the input's axis of channels, if the module's behaviour is to be tried
    is_untried: bool = False  # whether it must be, and the plan could not try it

    def __post_init__(self) -> None:
        self._cleared: Callable[[], Any] = lambda: None  # the mask that was last found not to be causal
        self._tried: set[tuple[Any, ...]] = set()  # the kinds of call that were found not to be

    def __call__(self, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        layers = [*self.layers[:1], *(layer for layer, _ in self.grids[:1])]
        if not any(layer.training for layer in layers) or is_traced(args, kwargs):
            return
        call = f"this call of {type(module).__name__}"
        message = leak(layers[0], call, "is causal or packs several sequences in a row")
        if self._is_causal(module, args, kwargs, message):
            if self.layers or torch.compiler.is_compiling():
                raise ValueError(message)
            for _, reader in self.grids:
                reader.leave_the_grid()
            self.grids = []

    def _is_causal(self, module: nn.Module, args: Args, kwargs: Kwargs, message: str) -> bool:
        if any(flag.read(args, kwargs) is True for flag in self.flags):
            return True
        for argument in self.masks:
            mask = argument.read(args, kwargs)
            if argument.name == "position_ids":  # they start again at each document of a packed row
                is_packed = isinstance(mask, Tensor) and self.masks[0].read(args, kwargs) is None
                if is_packed and can_look() and (mask[..., 1:] < mask[..., :-1]).any():
                    return True
                continue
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
        if self.channels is None or (kind := _kind_of_call(args, kwargs)) in self._tried:
            return False
        verdicts = try_module(module, args, kwargs, self.channels, on_sequences)
        if verdicts is None and self.is_untried:
            raise ValueError(f"a copy of the block does not run, so attach must assume that {message}")
        if verdicts and not all(verdicts.values()):
            return True
        self.is_untried = False
        self._tried.add(kind)
        return False


def _kind_of_call(args: Args, kwargs: Kwargs) -> tuple[Any, ...]:
    """Which arguments it has, with the values of flags and the number of each tensor's axes."""
    return tuple(
        (name, each if isinstance(each, bool) else each.dim() if isinstance(each, Tensor) else each is None)
        for name, each in (*enumerate(args), *kwargs.items())
    )


def _hides_later_tokens(mask: Tensor) -> Tensor:
    """Whether a real token is hidden from an earlier one that it sees, or from its neighbour.

    It holds whichever value marks a hidden key. Padding is a key that all other queries treat alike.
    """
    marked = mask <= HIDDEN if mask.is_floating_point() else mask == 0
    if mask.is_floating_point():  # floats may also be flags
        marked = torch.where(marked.any(), marked, mask == 0)
    own = marked.diagonal(dim1=-2, dim2=-1)
    others = marked.sum(-2) - own.long()
    varies = (others > 0) & (others < mask.shape[-1] - 1)
    sees_earlier = varies[..., None, :] | (marked == own[..., None])
    is_parted = (marked.diagonal(1, -2, -1) != own[..., 1:]) & varies[..., 1:] & varies[..., :-1]
    return ((marked != marked.mT).tril(-1) & varies[..., None] & sees_earlier).any() | is_parted.any()
