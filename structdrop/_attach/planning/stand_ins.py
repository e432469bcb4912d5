"""Runs a copy of a block on stand-ins for tensors, which compute nothing and note what made them."""

import dis
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from ..._core.torch_internals import replace_call
from ..introspection import parameters
from ..nodes import Node
from ..operations import WEIGHS, within
from ..scratch import scratch_copy

DROPS_PATHS = re.compile("Drop_?Path|Stochastic")  # the classes that drop a whole branch

_NO_VALUES = re.compile(r"shape|size|n?dim|numel|device|is_\w+|requires_grad|new_\w+|\w+_like")
_MOST_QUESTIONS = 1000


@dataclass(eq=False, repr=False)
class Step:
    """How a tensor was made from the block's input."""

    name: str
    inputs: tuple["Step", ...] = ()  # the one nearest to the block's input comes first
    weights: int = 0  # how many layers with weights lie on the shortest path to it
    call: Any = None  # a module and its arguments
    item: int = 0  # which of a module's several outputs this is, if not the first


def sources_of(*steps: Step) -> set[Step]:
    """These steps, and all that they come from."""
    seen, waiting = set(steps), list(steps)
    while waiting:
        waiting += (new := set(waiting.pop().inputs) - seen)
        seen |= new
    return seen


class StandIn:
    """Stands in for a tensor, or for anything else. `step` is None unless it comes from the input."""

    dtype = torch.float32  # many blocks take another way in float16
    device = torch.device("cpu")
    _truth: bool | None = None  # of `==` and `!=`, which mostly check sizes

    def __init__(self, run: "Run", step: Step | None = None, method_of: Any = None) -> None:
        vars(self).update(_run=run, _step=step, _method_of=method_of)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return next(within((args, kwargs), StandIn))._run.make(function.__name__, (args, kwargs))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return StandIn(self._run, self._run.make(name, self)._step, (self, name))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        owner: Any
        owner, name = self._method_of or (self, "call")
        if name == "size":
            return owner.shape[args[0]] if args else owner.shape
        made = self._run.make(name, owner if name.endswith("_as") or name == "to" else (owner, args, kwargs))
        if name.endswith("_"):  # in place
            owner._step = made._step
        return made

    def __iter__(self) -> Iterator[Any]:
        """As many items as the caller is unpacking."""
        frame = sys._getframe(1)
        operation, count = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
        is_unpacked = dis.opname[operation] == "UNPACK_SEQUENCE"
        return iter([self[index] for index in range(count if is_unpacked else 2 + self._run.answer())])

    def __getitem__(self, index: Any) -> Any:
        made = self._run.make("getitem", (self, index))
        if type(index) is int and self._run.has_sizes and self._method_of and self._method_of[1] == "shape":
            return 2
        if type(index) is int and self._step and self._step.name == "call":
            made._step.item = index
        return made

    def __setitem__(self, index: Any, value: Any) -> None:
        self._step = self._run.make("setitem", (self, value))._step

    def __radd__(self, other: Any) -> Any:
        return [*other, self] if isinstance(other, (tuple, list)) else self._run.make("add", (other, self))

    def __bool__(self) -> bool:
        self._run.make("bool", self)  # which raises once the run is over
        return self._run.answer() if self._truth is None else self._truth


def _add_operator(name: str, result: Any = None) -> None:
    def method(self: StandIn, *others: Any) -> Any:
        made = self._run.make(name, (self, others))
        made._truth = {"eq": True, "ne": False}.get(name)
        return made if result is None else result

    setattr(StandIn, f"__{name}__", method)


for _name in ["add", "neg", "invert", "abs", "eq", "ne", "lt", "le", "gt", "ge"]:
    _add_operator(_name)
for _name in ["sub", "mul", "truediv", "floordiv", "mod", "matmul", "pow", "and", "or"]:
    _add_operator(_name)
    _add_operator(f"r{_name}")
for _name, _result in {"len": 2, "index": 1, "int": 1, "float": 1.0}.items():
    _add_operator(_name, _result)


def first_step(output: Any) -> Step | None:
    return next((each._step for each in within(output, StandIn) if each._step), None)


class Run:
    """The runs of one block. A subclass says what a call of one of its modules does."""

    def __init__(self, block: Node) -> None:
        self._block, self._guess, self._questions = block, False, 0
        self._calls: list[Any] = []  # what `_call` notes. A run that fails is taken out again.
        self._is_over = False
        self.has_sizes = False  # whether sizes are numbers, which functions such as `torch.ones` need
        self.error = ""  # what the block's code last raised

    @contextmanager
    def on_a_copy(self) -> Iterator[Any]:
        with scratch_copy(self._block.module, lambda _: StandIn(self)) as self._copy, ExitStack() as patches:
            self._originals = dict(zip(self._copy.modules(), self._block.module.modules(), strict=True))
            nodes = {node.module: node for node in reversed(self._block.downwards)}
            self._nodes = {copy: nodes.get(original) for copy, original in self._originals.items()}
            for copy in self._nodes:
                replace_call(copy, partial(self._call, copy))
            if einops := sys.modules.get("einops.einops"):
                patches.enter_context(patch.object(einops, "reduce", partial(self._reduce, einops.reduce)))
            yield self
        self._is_over = True

    def make(self, name: str, sources: Any, call: Any = None, weights: int = 0) -> StandIn:
        if self._is_over:
            raise RuntimeError(
                f"this is no tensor, but a stand-in that {self._block} stored while attach or plan looked "
                "for its branches; clear the list or cache that holds it after calling those"
            )
        steps = [each._step for each in within(sources, StandIn) if each._step]
        if not steps or _NO_VALUES.fullmatch(name):
            return StandIn(self)
        steps.sort(key=lambda step: step.weights)
        weights = steps[0].weights + (weights or bool(WEIGHS.fullmatch(name)))
        return StandIn(self, Step(name, tuple(steps), weights, call))

    def answer(self) -> bool:
        """The guess that is given when the block branches on a value, such as a size."""
        self._questions += 1
        if self._questions > _MOST_QUESTIONS:
            raise RecursionError
        return self._guess

    def _reduce(self, original: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
        """einops' `rearrange`, `repeat` and `reduce` all call this, and take only tensors of known shape."""
        return self.make("rearrange", x) if list(within(x, StandIn)) else original(x, *args, **kwargs)

    def _call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def arguments(self) -> Iterator[list[str]]:
        """The names of the block's arguments: the required ones, and then the optional tensors too."""
        listed = parameters(type(self._copy))
        first, *rest = listed or ["input"]
        required = [first, *(name for name in rest if listed[name].default is listed[name].empty)]
        yield required
        if optional := [name for name in rest if listed[name].default is None and "kwargs" not in name]:
            yield required + optional

    def inputs(self, names: list[str], streams: list[str]) -> tuple[Any, dict[str, StandIn]]:
        """The `args` and `kwargs` of a call with these arguments. Steps are noted only from `streams`."""
        first, *rest = (StandIn(self, Step("input") if name in streams else None) for name in names)
        return (first,), dict(zip(names[1:], rest, strict=True))

    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """What the module's own code returns. None if that will not run on stand-ins."""
        count, outer = len(self._calls), (self.has_sizes, self._guess)
        for self.has_sizes, self._guess in product((False, True), repeat=2):
            try:
                output = module.forward(*args, **kwargs)
            except Exception as error:  # whatever the module's own code makes of them
                output, self.error = None, repr(error)
            if first_step(output):
                break
            del self._calls[count:]
            output, self._questions = None, 0
        self.has_sizes, self._guess = outer
        return output
