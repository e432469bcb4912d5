"""Brings an argument of a module's call to the sites that run inside that call, and to no others."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import nn
from torch.fx import Proxy

from ..._core.torch_internals import backward_pass, call_with_passing_effects
from .arguments import Args, Argument, Kwargs
from .hooks import Stored

# This thread's open calls, each an attribute, which compiled code can both read and write. It is a global,
# since the compiler fixes the shape of a mask that it reaches through a module, and compiles each length.
OPEN = threading.local()


class OpenCall(NamedTuple):
    value: Any
    backward: int | None  # the backward pass that runs it again, or -1 for none; compiled code cannot tell


def open_call(key: str, value: Any) -> None:
    write(OPEN, key, OpenCall(value, None if torch.compiler.is_compiling() else backward_pass()))


def close_call(key: str) -> None:
    if getattr(OPEN, key, None) is not None:
        write(OPEN, key, None)


def current_call(key: str) -> OpenCall | None:
    call = getattr(OPEN, key, None)
    if call is None or torch.compiler.is_compiling():
        return call
    # A backward pass that starts inside one call may be running parts of another.
    return call if call.backward in (None, backward_pass()) else None


def write(target: object, name: str, value: Any) -> None:
    """`setattr`, which the compiler would otherwise refuse inside a checkpoint."""
    call_with_passing_effects(lambda: setattr(target, name, value))


def in_open_calls(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, made to run in the calls that are open now, whenever and wherever it runs."""
    values = {key: call.value for key in vars(OPEN) if (call := current_call(key))}

    def run(*args: Any, **kwargs: Any) -> Any:
        with patch.dict(vars(OPEN)):
            for key, value in values.items():
                open_call(key, value)
            return function(*args, **kwargs)

    return run


def is_traced(args: Args, kwargs: Kwargs) -> bool:
    """Whether torch.fx makes this call."""
    return any(isinstance(each, Proxy) for each in (*args, *kwargs.values()))


@dataclass(eq=False)
class Enclosing(Stored):
    """An argument of a module that holds sites. It is known on one thread, for as long as the call lasts."""

    argument: Argument
    key: str  # alike for a model's blocks, so that blocks that are compiled one by one share a graph
    given: bool = False  # whether any call has had the argument; of a flag, whether the latest has set it
    is_flag: bool = False  # which few calls set, so that only those need their sites to run inside them

    def __str__(self) -> str:
        return str(self.argument)

    def enter(self, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        """A forward pre-hook."""
        value = self.argument.read(args, kwargs)
        if (given := bool(value) if self.is_flag else self.given or value is not None) != self.given:
            write(self, "given", given)
        if given or value is not None or is_traced(args, kwargs):
            open_call(self.key, value)

    def leave(self, module: nn.Module, *call: Any) -> None:
        """A forward hook, which also runs after an error."""
        close_call(self.key)

    def read(self, args: Args, kwargs: Kwargs) -> Any:
        if (call := current_call(self.key)) is not None:
            return call.value
        if is_traced(args, kwargs):
            raise TypeError(
                f"torch.fx runs no hook of the model that it traces, so the sites would miss {self}; "
                "trace a module that calls this one"
            )
        if not self.given or not (torch.compiler.is_compiling() or backward_pass() >= 0):
            return None  # a part of the model was called on its own, with no such argument
        raise RuntimeError(
            "a site is checkpointed or compiled apart from the call that was given its "
            f"{self.argument.name}, so attach cannot be sure of that; checkpoint and compile the whole "
            "module that takes it, or attach after modules that take it themselves"
        )
