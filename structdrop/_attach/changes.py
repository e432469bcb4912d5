"""The changes that a plan needs: written down first, then made all together, and undone by `detach`."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, TypeVar

from torch import nn

from .._layers.modules import Layer, is_our_layer
from .._layers.rates import DETACHED, UNUSED
from .introspection import runs_its_children
from .runtime.hooks import ORIGINALS, left_on, replace, take_off
from .runtime.site import sites_on
from .runtime.site_guard import SiteGuard, descend

_Shared = TypeVar("_Shared")


class Changes:
    def __init__(self) -> None:
        self._steps: list[Callable[[], Any]] = []
        self._shared: dict[Hashable, Any] = {}

    def add(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        self._steps.append(partial(function, *args, **kwargs))

    def shared(self, key: Hashable, value: _Shared) -> _Shared:
        """The first value that was given for the key, so that sites that need the same thing share it."""
        return self._shared.setdefault(key, value)

    def claim(self, module: nn.Module, what: Hashable) -> bool:
        """True only the first time that it is asked about this module and this attribute, hook or site."""
        return self.shared((module, what), claimant := object()) is claimant

    def add_hooks(self, module: nn.Module, before: Any = None, after: Any = None) -> None:
        """A forward pre-hook or a forward hook, once. Of a pair, the second also runs after an error."""
        if before and self.claim(module, before):
            self.add(module.register_forward_pre_hook, before, with_kwargs=True)
        if after and self.claim(module, after):
            self.add(module.register_forward_hook, after, with_kwargs=True, always_call=bool(before))

    def add_layer(self, module: nn.Module, layer: Layer) -> str:
        """Put the layer under the module, so that modes and schedules reach it. Returns its path."""
        for path, host in module.named_modules():
            if not runs_its_children(host) and not is_our_layer(host):
                name = "structdrop"
                while hasattr(host, name) or not self.claim(host, name):
                    name += "_"
                self.add(replace, host, name, layer)
                return f"{path}.{name}".lstrip(".")
        raise ValueError(f"an empty {type(module).__name__} cannot hold a layer; leave it out with exclude=")

    def make(self, model: nn.Module) -> None:
        """After any error, Ctrl-C included, each module has the attributes, children and hooks it had."""
        tables = []
        for own in map(vars, model.modules()):
            tables += [own, own["_modules"], *(own[name] for name in own if name.startswith("_forward_"))]
        before = [(table, table.copy()) for table in tables if isinstance(table, dict)]
        try:
            for step in self._steps:
                step()
        except BaseException:
            for table, entries in before:
                table.clear()
                table.update(entries)
            raise


def undo_changes(model: nn.Module) -> bool:
    """Returns whether there was anything to undo."""
    before = set(model.modules())
    changed = [module for module in model.modules() if ORIGINALS in vars(module) or left_on(module)]
    for module in changed:
        kept = [pair for each in left_on(module) if isinstance(each, SiteGuard) for pair in each.sites]
        for path, site in [*kept, *(("", site) for site in sites_on(module))]:
            site.is_detached = True
            # A tool that replaced the site's module may have moved the layer to the new one.
            host, _, name = f"{path}.{site.path}".strip(".").rpartition(".")
            if isinstance(descend(descend(module, host), name), Layer):
                delattr(descend(module, host), name)
    for module in changed:
        take_off(module)
    UNUSED.update(dict.fromkeys(before - set(model.modules()), DETACHED))
    return bool(changed)
