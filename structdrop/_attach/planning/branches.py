"""Finds a block's residual branches: the modules whose outputs it adds to its input.

A copy of the block runs on stand-ins for tensors. A residual stream is then the path from an output back
to an input that passes the fewest weights.
"""

import re
from collections import Counter
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

from torch import nn

from ..introspection import has_forward
from ..nodes import Node
from ..operations import ADDS, ALTERS, GATES, NONLINEAR, SCALES, within
from .stand_ins import DROPS_PATHS, Run, StandIn, Step, first_step, sources_of

_JOINS = re.compile("cat|concat|stack|setitem")  # as an add does, these put parallel branches together
# The modules after a branch's last weight, last first, each with whether a reshape follows it.
_Chain = list[tuple[nn.Module, bool]]


class Branches(NamedTuple):
    ends: dict[Node, bool]  # the module that ends each, in the model's order, and whether every call runs it
    doubt: str = ""  # why the block may have other branches than these


def find_branches(block: Node) -> Branches:
    """Cross-attention, for one, may run only when the block is given the encoder's tokens."""
    with _BranchRun(block).on_a_copy() as run:
        calls = [found for names in run.arguments() if (found := list(run.branches(names)))] or [[]]
    found = sorted({node for nodes in calls for node in nodes if node}, key=lambda node: node.order)
    ends = {node: node in calls[0] for node in found}
    if not run.has_run:
        return Branches(ends, f"its code needs real tensors ({run.error})")
    if None in calls[-1] or (run.adds and not ends):
        return Branches(ends, "a branch ends in no module of its own")
    # A part of two or more layers, such as an attention or an MLP, is a branch or lies on one.
    parts = (part for part in _parts(block) if ends and part.depth > 1)
    missed = [part.path_from(block) for part in parts if run.on_branches.isdisjoint(part.downwards)]
    return Branches(ends, f"{missed[0]} is on no branch that was found" if missed else "")


def _parts(node: Node) -> Iterator[Node]:
    for child in node.children:
        yield from [child] if has_forward(child.module) else _parts(child)


def _nearest_path(step: Step) -> Iterator[Step]:
    yield step
    while step.inputs:
        yield (step := step.inputs[0])


