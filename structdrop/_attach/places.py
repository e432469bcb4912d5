"""A model as a tree that can be walked both ways."""

from collections.abc import Iterator
from functools import cached_property
from operator import attrgetter
from typing import Any

from torch import nn

from .families import PATCHES, SEQUENCE, family_of, is_whole_model, libraries


class Place:
    """A module, and where it lies in the model."""

    def __init__(self, module: nn.Module, name: str = "", parent: "Place | None" = None) -> None:
        self.module, self.name, self.parent = module, name, parent
        self.family = family_of(module)
        prefix = f"{name}." if name else ""
        self.children = [Place(child, prefix + key, self) for key, child in module.named_children()]

    def __str__(self) -> str:
        kind = type(self.module).__name__
        return f"{self.name!r} ({kind})" if self.name else kind

    def upwards(self) -> Iterator["Place"]:
        """This place, and then those that hold it."""
        yield self
        if self.parent:
            yield from self.parent.upwards()

    def tower(self) -> Iterator["Place"]:
        """`upwards()`, as far as the library's model that this lies in. Beyond it are other inputs' masks."""
        for place in self.upwards():
            yield place
            if is_whole_model(place.module):
                break

    def downwards(self) -> Iterator["Place"]:
        """This place, and then those that it holds."""
        yield self
        for child in self.children:
            yield from child.downwards()

    def get(self, path: str) -> Any:
        return attrgetter(path)(self.module)

    def find(self, path: str | None) -> "Place | None":
        name = f"{self.name}.{path}" if self.name else path
        return next((place for place in self.downwards() if path and place.name == name), None)

    def block(self) -> "Place | None":
        """The known block that this is, or lies in."""
        return next((place for place in self.upwards() if place.family), None)

    def nearest_block(self) -> "Place | None":
        """`block()`, or else a known block of the library's model that this lies in."""
        around = (
            place
            for holder in self.tower()
            if libraries(holder.module)
            for place in holder.downwards()
            if place.family
        )
        return self.block() or next(around, None)

    @cached_property
    def output(self) -> str | None:
        """What this module returns, as `Family.output` says it, where that is known."""
        if self.family:
            return self.family.output
        nearest = self.nearest_block()
        output = nearest.output if nearest else None
        # A text model has tokens throughout, and an image model only in its blocks.
        return output if output == SEQUENCE or (output == PATCHES and self.block()) else None

    def fact(self, field: str) -> Any:
        """Of the nearest block: the value to which a field of its family is the path, or None."""
        block = self.nearest_block()
        path = block and getattr(block.family, field)
        return block.get(path) if block and path else None
