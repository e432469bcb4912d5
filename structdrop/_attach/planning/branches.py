"""Finds a block's residual branches: the modules whose outputs it adds to its input.

A copy of the block runs on stand-ins for tensors, which compute nothing and note what they were made from.
The residual stream is then the path from the output back to the input that passes the fewest weights.
"""

import dis
import re
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from ..._core.torch_internals import replace_call
from ..anatomy import parameters
from ..nodes import Node
from ..scratch import scratch_copy

_ADDS = re.compile(r"_*[ri]?add(cmul)?_*")
_KEEPS_THE_SHAPE = re.compile(r"_*[ri]?(mul|truediv|div|getitem|dropout|to|type|type_as|contiguous|call)_*")
_NO_VALUES = re.compile(r"shape|size|n?dim|numel|device|is_\w+|requires_grad|new_\w+|\w+_like")
_MOST_QUESTIONS = 1000


class _Step(NamedTuple):
    """How a tensor was made from the block's input."""

    name: str
    inputs: tuple["_Step", ...]  # the one nearest to the block's input comes first
    weights: int  # how many layers with weights lie on the shortest path to it
    call: tuple[Any, ...] | None = None  # a module and its arguments


class _Tensor:
    """Stands in for a tensor, or for anything else. `step` is None unless it comes from the input."""

    dtype = torch.float32  # many blocks take another way in float16

    def __init__(self, run: "_Run", step: _Step | None = None, method_of: Any = None) -> None:
        vars(self).update(_run=run, _step=step, _method_of=method_of)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return next(_within((args, kwargs)))._run.make(function.__name__, (args, kwargs))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _Tensor(self._run, self._run.make(name, self)._step, (self, name))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        owner: Any
        owner, name = self._method_of or (self, "call")
        made = self._run.make(name, owner if name.endswith("_as") or name == "to" else (owner, args, kwargs))
        if name.endswith("_"):  # in place
            owner._step = made._step
        return made

    def __iter__(self) -> Iterator[Any]:
        """As many items as the caller is unpacking."""
        frame = sys._getframe(1)
        operation, count = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
        is_unpacked = dis.opname[operation] == "UNPACK_SEQUENCE"
        return iter([self._run.make("getitem", self) for _ in range(count if is_unpacked else 2)])

    def __radd__(self, other: Any) -> Any:
        return [*other, self] if isinstance(other, (tuple, list)) else self._run.make("add", (other, self))

    def __bool__(self) -> bool:
        self._run.make("bool", self)  # which raises once the run is over
        return self._run.answer()


def _add_operator(name: str, result: Any = None) -> None:
    def method(self: _Tensor, *others: Any) -> Any:
        made = self._run.make(name, (self, others))
        return made if result is None else result

    setattr(_Tensor, f"__{name}__", method)


for _name in ["add", "sub", "mul", "truediv", "floordiv", "mod", "matmul", "pow", "and", "or"]:
    for _prefix in {"", "r"} - ({"r"} if _name == "add" else set()):
        _add_operator(_prefix + _name)
for _name in ["getitem", "setitem", "neg", "invert", "abs", "lt", "le", "gt", "ge"]:
    _add_operator(_name)
for _name, _result in {"eq": True, "ne": False, "len": 2, "index": 1, "int": 1, "float": 1.0}.items():
    _add_operator(_name, _result)


def _within(value: Any) -> Iterator[_Tensor]:
    if isinstance(value, _Tensor):
        yield value
    elif isinstance(value, (tuple, list, dict)):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _within(each)


