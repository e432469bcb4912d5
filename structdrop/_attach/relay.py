"""Carries what one module of a model is told, or computes, to the sites that run after it."""

import weakref
from collections import deque
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .arguments import Args, Argument, Kwargs

# Enough for 64 forward passes before one backward. A note is at most one (N, T) mask.
_NOTES = 128


class _Latest:
    """The last value of each relay, as an attribute, for compiled code."""


# A model's own hooks are compiled apart from its forward, so the mask is an input of that graph. Reached
# through one of torch.nn's modules, its shape would be fixed, and each length would compile again.
_GLOBAL = _Latest()


class _Note(NamedTuple):
    time: int
    device: torch.device | None
    value: Any


class Relay:
    """Gradient checkpointing runs a site again during backward, perhaps after other batches have passed.

    So each value is kept with the time on autograd's clock, which numbers the nodes of the graph as they are
    made. The replicas of DataParallel share a relay, and their notes are told apart by device.
    """

    def __init__(self, argument: Argument | None, of_block: bool) -> None:
        self.argument = argument
        self.layers: list[nn.Module] = []
        self._notes: deque[_Note] = deque(maxlen=_NOTES)
        self._compiled = False
        # Blocks that are compiled one by one share a graph only if nothing in them is named apart.
        self._own = _Latest() if of_block else None
        self._name = "value" if of_block else f"relay_{id(self)}"
        setattr(self._latest(), self._name, None)
        weakref.finalize(self, delattr, self._latest(), self._name)

    def __reduce__(self) -> tuple[Any, ...]:
        return Relay, (self.argument, self._own is not None), {"layers": self.layers}

    def note_argument(self, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        """A forward pre-hook."""
        if self.argument and self._is_wanted():
            self._note(self.argument.read(args, kwargs), _device(args, kwargs))

    def note_end(self, module: nn.Module, args: Args, kwargs: Kwargs, output: Any) -> None:
        """A forward hook, so that a site that is then called on its own does not get this call's mask."""
        if not torch.compiler.is_compiling() and self._is_wanted():
            self._notes.append(_Note(_now(), _device(args, kwargs), None))

    def note_grid(self, module: nn.Module, args: Args, kwargs: Kwargs, output: Tensor) -> None:
        """A forward hook, for the convolution that cuts an image into patches."""
        if self._is_wanted():
            self._note((output.shape[-2], output.shape[-1]), output.device)

    def read(self, device: torch.device) -> Any:
        if torch.compiler.is_compiling() or self._compiled:
            return getattr(self._latest(), self._name)
        notes = list(self._notes)
        notes = [note for note in notes if note.device == device] or notes
        if torch._C._current_autograd_node() is None:
            return notes[-1].value if notes else None
        now = _now()
        for note in reversed(notes):
            if note.time <= now:
                return note.value
        if len(self._notes) < _NOTES:
            return None
        raise RuntimeError(
            f"a checkpointed model ran over {_NOTES // 2} times before this backward, and attach no longer "
            "has the first call's mask or grid; call backward sooner"
        )

    def _is_wanted(self) -> bool:
        return any(layer.training for layer in self.layers)

    def _note(self, value: Any, device: torch.device | None) -> None:
        if not torch.compiler.is_compiling():
            self._notes.append(_Note(_now(), device, value))
        elif value is None and getattr(self._latest(), self._name) is None:
            return  # the compiler allows no write inside a checkpoint
        setattr(self._latest(), self._name, value)
        self._compiled = torch.compiler.is_compiling()

    def _latest(self) -> _Latest:
        return _GLOBAL if self._own is None else self._own


def _now() -> int:
    """During backward, the time at which the running node was made."""
    node = torch._C._current_autograd_node()
    return torch._C._autograd._get_sequence_nr() if node is None else node._sequence_nr()


def _device(args: Args, kwargs: Kwargs) -> torch.device | None:
    return next((value.device for value in (*args, *kwargs.values()) if isinstance(value, Tensor)), None)
