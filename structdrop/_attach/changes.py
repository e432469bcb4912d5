"""Every change that `attach` makes goes through here, and is written down on its module for `detach`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

_RECORD = "_structdrop_changes"


@dataclass(eq=False)
class Changes:
    children: list[str] = field(default_factory=list)
    # Unpickling a handle also reserves its id, which a hook added later could otherwise overwrite.
    hooks: list[RemovableHandle] = field(default_factory=list)
    attributes: dict[str, Any] = field(default_factory=dict)  # as they were


def is_changed(module: nn.Module) -> bool:
    return _RECORD in vars(module)


def add_layer(module: nn.Module, layer: nn.Module) -> str:
    """Make the layer a descendant of the module, so that modes and schedules reach it. Returns its path."""
    # A container may run, count or index its children, so the host is the first module that is none.
    path, host = next(
        (path, host)
        for path, host in module.named_modules()
        if not isinstance(host, (nn.Sequential, nn.ModuleList, nn.ModuleDict))
    )
    name = "structdrop"
    while hasattr(host, name):
        name += "_"
    host.add_module(name, layer)
    _changes(host).children.append(name)
    return f"{path}.{name}" if path else name


def add_hook(module: nn.Module, hook: Callable[..., Any], first: bool = False) -> None:
    _changes(module).hooks.append(module.register_forward_hook(hook, prepend=first, with_kwargs=True))


def add_pre_hook(module: nn.Module, hook: Callable[..., Any]) -> None:
    _changes(module).hooks.append(module.register_forward_pre_hook(hook, with_kwargs=True))


def replace(module: nn.Module, name: str, value: Any) -> None:
    _changes(module).attributes[name] = getattr(module, name)
    setattr(module, name, value)


def undo(module: nn.Module) -> None:
    changes = vars(module).pop(_RECORD)
    for handle in changes.hooks:
        handle.remove()
    for name in changes.children:
        delattr(module, name)
    for name, value in changes.attributes.items():
        setattr(module, name, value)


def _changes(module: nn.Module) -> Changes:
    return vars(module).setdefault(_RECORD, Changes())