class _Run:
    """One run of a block. Its children do not run, unless the residual stream turns out to pass through."""

    def __init__(self, block: Node) -> None:
        self._block, self._guess, self._questions = block, False, 0
        self._calls: Counter[nn.Module] = Counter()
        self._is_over = False

    @contextmanager
    def on_a_copy(self) -> Iterator[None]:
        with scratch_copy(self._block.module, lambda _: _Tensor(self)) as self._copy:
            originals = {node.module: node for node in reversed(self._block.downwards)}
            pairs = zip(self._copy.modules(), self._block.module.modules(), strict=True)
            self._nodes = {copy: originals.get(original) for copy, original in pairs}
            for copy in self._nodes:
                replace_call(copy, partial(self._call, copy))
            yield
        self._is_over = True

    def make(self, name: str, sources: Any, call: Any = None, weights: int = 0) -> _Tensor:
        if self._is_over:
            raise RuntimeError(
                f"this is no tensor, but a stand-in that {self._block} stored while attach or plan looked "
                "for its branches; clear the list or cache that holds it after calling those"
            )
        steps = sorted((each._step for each in _within(sources) if each._step), key=lambda step: step.weights)
        if not steps or _NO_VALUES.fullmatch(name):
            return _Tensor(self)
        return _Tensor(self, _Step(name, tuple(steps), steps[0].weights + weights, call))

    def answer(self) -> bool:
        """The guess that is given when the block branches on a value, such as a size."""
        self._questions += 1
        if self._questions > _MOST_QUESTIONS:
            raise RecursionError
        return self._guess

    def _call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> _Tensor:
        self._calls[module] += 1
        node = self._nodes[module]
        weights = node and (node.depth or any(each.dim() > 1 for each in node.module.parameters()) * 1)
        return self.make("call", (args, kwargs), (module, args, kwargs), weights or 0)

    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> _Step | None:
        """What the module's own code makes. None if that will not run on stand-ins."""
        calls = self._calls.copy()
        for self._guess in (False, True):
            try:
                return next(each._step for each in _within(module.forward(*args, **kwargs)) if each._step)
            except Exception:  # whatever the module's own code makes of them
                self._calls, self._questions = calls.copy(), 0
        return None

    def branches(self, optional: list[str]) -> list[Node]:
        """The branches of a call that is given the block's required arguments, and these optional ones."""
        listed = parameters(type(self._copy))
        given = [name for name in list(listed)[1:] if listed[name].default is listed[name].empty] + optional
        self._calls.clear()
        step = self._enter(
            self._copy, (_Tensor(self, _Step("input", (), 0)),), {n: _Tensor(self) for n in given}
        )
        chains: list[list[tuple[nn.Module, bool]]] = []
        while step and step.inputs:
            node = step.call and self._nodes[step.call[0]]
            if (
                step.call
                and node
                and node.depth
                and not node.own_weights
                and (inner := self._enter(*step.call))
            ):
                step = inner
                continue
            skip, *others = step.inputs
            for other in others if _ADDS.fullmatch(step.name) else ():
                chains += _chains(other, skip.weights)
            step = skip
        ends = Counter(module for chain in chains for module in {module for module, _ in chain})
        return [node for chain in chains if (node := self._best(chain, ends))]

    def _best(self, chain: list[tuple[nn.Module, bool]], ends: Counter[nn.Module]) -> Node | None:
        """The last module of a branch that serves only branches.

        One whose output is reshaped, that ends other branches too, or that may do nothing, is second best.
        """
        uses = self._block.root.uses
        found: list[tuple[bool, bool, bool, int, Node]] = []
        for module, is_reshaped in chain:
            node = self._nodes[module]
            if node and self._calls[module] == ends[module] and uses[node.module] == uses[self._block.module]:
                is_idle = isinstance(module, nn.Identity) or re.search("Drop_?Path|Stochastic", node.kind)
                found.append((is_reshaped, ends[module] > 1, bool(is_idle), len(found), node))
        return min(found)[-1] if found else None


def _chains(step: _Step, skip_weights: int) -> list[list[tuple[nn.Module, bool]]]:
    """For each branch in a term: its modules, last first, and whether a reshape follows each one."""
    chain, is_reshaped = [], False
    while step.weights > skip_weights:
        if step.call:
            chain.append((step.call[0], is_reshaped))
        elif _ADDS.fullmatch(step.name) and len(step.inputs) > 1:  # parallel branches
            return [chain + rest for term in step.inputs for rest in _chains(term, skip_weights)]
        elif not _KEEPS_THE_SHAPE.fullmatch(step.name):
            is_reshaped = True
        step = step.inputs[0]
    return [chain]


def find_branches(block: Node) -> dict[Node, bool]:
    """The module that ends each branch, in the model's order, and whether every call runs it.

    Cross-attention, for one, may run only when the block is given the encoder's tokens.
    """
    optional = [name for name, each in parameters(type(block.module)).items() if each.default is None]
    run = _Run(block)
    with run.on_a_copy():
        always = run.branches([])
        found = {*always, *(run.branches(optional) if optional else ())}
    return {node: node in always for node in sorted(found, key=lambda node: node.order)}
