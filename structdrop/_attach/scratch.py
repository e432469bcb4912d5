"""A copy of a module whose code runs on trial, and leaves no trace, even in a class's cache or a global."""

import gc
import random
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from operator import delitem, setitem
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("purelib", "platlib"))
# The standard library's modules whose classes only hold data, as `SimpleNamespace` does.
_HOLDERS = ("argparse", "collections", "types", "weakref", "_thread")
_OBJECTS = (CellType, nn.Module)  # which are saved wherever their class comes from
_WRAPPERS = (tuple, MethodType, BuiltinMethodType, partial, property, staticmethod, classmethod)
# What is run or read although the module's code does not name it.
_IMPLICIT = "forward __call__ __enter__ __exit__ __getitem__ __setitem__ __wrapped__ _buffers _modules data"
_LARGEST = 2**14  # of a tensor that is saved, and of a collection whose items are looked into


@contextmanager
def scratch_copy(module: nn.Module, stand_in: Callable[[Tensor], Any]) -> Iterator[nn.Module]:
    """A copy in eval mode and without hooks, with `stand_in(tensor)` in the place of each tensor.

    On leaving, the random generators and the state that the copy shares with the module are as they were.
    """
    copies: dict[nn.Module, nn.Module] = {each: object.__new__(type(each)) for each in module.modules()}

    def copied(value: Any) -> Any:
        if isinstance(value, (nn.Module, Tensor)):
            return stand_in(value) if isinstance(value, Tensor) else copies.get(value, value)
        if isinstance(value, MethodType):
            return MethodType(value.__func__, copied(value.__self__))
        if type(value) is dict:
            return {key: copied(each) for key, each in value.items()}
        return [copied(each) for each in value] if type(value) is list else value

    with _SharedState(module), torch.random.fork_rng([]):
        for original, copy in copies.items():
            nn.Module.__init__(copy)
            for name, value in vars(original).items():
                if name in ("_parameters", "_buffers", "_modules"):
                    vars(copy)[name] = copied(dict(value))
                elif name not in vars(copy) and name not in ("forward", "_compiled_call_impl"):
                    vars(copy)[name] = copied(value)
            vars(copy)["training"] = False
        yield copies[module]


class _SharedState(ExitStack):
    """Saves the objects that `forward` reaches through the names in its code, and in the code that it names.

    Leaving the context restores them. Installed packages other than the module's own are not looked into.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.callback(random.setstate, random.getstate())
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
            restore: Any = _restore if issubclass(kind, dict) else _restore_items
            self.callback(restore, each, _entries(each) if restore is _restore else list(each))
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
            is_dense = each.layout == torch.strided and not (each.is_nested or each.is_quantized)
            if is_dense and not each.is_meta and each.numel() <= _LARGEST:
                self.callback(_restore_values, each.detach(), each.detach().clone())
        elif hasattr(kind, "cache_info"):  # one of functools' caches
            self.callback(_clear_if_filled, each, each.cache_info().misses)
            return [each.__wrapped__]
        elif issubclass(kind, ModuleType):
            if self._follows(vars(each).get("__name__")):
                self._add_scope(vars(each))
        elif issubclass(kind, type):
            if self._follows(each.__module__):
                self._add_scope(each)
                return each.__mro__
        elif issubclass(kind, _OBJECTS) or kind.__module__ in _HOLDERS or self._follows(kind.__module__):
            self.callback(_restore, each, slots := _entries(each))
            with suppress(TypeError):  # it has only slots
                self._add_scope(vars(each))
            return kind, *slots.values()
        return ()

    def _add_scope(self, scope: Any) -> None:
        """A dict of attributes, or a class. Only the entries that some code names are looked into."""
        if id(scope) not in self._scopes:
            self._scopes[id(scope)] = _entries(scope)
            self.callback(_restore, scope, self._scopes[id(scope)])


def _is_followed(own_packages: set[str], module_name: Any) -> bool:
    package = str(module_name).partition(".")[0]
    if package in ("torch", "structdrop") or package in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(module_name), "__file__", None) or ""
    return package in own_packages or not file.startswith(_INSTALLED)


def _entries(owner: Any) -> dict[Any, Any]:
    """A copy of a dict's items, of a class's attributes, or of an object's slots."""
    if issubclass(kind := type(owner), (dict, type)):
        return dict(dict.items(owner) if issubclass(kind, dict) else vars(owner))
    found = {}
    for name in ["cell_contents"] if kind is CellType else getattr(kind, "__slots__", ()):
        with suppress(AttributeError, ValueError):  # it is empty
            found[name] = getattr(owner, name)
    return found


def _restore(owner: Any, before: dict[Any, Any]) -> None:
    now, is_dict = _entries(owner), issubclass(type(owner), dict)
    for key in now.keys() - before.keys():
        if type(now[key]) is not ModuleType:  # an import happens only once, so the name that it bound stays
            (delitem if is_dict else delattr)(owner, key)
    for key, value in before.items():
        if key not in now or now[key] is not value:
            (setitem if is_dict else setattr)(owner, key, value)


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
