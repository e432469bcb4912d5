"""A copy of a module whose code can be run on trial, and leaves no trace."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from .shared_state import restoring_shared_state


@contextmanager
def scratch_copy(module: nn.Module, stand_in: Callable[[Tensor], Any]) -> Iterator[nn.Module]:
    """A copy in eval mode and without hooks, with `stand_in(tensor)` in the place of each tensor.

    On leaving, the random generators and the state that the copy shares with the module are as they were.
    """
    generator = random.getstate()
    try:
        with restoring_shared_state(module), torch.random.fork_rng([]):
            yield _copy(module, stand_in)
    finally:
        random.setstate(generator)


def _copy(module: nn.Module, stand_in: Callable[[Tensor], Any]) -> nn.Module:
    copies: dict[nn.Module, nn.Module] = {each: object.__new__(type(each)) for each in module.modules()}

    def copied(value: Any) -> Any:
        if isinstance(value, (nn.Module, Tensor)):
            return stand_in(value) if isinstance(value, Tensor) else copies.get(value, value)
        if isinstance(value, MethodType):
            return MethodType(value.__func__, copied(value.__self__))
        if type(value) is dict:
            return {key: copied(each) for key, each in value.items()}
        return [copied(each) for each in value] if type(value) is list else value

    for original, copy in copies.items():
        nn.Module.__init__(copy)
        for name, value in vars(original).items():
            if name in ("_parameters", "_buffers", "_modules"):
                vars(copy)[name] = copied(dict(value))
            elif name not in vars(copy) and name not in ("forward", "_compiled_call_impl"):
                vars(copy)[name] = copied(value)
        vars(copy)["training"] = False
    return copies[module]
