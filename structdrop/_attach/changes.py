"""The changes that a plan needs, written down and not yet made."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from .._layers.modules import Layer, is_our_layer
from .introspection import runs_its_children
from .runtime.hooks import replace


class Changes:
    def __init__(self) -> None:
        self.steps: list[Callable[[], Any]] = []
        self._names: set[tuple[nn.Module, str]] = set()

    def add(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        self.steps.append(partial(function, *args, **kwargs))

    def add_hooks(
        self, module: nn.Module, before: Any = None, after: Any = None, always: bool = False
    ) -> None:
        """A forward pre-hook, a forward hook, or both. With `always`, the second also runs after an error."""
        if before:
            self.add(module.register_forward_pre_hook, before, with_kwargs=True)
        if after:
            self.add(module.register_forward_hook, after, with_kwargs=True, always_call=always)

    def add_layer(self, module: nn.Module, layer: Layer) -> str:
        """Put the layer under the module, so that modes and schedules reach it. Returns its path."""
        for path, host in module.named_modules():
            if not runs_its_children(host) and not is_our_layer(host):
                return f"{path}.{self.add_child(host, layer)}".lstrip(".")
        raise ValueError(f"an empty {type(module).__name__} cannot hold a layer; leave it out with exclude=")

    def add_child(self, host: nn.Module, layer: Layer) -> str:
        """Returns its name."""
        name = "structdrop"
        while hasattr(host, name) or (host, name) in self._names:
            name += "_"
        self._names.add((host, name))
        self.add(replace, host, name, layer)
        return name
