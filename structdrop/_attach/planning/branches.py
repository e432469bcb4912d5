"""Finds a block's residual branches: the modules whose outputs it adds to its input.

A copy of the block runs on stand-ins for tensors. The residual stream is then the path from the output back
to the input that passes the fewest weights.
"""

import re
from collections import Counter
from typing import Any

from torch import nn

from ..nodes import Node
from .stand_ins import DROPS_PATHS, Run, StandIn, Step, first_step

_ADDS = re.compile(r"_*[ri]?add(cmul)?_*")
_KEEPS_THE_SHAPE = re.compile(r"_*[ri]?(mul|truediv|div|getitem|dropout|to|type|type_as|contiguous|call)_*")


class _BranchRun(Run):
    """The block's children do not run, unless the residual stream turns out to pass through them."""

    def _call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> StandIn:
        self._calls.append(module)
        node = self._nodes[module]
        weights = node and (node.depth or any(each.dim() > 1 for each in node.module.parameters()) * 1)
        return self.make("call", (args, kwargs), (module, args, kwargs), weights or 0)

    def branches(self, keywords: list[str]) -> list[Node]:
        """The branches of a call that is given these arguments after the first."""
        self._calls.clear()
        given = {name: StandIn(self) for name in keywords}
        step = first_step(self._enter(self._copy, (StandIn(self, Step("input", (), 0)),), given))
        chains: list[list[tuple[nn.Module, bool]]] = []
        while step and step.inputs:
            node = step.call and self._nodes[step.call[0]]
            if (
                step.call
                and node
                and node.depth
                and not node.own_weights
                and (inner := first_step(self._enter(*step.call)))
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
        uses, calls = self._block.root.uses, Counter(self._calls)
        found: list[tuple[bool, bool, bool, int, Node]] = []
        for module, is_reshaped in chain:
            node = self._nodes[module]
            if node and calls[module] == ends[module] and uses[node.module] == uses[self._block.module]:
                is_idle = isinstance(module, nn.Identity) or DROPS_PATHS.search(node.kind)
                found.append((is_reshaped, ends[module] > 1, bool(is_idle), len(found), node))
        return min(found)[-1] if found else None


def _chains(step: Step, skip_weights: int) -> list[list[tuple[nn.Module, bool]]]:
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
    run = _BranchRun(block)
    with run.on_a_copy():
        always, *others = map(run.branches, run.keywords())
    found = set(always).union(*others)
    return {node: node in always for node in sorted(found, key=lambda node: node.order)}
