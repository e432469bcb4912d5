"""Follows a model's first eager call in training, to check that each branch's site lies before its add."""

import inspect
import threading
import traceback
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ..operations import ADDS, ALTERS, GATES, within

_THREAD = threading.local()  # its `call` is the `FirstCall` that is running


class _Origin(NamedTuple):
    """The unchecked sites from which a tensor comes."""

    directly: frozenset[Any] = frozenset()  # through nothing but scales, gates and reshapes
    at_all: frozenset[Any] = frozenset()


class FirstCall(TorchFunctionMode):
    def __init__(self, owner: object) -> None:
        super().__init__()
        self.owner = owner
        self.modules: set[int] = set()  # the ids of those whose `forward` has run, with or without hooks
        self._origins = WeakIdKeyDictionary()
        self._faults: dict[Any, str] = {}  # for each site that has not reached an add, what it met instead

    def start(self, caller: FrameType | None) -> None:
        self.caller, _THREAD.call = caller, self.__enter__()

    def stop(self) -> None:
        self.caller = _THREAD.call = None
        self.__exit__(None, None, None)

    def follow(self, site: Any, output: Tensor) -> None:
        before = self._origins.get(output, _Origin())
        self._origins[output] = _Origin(before.directly | {site}, before.at_all | {site})
        self._faults.setdefault(site, "")

    def check(self, output: Any) -> None:
        """Raise if a site's output was seen to go anywhere but to an add. Compiled code cannot be seen."""
        for tensor in within(output, Tensor):
            self._blame(self._origins.get(tensor, _Origin()).directly, "is returned")
        for site, fault in self._faults.items():
            if fault and not site.is_checked:
                raise ValueError(
                    f"site {site.name!r} is not at the end of a residual branch: its output {fault}, and is "
                    "not added to the residual stream as it is; call detach(model), and name the last module "
                    "of each branch in after="
                )
            site.is_checked = True

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if not torch.compiler.is_compiling():
            name, inputs = getattr(function, "__name__", ""), list(within((args, kwargs), Tensor))
            if outputs := inputs[:1] if name == "__setitem__" else list(within(result, Tensor)):
                self._note(name.partition(".")[0], inputs, outputs)
        return result

    def _note(self, name: str, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        origins = [self._origins.get(each, _Origin()) for each in inputs]
        directly: frozenset[Any] = frozenset()
        alters, adds = ALTERS.fullmatch(name), ADDS.fullmatch(name)
        if alters or name == "dropout":
            self.modules.update(id(f.f_locals.get("self")) for f in _stack() if f.f_code.co_name == "forward")
        for term, origin in zip(inputs, origins, strict=True):
            if alters:
                self._blame(origin.directly, f"goes through {name.strip('_')}")
            elif origin.directly and "mul" in name and term.numel() < outputs[0].numel():
                self._blame(origin.directly, "scales another tensor")
            elif not name.endswith("_like") and not name.startswith("new_"):
                directly |= origin.directly
            for other, its in zip(inputs, origins, strict=True) if adds else ():
                if other is not term and _is_a_stream(other, term):
                    self._blame(origin.directly & its.at_all, "is the residual stream itself")
                    for site in () if its.directly else origin.directly - its.at_all:
                        site.is_checked = True
        # A gate that is computed from a branch may scale the stream.
        sources = () if GATES.fullmatch(name) else origins
        at_all = frozenset(site for each in sources for site in each.at_all if not site.is_checked)
        for each in outputs if any(origin.at_all for origin in origins) else ():
            self._origins[each] = _Origin(directly & at_all, at_all)

    def _blame(self, sites: frozenset[Any], fault: str) -> None:
        self._faults |= {site: self._faults[site] or fault for site in sites}


def running_call() -> FirstCall | None:
    """This thread's. One that no hook has stopped, as after Ctrl-C, is stopped here."""
    if (call := getattr(_THREAD, "call", None)) and call.caller not in _stack():
        call.stop()
    return getattr(_THREAD, "call", None)


def _stack() -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]


def _is_a_stream(other: Tensor, term: Tensor) -> bool:
    """Whether the other term of a sum is more than a bias, or an adaptive norm's shift."""
    return other.numel() >= term.numel() or other.shape[-2:] == term.shape[-2:]
