"""What `attach` leaves on a module: how it is pickled, found again, and taken off."""

import weakref
from dataclasses import fields
from functools import partial
from typing import Any, ClassVar

from torch import nn
from torch.utils.hooks import RemovableHandle

from ..._core.torch_internals import forward_hooks, remove_forward_hooks
from ..._layers.rates import ORIGINALS as ORIGINALS

FORMAT = 5


class Stored:
    """The base of the dataclasses that an attached model holds.

    One is pickled as a format number, its class's name and its constructor's fields, so its file may move.
    Renaming a class or a field makes a new format, and the old one a job for `structdrop._stored`.
    """

    kinds: ClassVar[dict[str, type]] = {}
    earlier: ClassVar[dict[tuple[str, int], type]] = {}  # by kind and format, where the fields have changed

    def __init_subclass__(cls) -> None:
        Stored.kinds[cls.__name__] = cls

    def __reduce__(self) -> tuple[Any, ...]:
        return unpickle, (FORMAT, type(self).__name__, RemovableHandle.next_id), self.arguments()

    def arguments(self: Any) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        type(self).__init__(self, **state)

    def taken_off(self, module: nn.Module) -> None:
        """Called as it leaves the module."""


class OfModule(Stored):
    """Refers weakly to the module that holds it, so that a deleted model's memory is freed at once."""

    def __init__(self, module: nn.Module | None) -> None:
        self._module: Any = weakref.ref(module) if module is not None else lambda: None

    @property
    def module(self) -> Any:
        return self._module()

    def arguments(self) -> dict[str, Any]:
        return {"module": self.module}


def unpickle(format: int, kind: str, next_hook_id: int) -> Stored:
    if format > FORMAT:
        raise ValueError(
            f"this model was attached by a later structdrop (format {format}); upgrade structdrop"
        )
    # Otherwise a hook that is added later could get the id of one in the pickle, and take its place.
    RemovableHandle.next_id = max(RemovableHandle.next_id, next_hook_id)
    return object.__new__(Stored.earlier.get((kind, format)) or Stored.kinds[kind])


unpickle.__module__ = "structdrop._attach"  # as pickles name it


def owner(value: Any) -> Stored | None:
    """The object of ours that a hook or an attribute is, or is bound to."""
    if isinstance(value, partial):
        value = vars(value).get("owner", value.func)
    value = value if isinstance(value, Stored) else getattr(value, "__self__", None)
    return value if isinstance(value, Stored) else None


def left_on(module: nn.Module) -> list[Stored]:
    """The objects of ours among the module's hooks and replaced attributes."""
    replaced = (vars(module).get(name) for name in vars(module).get(ORIGINALS, ()))
    return [each for each in map(owner, (*forward_hooks(module), *replaced)) if each is not None]


def replace(module: nn.Module, name: str, value: Any) -> None:
    """Set an attribute or add a child, and note for `take_off` what it was."""
    if owner(vars(module).get(name)) is None:
        before = (vars(module)[name],) if name in vars(module) else ()
        vars(module)[ORIGINALS] = vars(module).get(ORIGINALS, {}) | {name: before}
    if isinstance(value, nn.Module):
        module.add_module(name, value)
    else:
        vars(module)[name] = value


def original(module: nn.Module, name: str) -> Any:
    """The method that `replace` has hidden: the one that another library had set, or else the class's."""
    return next(iter(vars(module)[ORIGINALS][name]), None) or partial(getattr(type(module), name), module)


def take_off(module: nn.Module) -> None:
    """Remove our hooks, and put back the attributes. A function that was put over one of ours stays."""
    for each in left_on(module):
        each.taken_off(module)
    remove_forward_hooks(module, lambda hook: owner(hook) is not None)
    for name, before in vars(module).pop(ORIGINALS, {}).items():
        if not callable(present := vars(module).get(name)) or owner(present) is not None:
            vars(module).pop(name, None)
            module._modules.pop(name, None)
            vars(module).update(zip([name], before, strict=False))
