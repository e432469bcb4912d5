"""Saves and restores what a module's code can write to, such as a class's cache or a list of losses."""

import gc
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("purelib", "platlib"))
# The standard library's modules whose classes only hold data, as `SimpleNamespace` does.
_HOLDERS = ("argparse", "collections", "types", "weakref", "_thread")
_WRAPPERS = (tuple, MethodType, BuiltinMethodType, partial, property, staticmethod, classmethod)
# What is run or read although the module's code does not name it.
_IMPLICIT = "forward __call__ __enter__ __exit__ __getitem__ __setitem__ __wrapped__ _buffers _modules data"
_LARGEST = 2**14  # of a tensor that is saved, and of a collection whose items are looked into


@contextmanager
def restoring_shared_state(module: nn.Module) -> Iterator[None]:
    steps = _Search(module).undo_steps
    try:
        yield
    finally:
        for step in steps:
            step()


class _Search:
    """Finds the objects that `forward` reaches through the names in its code, and in the code that it names.

    Installed packages other than the module's own are not looked into.
    """

    def __init__(self, module: nn.Module) -> None:
        self.undo_steps: list[Callable[[], Any]] = []
        self._names = set(_IMPLICIT.split())
        self._scopes: dict[int, Any] = {}  # the attributes of objects, classes and Python modules
        kinds = {kind for each in module.modules() for kind in type(each).__mro__}
        self._follows = cache(partial(_is_followed, {kind.__module__.partition(".")[0] for kind in kinds}))
        seen: dict[int, Any] = {}
        waiting: list[Any] = [module]
        while new := {id(each): each for each in waiting if id(each) not in seen}:
            seen |= new
            waiting = [held for each in new.values() for held in self._visit(each)]
            waiting += [scope[name] for scope in self._scopes.values() for name in self._names & scope.keys()]

    def _visit(self, each: Any) -> Any:
        """Save the object's state. Returns what it holds, apart from its attributes."""
        kind = type(each)
        if issubclass(kind, (dict, list, deque, set)):
            self._save(each, _restore_entries if isinstance(each, dict) else _restore_items)
            return gc.get_referents(each) if len(each) <= _LARGEST else ()
        if issubclass(kind, _WRAPPERS):
            return gc.get_referents(each)
        if kind is CodeType:
            self._names.update(each.co_names, (name for name in each.co_consts if isinstance(name, str)))
            return each.co_consts
        if kind is FunctionType:
            if not self._follows(each.__globals__.get("__name__")):
                return [vars(each).get("__wrapped__")]
            self._add_scope(each.__globals__)
            return each.__code__, each.__closure__, each.__defaults__, each.__kwdefaults__, vars(each)
        if kind is Tensor:
            if (
                each.layout == torch.strided
                and not (each.is_meta or each.is_nested or each.is_quantized)
                and each.numel() <= _LARGEST
            ):
                self.undo_steps.append(partial(_restore_values, each.detach(), each.detach().clone()))
        elif hasattr(kind, "cache_info"):  # one of functools' caches
            self.undo_steps.append(partial(_clear_if_filled, each, each.cache_info().misses))
            return [each.__wrapped__]
        elif issubclass(kind, ModuleType):
            if self._follows(vars(each).get("__name__")):
                self._add_scope(vars(each))
        elif issubclass(kind, type):
            if self._follows(each.__module__):
                self._add_scope(vars(each), owner=each)
                return each.__mro__
        elif (
            issubclass(kind, (CellType, nn.Module))
            or kind.__module__ in _HOLDERS
            or self._follows(kind.__module__)
        ):
            slots = _slots_of(each)
            self.undo_steps.append(lambda: _restore_attributes(each, _slots_of(each), slots))
            with suppress(TypeError):  # it has only slots
                self._add_scope(vars(each))
            return kind, *slots.values()
        return ()

    def _save(self, collection: Any, restore: Callable[[Any, Any], None]) -> None:
        before = dict(dict.items(collection)) if isinstance(collection, dict) else list(collection)
        self.undo_steps.append(partial(restore, collection, before))

    def _add_scope(self, scope: Any, owner: type | None = None) -> None:
        if id(scope) not in self._scopes:
            self._scopes[id(scope)] = scope
            if owner is None:
                self._save(scope, _restore_entries)
            else:
                self.undo_steps.append(partial(_restore_attributes, owner, scope, dict(scope)))


def _is_followed(own_packages: set[str], module_name: Any) -> bool:
    package = str(module_name).partition(".")[0]
    if package in ("torch", "structdrop") or package in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(module_name), "__file__", None) or ""
    return package in own_packages or not file.startswith(_INSTALLED)


def _slots_of(each: Any) -> dict[str, Any]:
    names = ["cell_contents"] if type(each) is CellType else getattr(type(each), "__slots__", ())
    found = {}
    for name in names:
        with suppress(AttributeError, ValueError):  # it is empty
            found[name] = getattr(each, name)
    return found


def _restore(now: Any, before: dict[Any, Any], write: Callable[..., Any], delete: Callable[..., Any]) -> None:
    # An import happens only once, so the name that it has bound stays.
    for key in [key for key in now if key not in before and type(now[key]) is not ModuleType]:
        delete(key)
    for key, value in before.items():
        if key not in now or now[key] is not value:
            write(key, value)


def _restore_entries(entries: Any, before: dict[Any, Any]) -> None:
    _restore(entries, before, entries.__setitem__, entries.__delitem__)


def _restore_attributes(owner: Any, now: Any, before: dict[str, Any]) -> None:
    _restore(now, before, partial(setattr, owner), partial(delattr, owner))


def _restore_items(items: Any, before: list[Any]) -> None:
    if list(map(id, items)) != list(map(id, before)):
        items.clear()
        (items.update if isinstance(items, set) else items.extend)(before)


def _restore_values(tensor: Tensor, before: Tensor) -> None:
    if ((tensor != before) & ~before.isnan()).any():
        tensor.copy_(before)


def _clear_if_filled(cached: Any, misses: int) -> None:
    if cached.cache_info().misses != misses:
        cached.cache_clear()
