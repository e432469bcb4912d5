"""Every change that `attach` makes goes through here, and is written down on its module for `detach`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from .._layers.modules import Layer
from .anatomy import runs_its_children
from .calls import stop_carrying

_RECORD = "_structdrop_changes"


@dataclass(eq=False)
class Changes:
    children: list[str] = field(default_factory=list)  # and other attributes that the module did not have
    # Unpickling a handle also reserves its id, which a hook added later could otherwise overwrite.
    hooks: list[RemovableHandle] = field(default_factory=list)
    attributes: dict[str, Any] = field(default_factory=dict)  # as they were

    def copy(self) -> "Changes":
        return Changes(list(self.children), list(self.hooks), dict(self.attributes))


def is_changed(module: nn.Module) -> bool:
    return _RECORD in vars(module)


def added_hooks(module: nn.Module) -> list[Any]:
    """The forward hooks and pre-hooks that `attach` has added to it."""
    handles = _changes(module).hooks if is_changed(module) else []
    return [hooks[each.id] for each in handles if (hooks := each.hooks_dict_ref()) and each.id in hooks]


def add_layer(module: nn.Module, layer: nn.Module) -> str:
    """Make the layer a descendant of the module, so that modes and schedules reach it. Returns its path."""
    hosts = (
        (path, host)
        for path, host in module.named_modules()
        if not runs_its_children(host) and not isinstance(host, Layer)
    )
    path, host = next(hosts, ("", None))
    if host is None:
        raise ValueError(f"an empty {type(module).__name__} cannot hold a layer; leave it out of after=")
    name = "structdrop"
    while hasattr(host, name):
        name += "_"
    host.add_module(name, layer)
    _changes(host).children.append(name)
    return f"{path}.{name}" if path else name


def add_hook(module: nn.Module, hook: Callable[..., Any], first: bool = False, always: bool = False) -> None:
    handle = module.register_forward_hook(hook, prepend=first, with_kwargs=True, always_call=always)
    _changes(module).hooks.append(handle)


def add_pre_hook(module: nn.Module, hook: Callable[..., Any]) -> None:
    _changes(module).hooks.append(module.register_forward_pre_hook(hook, with_kwargs=True))


def add_attribute(module: nn.Module, name: str, value: Any) -> None:
    setattr(module, name, value)
    _changes(module).children.append(name)


def replace(module: nn.Module, name: str, value: Any) -> None:
    _changes(module).attributes[name] = getattr(module, name)
    setattr(module, name, value)


def undo_all(model: nn.Module) -> bool:
    """Returns whether there was anything to undo."""
    changed = [module for module in model.modules() if is_changed(module)]
    for module in changed:
        _undo(module, Changes())
    for module in model.modules():
        stop_carrying(module)
    return bool(changed)


@contextmanager
def all_or_nothing(model: nn.Module) -> Iterator[None]:
    """After an error, undo the changes that were made in the block, and keep earlier ones."""
    before = {module: _changes(module).copy() for module in model.modules() if is_changed(module)}
    try:
        yield
    except BaseException:
        for module in [module for module in model.modules() if is_changed(module)]:
            _undo(module, before.get(module, Changes()))
        raise


def _undo(module: nn.Module, kept: Changes) -> None:
    changes = vars(module).pop(_RECORD)
    for handle in changes.hooks[len(kept.hooks) :]:
        handle.remove()
    for name in changes.children[len(kept.children) :]:
        delattr(module, name)
    for name in changes.attributes.keys() - kept.attributes.keys():
        setattr(module, name, changes.attributes[name])
    if kept.hooks or kept.children or kept.attributes:
        vars(module)[_RECORD] = kept


def _changes(module: nn.Module) -> Changes:
    return vars(module).setdefault(_RECORD, Changes())