class _BranchRun(Run):
    """A child of the block runs only if the stream passes through it, or if its last steps matter."""

    def __init__(self, block: Node) -> None:
        super().__init__(block)
        self.has_run = False
        self.on_branches: set[Node | None] = set()
        self.adds = False  # whether anything is added to a stream
        self._changed_by: dict[Step, Step] = {}
        self._output_of = cache(lambda step: self._enter(*step.call))

    def _call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> StandIn:
        self._calls.append(module)
        node = self._nodes[module]
        weights = node and (node.depth or any(each.dim() > 1 for each in node.module.parameters()) * 1)
        # The block may go on to change these in place.
        given = tuple(StandIn(self, each._step) if isinstance(each, StandIn) else each for each in args)
        return self.make("call", (args, kwargs), (module, given, kwargs), weights or 0)

    def branches(self, names: list[str]) -> Iterator[Node | None]:
        """The end of each branch in a call with these arguments, or None where that is no module.

        The first output continues the first argument. Any argument that reaches an output unchanged is a
        stream too.
        """
        outputs = self._outputs(names, names[0])
        streams = [(0, names[0])] if outputs else []
        for name in names if len(outputs) > 1 or (outputs and outputs[0] and outputs[0].weights) else ():
            steps = self._outputs(names, name)
            streams += [(index, name) for index, step in enumerate(steps) if step and not step.weights]
        for index, name in dict.fromkeys(streams):
            chains = list(self._along_the_stream(output := self._outputs(names, name)[index]))
            if output and not chains and len(outputs) > 1 and ADDS.fullmatch(output.name):
                yield None  # in a reversible block, one stream's branch starts at the other stream
            ends = Counter(module for chain in chains for module in {module for module, _ in chain})
            yield from [self._best(chain, ends) for chain in chains]

    def _outputs(self, names: list[str], stream: str) -> list[Step | None]:
        self._calls.clear()
        output = self._enter(self._copy, *self.inputs(names, [stream]))
        self.has_run |= output is not None
        return [each._step for each in within(output, StandIn)]

    def _along_the_stream(self, step: Step | None) -> Iterator[_Chain]:
        while step and step.inputs:
            skip, *others = step.inputs
            if ADDS.fullmatch(step.name) and others:
                self.adds, term = True, self._ungated(others)
                if term.weights > skip.weights or skip in sources_of(term):
                    made = sources_of(*others) - (sources_of(skip) - {term})
                    self.on_branches |= {self._nodes[each.call[0]] for each in made if each.call}
                    yield from self._chains(term, [], False, set(_nearest_path(skip)))
            # A child with no weights may still add a branch that it is given, or that it is given to call.
            calls_back = step.call and any(callable(n) and type(n) is not StandIn for n in step.call[1])
            may_add = step.weights > skip.weights or step.item or others or calls_back
            step = (may_add and self._inside(step)) or skip

    def _chains(self, step: Step, chain: _Chain, is_reshaped: bool, seen: set[Step]) -> Iterator[_Chain]:
        """Those of the branches in a term. `seen` starts as the stream's steps."""
        while step not in seen:
            if step.item:  # a site takes only the first of a module's outputs
                if (inner := self._inside(step)) is None:
                    return (yield chain)
                step = inner
                continue
            if step.call:
                chain = [*chain, (step.call[0], is_reshaped)]
                self.on_branches.add(self._nodes[step.call[0]])
            if self._last_change(step) is not self._last_change(step.inputs[0]):
                return (yield chain)
            if len(step.inputs) > 1 and (ADDS.fullmatch(step.name) or _JOINS.fullmatch(step.name)):
                seen.add(step)
                for term in step.inputs:
                    yield from self._chains(term, chain, is_reshaped or "add" not in step.name, seen)
                return
            is_reshaped |= not (step.call or SCALES.fullmatch(step.name) or step.name == "dropout")
            step = self._ungated(step.inputs)

    def _ungated(self, factors: Any) -> Step:
        """`f` in `gate * f`. A gate ends in a nonlinearity, is computed from `f`, or is shallower."""

        def rank(step: Step) -> tuple[bool, bool, bool, int]:
            last = self._last_change(step)  # an adaptive norm returns its gates after its output
            is_later = len(sources_of(step).intersection(factors)) > 1
            bends = bool(NONLINEAR.fullmatch(last.name))
            return bool(last.item or GATES.fullmatch(last.name)), is_later, bends, -step.weights

        return min(factors, key=rank) if len(factors) > 1 else factors[0]

    def _last_change(self, step: Step) -> Step:
        """The last weight, norm or nonlinearity that made the step."""
        passed = []
        while step not in self._changed_by and step.inputs and not ALTERS.fullmatch(step.name):
            inner, node = self._inside(step), step.call and self._nodes[step.call[0]]
            if not inner and (step.item or step.weights > step.inputs[0].weights or (node and node.weights)):
                break
            passed.append(step)
            step = inner or step.inputs[0]
        self._changed_by |= dict.fromkeys(passed, last := self._changed_by.get(step, step))
        return last

    def _inside(self, step: Step) -> Step | None:
        """If a module's own code made the step: the last step of that code."""
        made = step.inputs[0] if step.item else step
        node = made.call and self._nodes[made.call[0]]
        if not node or node.own_weights:
            return None
        output = self._output_of(made)
        return first_step(output[step.item :][:1] if isinstance(output, (tuple, list)) else output)

    def _best(self, chain: _Chain, ends: Counter[nn.Module]) -> Node | None:
        """The last module of a branch that serves only branches.

        One whose output is reshaped, that ends other branches too, or that may do nothing, is second best.
        """
        uses, calls = self._block.root.uses, Counter(self._calls)
        found: list[tuple[bool, bool, bool, int, Node]] = []
        for module, is_reshaped in chain:
            node = self._nodes[module]
            if node and calls[module] <= ends[module] and uses[node.module] == uses[self._block.module]:
                is_idle = isinstance(module, nn.Identity) or DROPS_PATHS.search(node.kind)
                found.append((is_reshaped, ends[module] > 1, bool(is_idle), len(found), node))
        return min(found)[-1] if found else None
