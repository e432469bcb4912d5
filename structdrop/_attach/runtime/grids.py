"""Tells a site the grid on which its call's patches lie, where its block is not told."""

import threading
import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._core.torch_internals import compilation, running_node_notes
from .arguments import Args, Kwargs
from .calls import close_call, current_call, open_call
from .hooks import Stored

GridSize = tuple[int, ...]


class _Cut(NamedTuple):
    grid: GridSize
    compilation: str | None  # that of the graph in which the image was cut, if it was in one


@dataclass(eq=False)
class PatchGrid(Stored):
    """The grid of the convolution that cuts an image into patches.

    In a forward pass that is the last one that this thread has cut. But checkpointing runs a block again
    later, and passes it only its tokens. So each block's tokens are filed with their grid, for that time.
    """

    key: str

    def __post_init__(self) -> None:
        self._thread = threading.local()
        # By storage, since a reentrant checkpoint passes another tensor on the same memory.
        self._filed: weakref.WeakKeyDictionary[Any, set[GridSize]] = weakref.WeakKeyDictionary()
        self._trained_on: set[GridSize] = set()
        self._cut_unseen = False  # whether compiled code may have cut grids that are not in that set

    def enter(self, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        """A forward pre-hook, for a module that holds both the convolution and the blocks."""
        open_call(self.key, module.training)

    def leave(self, module: nn.Module, *call: Any) -> None:
        """A forward hook for that module, which also runs after an error."""
        close_call(self.key)

    def note(self, module: nn.Module, args: Args, kwargs: Kwargs, output: Tensor) -> None:
        """A forward hook, for the convolution."""
        if isinstance(output, torch.fx.Proxy):
            return
        grid = tuple(output.shape[2:])
        if torch.compiler.is_compiling():
            self._thread.cut = _Cut(grid, compilation())
            self._cut_unseen = True
        else:
            self._keep(grid)
            call = current_call(self.key)
            only_infers = call is not None and not (call.value or torch.is_grad_enabled())
            if not only_infers:
                self._trained_on.add(tuple(map(int, grid)))

    def follow(self, module: nn.Module | None, args: Args, kwargs: Kwargs) -> None:
        """A forward pre-hook, for a block. It files its tokens, or looks them up if it is run again."""
        if torch.compiler.is_compiling():
            return
        try:
            storage = next(x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)).untyped_storage()
        except (StopIteration, NotImplementedError):  # a tensor has none under torch.func's transforms
            return
        if running_node_notes() is not None and storage in self._filed:
            grids = self._filed[storage]
            self._keep(next(iter(grids)) if len(grids) == 1 else None)
        elif grid := self._kept():
            self._filed.setdefault(storage, set()).add(grid)

    def read(self, args: Args, kwargs: Kwargs) -> GridSize | None:
        if torch.compiler.is_compiling():
            # A graph cannot tell whether a checkpoint is running it again, long after the cut.
            cut = getattr(self._thread, "cut", None)
            if cut is not None and (current_call(self.key) is not None or cut.compilation == compilation()):
                return cut.grid
        elif grid := self._kept():
            return grid
        if len(self._trained_on) == 1 and not self._cut_unseen:
            return next(iter(self._trained_on))
        raise RuntimeError(
            "a site is checkpointed or compiled apart from the patch embedding, so attach cannot be sure of "
            "its grid; compile the whole model and not its blocks, or attach with layout=TokenGrid(size, "
            "prefix) or layout=Tokens(heads)"
        )

    def _keep(self, grid: GridSize | None) -> None:
        """Remember the grid on this thread, or in backward on the autograd node that runs the block again."""
        notes = running_node_notes()
        if notes is None:
            self._thread.cut = _Cut(grid, None) if grid else None
        else:
            notes[self] = grid

    def _kept(self) -> GridSize | None:
        notes = running_node_notes()
        if notes is not None:
            return notes.get(self)
        cut = getattr(self._thread, "cut", None)
        return cut.grid if cut else None
