"""A model as a tree that can be walked both ways. What is asked of a node twice is worked out once."""

import re
from bisect import insort
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

from torch import nn

from .._layers.modules import is_our_layer
from .introspection import Weights, class_names, own_heads, weights_of

_CLASS_TOKENS = re.compile(r"(^|\.)(cls|class|(cls|class|dist\w*|reg\w*)_(tokens?|embedding))$")


class Node:
    """A module, and where it lies in the model. structdrop's own layers are no nodes."""

    def __init__(
        self, module: Any, library_of: Callable[[type], Any], name: str = "", parent: Any = None
    ) -> None:
        """`library_of` gives the `Library` of a module's class."""
        self.module = module
        self.name = name
        self.parent: Node | None = parent
        self.kind = type(module).__name__
        self.key = name.rpartition(".")[2]
        self.library = library_of(type(module))
        self.family = next(filter(None, map(self.library.families.get, class_names(type(module)))), None)
        self.is_whole = self.is_a(self.library.whole_blocks)
        is_linear = self.is_a(self.library.linears)
        self.own_weights = Weights(True, *module.weight.shape) if is_linear else weights_of(module)
        self.is_model = hasattr(type(module), self.library.model_method)
        self.is_in_a_sequential = parent is not None and isinstance(parent.module, nn.Sequential)
        self.is_block = False  # until `planning.blocks` marks it
        self.blocks: list[Node] = []  # those that this is or holds, in the model's order
        self.root: Node = parent.root if parent else self
        # The nearest whole model around this, such as one tower of CLIP. No mask is looked for beyond it.
        self.tower: Node = self if parent is None or self.is_model else parent.tower
        self.by_name: dict[str, Node] = parent.by_name if parent else {}  # all of the model's nodes
        self.order = len(self.by_name)
        self.by_name[name] = self
        self.children = [
            Node(child, library_of, f"{name}.{key}" if name else key, self)
            for key, child in module.named_children()
            if not is_our_layer(child)
        ]

    def __str__(self) -> str:
        return f"{self.name!r} ({self.kind})" if self.name else self.kind

    def is_a(self, classes: set[str]) -> bool:
        return not classes.isdisjoint(class_names(type(self.module)))

    def upwards(self, last: "Node | None" = None) -> Iterator["Node"]:
        """This node, and then those that hold it, as far as `last`."""
        node: Node | None = self
        while node:
            yield node
            node = None if node is last else node.parent

    def path_from(self, holder: "Node") -> str:
        return self.name.removeprefix(holder.name).lstrip(".")

    def find(self, path: str | None) -> "Node | None":
        return self.by_name.get(f"{self.name}.{path}".lstrip(".")) if path else None

    @cached_property
    def downwards(self) -> list["Node"]:
        """This node, and then all that it holds, in the order in which they were made."""
        return [self, *(each for child in self.children for each in child.downwards)]

    @cached_property
    def uses(self) -> Counter[nn.Module]:
        """How many names each module has in this one."""
        return Counter(module for _, module in self.module.named_modules(remove_duplicate=False))

    @cached_property
    def weighted(self) -> list["Node"]:
        """The convolutions, linear layers, norms and the like that this is or holds."""
        return [self] if self.own_weights else [each for child in self.children for each in child.weighted]

    @cached_property
    def weights(self) -> list[Weights]:
        return [node.own_weights for node in self.weighted if node.own_weights]

    @cached_property
    def depth(self) -> int:
        """How many of its layers with weights are not norms."""
        return sum(not each.is_norm for each in self.weights)

    @cached_property
    def map_axes(self) -> set[int]:
        """How many axes the maps of its convolutions have."""
        return {each.map_axes for each in self.weights} - {0}

    @cached_property
    def width(self) -> int | None:
        """How many channels its tokens have: as many as its first layer takes, since a block adds to them."""
        return next((each.takes for each in self.weights if each.channels_last), None)

    @cached_property
    def heads(self) -> int | None:
        """How many heads its first attention has. Some keep the number only in their config."""
        modules = [node.module for node in self.downwards]
        counts = map(own_heads, (*modules, *(vars(each).get("config") for each in modules)))
        return next(filter(None, counts), None)

    @cached_property
    def batch_first(self) -> bool | None:
        """The flag of its first `nn.MultiheadAttention` or RNN, if it has one."""
        flagged = (nn.MultiheadAttention, nn.RNNBase)
        return next((n.module.batch_first for n in self.weighted if isinstance(n.module, flagged)), None)

    @cached_property
    def is_for_text(self) -> bool:
        """Whether it is a whole model with no convolution in it, nor before it, and so has only tokens."""
        source = self if any(isinstance(each.module, nn.Embedding) for each in self.weighted) else self.root
        return self.is_model and self.library.is_for_any_input and not source.map_axes

    @cached_property
    def class_tokens(self) -> int:
        """How many tokens the model puts before its input, or else reads its answer from."""
        found = (weight for name, weight in self.module.named_parameters() if _CLASS_TOKENS.search(name))
        return 1 if self.is_for_text else sum(weight.numel() // weight.shape[-1] for weight in found)

    @cached_property
    def is_stock(self) -> bool:
        """Whether all the code that mixes its positions is its library's own, or torch's."""
        mixing = (each for each in self.downwards if each.map_axes or not each.own_weights)
        packages = {type(each.module).__module__.partition(".")[0] for each in mixing}
        return packages <= {self.library.package, "torch", "peft"}

    @cached_property
    def has_patches(self) -> bool:
        """Whether it is part of a library's image model, in which tokens are patches that see each other."""
        of_images = self.library.is_for_images or (self.library.is_for_any_input and self.root.map_axes - {1})
        return bool(of_images) and self.is_stock and not self.tower.is_for_text

    @cached_property
    def is_causal(self) -> bool:
        """Whether flags call it causal. The nearest decide, so that an encoder beside a decoder is served."""
        nearest = next((each._flags for each in self.upwards() if each._flags), ())
        return bool(self.tower.library.is_causal(self.tower)) or any(nearest)

    @cached_property
    def _flags(self) -> set[bool]:
        return {self.library.is_causal(self)}.union(*(child._flags for child in self.children)) - {None}

    def mark_as_block(self) -> None:
        for holder in () if self.is_block else self.upwards():
            insort(holder.blocks, self, key=lambda block: block.order)
        self.is_block = True

    @property
    def block(self) -> "Node | None":
        """The block that this is, or lies in."""
        return next((node for node in self.upwards() if node.is_block), None)

    @property
    def nearest_block(self) -> "Node | None":
        """The block that this lies in; or else the first block of the nearest library's module around it."""
        holders = (node for node in self.upwards(self.tower) if node.library.is_regular)
        return self.block or next((node.blocks[0] for node in holders if node.blocks), None)
