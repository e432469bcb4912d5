"""Finds the model's own dropout at each site, whether it is a module or a call of `F.dropout`.

A copy of the block runs in training mode on stand-ins for tensors, and each rate in it knows the attribute
that holds it. A dropout is at a site if only scales and reshapes lie between the two. It is replaced by
setting its rate to 0, which is right only if nothing else uses that rate.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partialmethod
from typing import Any, NamedTuple

from torch import nn

from ..._layers.modules import Dropout, Layer
from ..introspection import CONTAINERS, names_in_forward
from ..nodes import Node
from ..operations import RESHAPES, SCALES, within
from .stand_ins import DROPS_PATHS, Run, StandIn, Step, first_step, sources_of

_DROPS = re.compile(r"\w*dropout([123]d)?_?")
_PASSES_ON = re.compile("|".join(names.pattern for names in (_DROPS, SCALES, RESHAPES)))


class Rate(NamedTuple):
    """Where the model keeps a rate."""

    module: nn.Module
    attribute: str


class Drop(NamedTuple):
    """Something that drops at a site."""

    label: str  # as the plan shows it
    is_elementwise: bool  # unlike DropPath and Dropout2d
    rate: Rate | None = None  # None if it must stay, as when its rate is used elsewhere too


def rate_of(dropout: nn.Module) -> Rate:
    return Rate(dropout, "_p" if isinstance(dropout, Layer) else "p")


class _TaggedRate(float):
    """A rate, or a number that was computed from one, as in `dropout_p=self.dropout * self.training`."""

    def __init__(self, value: float, /, rate: Rate) -> None:
        self.rate = rate

    def _compute(self, name: str, *other: Any) -> Any:
        result = getattr(float, name)(self, *other)
        return _TaggedRate(result, rate=self.rate) if isinstance(result, float) else result


for _name in ("mul", "rmul", "truediv", "add", "radd", "sub", "rsub", "pow"):
    setattr(_TaggedRate, f"__{_name}__", partialmethod(_TaggedRate._compute, f"__{_name}__"))


def find_dropouts(sites: dict[Node, bool]) -> dict[Node, list[Drop]]:
    """`sites` says whether each is the end of a branch."""
    found: dict[Node, list[Drop]] = {node: [] for node in sites}
    scopes = defaultdict(list)
    for node, is_branch in sites.items():
        scopes[_scope(node, is_branch)].append(node)
        if isinstance(node.module, nn.Dropout) and node.module.p:  # each of its calls runs the layer
            rate = rate_of(node.module)
            found[node].append(Drop(_label(node, *rate), True, rate))
    for scope, nodes in scopes.items():
        if any(_may_drop(module) for module in scope.module.modules()):
            with _DropoutRun(scope).on_a_copy() as run:
                run.fill({node: found[node] for node in nodes})
    return found


def _scope(site: Node, is_branch: bool) -> Node:
    """The module whose code shows what comes just before and after the site."""
    if site.block or not site.parent:
        return site.block or site
    if is_branch:
        return next((n for n in site.parent.upwards() if not isinstance(n.module, CONTAINERS)), site.root)
    return site.parent if site.is_in_a_sequential else site


def _rates(module: nn.Module) -> dict[str, float]:
    """The attributes that may be rates."""
    return {name: each for name, each in vars(module).items() if isinstance(each, float) and 0 < each <= 1}


def _may_drop(module: nn.Module) -> bool:
    if type(module).__module__.startswith("torch.nn") or isinstance(module, Layer):
        return bool({"p", "_p"} & _rates(module).keys())
    return bool(_rates(module)) or any(map(_DROPS.fullmatch, names_in_forward(type(module))))


def _label(site: Node, module: nn.Module, attribute: str | None = None) -> str:
    """A module or its attribute, by its path from the site's block, and with its rate."""
    holder = site.block or site.root
    path = next(name for name, each in holder.module.named_modules() if each is module)
    if attribute is None:
        return f"{path} ({type(module).__name__})"
    name = path if attribute in ("p", "_p") and path else f"{path}.{attribute}".lstrip(".")
    return f"{name} ({vars(module)[attribute]:g})"


class _DropoutRun(Run):
    """Every module runs, but for those with weights. A step's `call` has the rates that it was given."""

    def make(self, name: str, sources: Any, call: Any = None, weights: int = 0) -> StandIn:
        return super().make(name, sources, call or tuple(within(sources, float)))

    def _call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        node, original = self._nodes[module], self._originals[module]
        output: Any
        if isinstance(module, Dropout):
            output = self.make("dropout", (args, kwargs, module.p))
        elif isinstance(module, Layer) or DROPS_PATHS.search(type(module).__name__):
            output = self.make("other_dropout", (args, kwargs), (original,) if _rates(module) else ())
        else:
            output = self._enter(module, args, kwargs) if node and not node.own_weights else None
            output = self.make("call", (args, kwargs)) if output is None else output
        self._calls.append((node, first_step(output)))
        return output

    def fill(self, sites: dict[Node, list[Drop]]) -> None:
        """Add what drops at these sites of the block. So far each has at most its own module."""
        users, uses = self._run(), self._block.root.uses
        lines = [(n, step) for n, end in self._calls if n in sites and end for step in _line(end, users)]
        elsewhere = set().union(*users.values()) - {step for _, step in lines}
        taken = {each.rate for step in elsewhere for each in within(step.call, _TaggedRate)}
        for drops in sites.values():
            drops[:] = [drop._replace(rate=None) if drop.rate in taken else drop for drop in drops]
        for node, step in lines:
            if not _DROPS.fullmatch(step.name) or not step.call or not (given := step.call[0]):
                continue
            rate, is_elementwise = None, step.name in ("dropout", "dropout_")
            if isinstance(given, _TaggedRate):
                is_free = given.rate not in taken and uses[given.rate.module] == uses[self._block.module]
                label, rate = _label(node, *given.rate), given.rate if is_elementwise and is_free else None
            else:
                label = _label(node, given) if isinstance(given, nn.Module) else f"F.{step.name} ({given:g})"
            sites[node].append(Drop(label, is_elementwise, rate))

    def _run(self) -> dict[Step, set[Step]]:
        """Returns the steps that use each step. Only those that reach the output count."""
        for copy, original in self._originals.items():
            tagged = {name: _TaggedRate(p, rate=Rate(original, name)) for name, p in _rates(original).items()}
            vars(copy).update(tagged, training=True)
            if node := self._nodes[copy]:
                node.library.simplify(copy)
        calls = (self.inputs(names, streams=names) for names in self.arguments())
        outputs = [self._call(self._copy, *args, **kwargs) for args, kwargs in calls]
        users = defaultdict(set)
        for step in sources_of(*(each._step for each in within(outputs, StandIn) if each._step)):
            for source in step.inputs:
                users[source].add(step)
        return users


def _line(output: Step, users: dict[Step, set[Step]]) -> Iterator[Step]:
    """The scales, reshapes and dropouts just before and after a step, as far as nothing else uses them."""
    waiting = [output]
    while waiting:
        if _PASSES_ON.fullmatch((step := waiting.pop()).name):
            yield step
            waiting += [source for source in step.inputs if len(users.get(source, ())) == 1]
    step = output
    while len(after := users.get(step, ())) == 1 and _PASSES_ON.fullmatch((step := next(iter(after))).name):
        yield step
