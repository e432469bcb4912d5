"""Opens models that release 0.1.0 pickled, whose sites got their masks and grids through a `Relay`."""

from typing import Any

import torch
from torch import Tensor, nn

from .arguments import Args, Argument, Kwargs
from .calls import CarryIntoCheckpoints, Enclosing
from .grids import PatchGrid
from .libraries import is_checkpointing_layer


class Relay:
    """The names that such a pickle holds, in front of today's sources."""

    def __init__(self, argument: Argument | None, of_block: bool) -> None:
        self.argument = argument
        self.of_block = of_block
        key = "stored_block" if of_block else f"stored_{id(self)}"
        self.source: Any = PatchGrid(key) if argument is None else Enclosing(argument, key)
        self._carry: CarryIntoCheckpoints | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Relay, (self.argument, self.of_block)

    def note_argument(self, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        if not torch.compiler.is_compiling():
            if self._carry is None:
                paths = [path for path, each in module.named_modules() if is_checkpointing_layer(each)]
                self._carry = CarryIntoCheckpoints(paths)
            self._carry(module, args, kwargs)
        self.source.enter(module, args, kwargs)

    def note_end(self, module: nn.Module, args: Args, kwargs: Kwargs, output: Any) -> None:
        self.source.leave(module, args, kwargs, output)

    def note_grid(self, module: nn.Module, args: Args, kwargs: Kwargs, output: Tensor) -> None:
        self.source.note(module, args, kwargs, output)

    def read(self, args: Args, kwargs: Kwargs) -> Any:
        if self.argument is None:
            self.source.follow(None, args, kwargs)
        return self.source.read(args, kwargs)
