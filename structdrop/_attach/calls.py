"""Brings an argument of a module's call to the sites that run inside that call, and to no others."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from .._core.torch_internals import backward_pass
from .arguments import Args, Argument, Kwargs

# This thread's open calls, each an attribute, which compiled code can both read and write. It is a global,
# since the compiler fixes the shape of a mask that it reaches through a module, and compiles each length.
OPEN = threading.local()

# The attribute through which a layer of transformers calls torch's checkpoint.
_CHECKPOINT = "_gradient_checkpointing_func"


class Call(NamedTuple):
    value: Any
    backward: int | None  # the backward pass that runs it again, or -1 for none; compiled code cannot tell


def open_call(key: str, value: Any) -> None:
    setattr(OPEN, key, Call(value, None if torch.compiler.is_compiling() else backward_pass()))


def close_call(key: str) -> None:
    # The compiler allows no write inside a checkpoint, so there is none unless it is needed.
    if getattr(OPEN, key, None) is not None:
        setattr(OPEN, key, None)


def current_call(key: str) -> Call | None:
    call = getattr(OPEN, key, None)
    if call is None or torch.compiler.is_compiling():
        return call
    # A backward pass that starts inside one call may be running parts of another.
    return call if call.backward in (None, backward_pass()) else None


@dataclass(eq=False)
class Enclosing:
    """An argument of a module that holds sites. It is known on one thread, for as long as the call lasts."""

    argument: Argument
    key: str  # alike for a model's blocks, so that blocks that are compiled one by one share a graph
    given: bool = False  # whether any call has had the argument

    def enter(self, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        """A forward pre-hook."""
        value = self.argument.read(args, kwargs)
        if isinstance(value, torch.fx.Proxy):
            raise self.untraceable()
        if value is not None:
            self.given = True
        if self.given:
            open_call(self.key, value)

    def leave(self, module: nn.Module, args: Args, kwargs: Kwargs, output: Any) -> None:
        """A forward hook, which also runs after an error."""
        close_call(self.key)

    def read(self, args: Args, kwargs: Kwargs) -> Any:
        if not self.given:
            return None
        if (call := current_call(self.key)) is not None:
            return call.value
        if not torch.compiler.is_compiling() and backward_pass() < 0:
            return None  # a part of the model was called on its own, with no such argument
        raise RuntimeError(
            "a site is checkpointed or compiled apart from the call that was given its "
            f"{self.argument.name}, so attach cannot be sure of that; checkpoint and compile the whole "
            "module that takes it, or attach after modules that take it themselves"
        )

    def untraceable(self) -> TypeError:
        return TypeError(
            f"torch.fx would trace away the call whose {self.argument.name} the sites inside it need; "
            "attach after modules that take it themselves, or have the tracer take that module as a leaf"
        )


@dataclass(eq=False)
class EnclosingFlag(Enclosing):
    """A flag that few calls set. Only those calls need their sites to run inside them."""

    is_set: bool = False  # in the latest call

    def enter(self, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        super().enter(module, args, kwargs)
        is_set = bool(self.argument.read(args, kwargs))
        if is_set != self.is_set:  # the compiler allows no write inside a checkpoint
            self.is_set = is_set

    def read(self, args: Args, kwargs: Kwargs) -> Any:
        if self.given and (self.is_set or current_call(self.key) is not None):
            return super().read(args, kwargs)
        return None


@dataclass(eq=False)
class CarryIntoCheckpoints:
    """A forward pre-hook. A layer of transformers is run again without its hooks, so the open calls go along.

    Checkpointing may be turned on at any time, which is why this is not done once by `attach`.
    """

    paths: list[str]  # from the hooked module to such layers

    def __call__(self, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        if torch.compiler.is_compiling():
            return  # a graph that is run again has its inputs
        for path in self.paths:
            layer = module.get_submodule(path)
            checkpoint = vars(layer).get(_CHECKPOINT)
            if checkpoint is not None and not isinstance(checkpoint, Carrying):
                setattr(layer, _CHECKPOINT, Carrying(checkpoint))


@dataclass(eq=False)
class Carrying:
    """Stands in for a checkpoint function, and runs its function in the calls that are open now."""

    checkpoint: Callable[..., Any]

    def __call__(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            values = {key: call.value for key in vars(OPEN) if (call := current_call(key))}
            function = partial(_run_in, values, function)
        return self.checkpoint(function, *args, **kwargs)


def stop_carrying(module: nn.Module) -> None:
    if isinstance(checkpoint := vars(module).get(_CHECKPOINT), Carrying):
        setattr(module, _CHECKPOINT, checkpoint.checkpoint)


def _run_in(values: dict[str, Any], function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    before = {key: getattr(OPEN, key, None) for key in values}
    for key, value in values.items():
        open_call(key, value)
    try:
        return function(*args, **kwargs)
    finally:
        vars(OPEN).update(before)
