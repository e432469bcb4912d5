"""A model as a tree that can be walked both ways."""

from collections.abc import Iterator
from functools import cached_property
from operator import attrgetter
from typing import Any

from torch import nn

from .._layers.modules import Layer
from .anatomy import Weights, weights_of
from .families import family_of
from .libraries import is_whole_model, libraries


class Place:
    """A module, and where it lies in the model. structdrop's own layers are no places."""

    def __init__(self, module: nn.Module, name: str = "", parent: "Place | None" = None) -> None:
        self.module = module
        self.name = name
        self.parent = parent
        self.family = family_of(module)
        self.is_block = self.family is not None  # `discovery` marks the others
        prefix = f"{name}." if name else ""
        self.children = [
            Place(child, prefix + key, self)
            for key, child in module.named_children()
            if not isinstance(child, Layer)
        ]

    def __str__(self) -> str:
        return f"{self.name!r} ({self.kind})" if self.name else self.kind

    @property
    def kind(self) -> str:
        return type(self.module).__name__

    @property
    def key(self) -> str:
        """The last part of the name."""
        return self.name.rpartition(".")[2]

    @cached_property
    def weights(self) -> list[Weights]:
        """Of the layers that this is or holds, in the order in which they were made."""
        own = weights_of(self.module)
        return [own] if own else [each for child in self.children for each in child.weights]

    def upwards(self) -> Iterator["Place"]:
        """This place, and then those that hold it."""
        yield self
        if self.parent:
            yield from self.parent.upwards()

    def tower(self) -> list["Place"]:
        """`upwards()`, as far as the library's model that this lies in. Beyond it are other inputs' masks."""
        if self.parent is None or is_whole_model(self.module):
            return [self]
        return [self, *self.parent.tower()]

    def downwards(self) -> Iterator["Place"]:
        """This place, and then those that it holds."""
        yield self
        for child in self.children:
            yield from child.downwards()

    def before(self, holder: "Place") -> list["Place"]:
        """The places in `holder` that were made before this one, in that order."""
        places = list(holder.downwards())
        around = set(self.upwards())
        return [place for place in places[: places.index(self)] if place not in around]

    def get(self, path: str) -> Any:
        return attrgetter(path)(self.module)

    def find(self, path: str | None) -> "Place | None":
        name = f"{self.name}.{path}" if self.name else path
        return next((place for place in self.downwards() if path and place.name == name), None)

    def block(self) -> "Place | None":
        """The block that this is, or lies in."""
        return next((place for place in self.upwards() if place.is_block), None)

    def nearest_block(self) -> "Place | None":
        """`block()`, or else a block of the library's model that this lies in."""
        around = (
            place
            for holder in self.tower()
            if libraries(holder.module)
            for place in holder.downwards()
            if place.is_block
        )
        return self.block() or next(around, None)
