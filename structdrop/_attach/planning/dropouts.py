"""Finds the model's own dropout at each site, whether it is a module or a call of `F.dropout`.

A copy of the block runs in training mode on stand-ins for tensors, and each rate in it knows the attribute
that holds it. A dropout is at a site if only scales and reshapes lie between the two. It is replaced by
setting its rate to 0, which is right only if nothing else uses that rate.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import nn

from ..._layers.modules import Dropout, Layer
from ..introspection import CONTAINERS, names_in_forward
from ..nodes import Node
from ..operations import RESHAPES, SCALES, within
from .stand_ins import DROPS_PATHS, Run, StandIn, Step, first_step

_ELEMENTWISE = re.compile("dropout_?")
_DROPS = re.compile(r"\w*dropout([123]d)?_?")


class Rate(NamedTuple):
    """Where the model keeps a rate."""

    module: nn.Module
    attribute: str


class Found(NamedTuple):
    """What drops at one site, each by the name that the plan shows."""

    replaceable: dict[str, Rate]
    fixed: list[str]  # elementwise dropout whose rate is used elsewhere too, or is no attribute
    others: list[str]  # such as DropPath, and Dropout2d


def rate_of(dropout: nn.Module) -> Rate:
    return Rate(dropout, "_p" if isinstance(dropout, Layer) else "p")


class _TaggedRate(float):
    """A rate, or a number that was computed from one, as in `dropout_p=self.dropout * self.training`."""

    rate: Rate


def _keeping_the_tag(name: str) -> Callable[..., Any]:
    def compute(self: _TaggedRate, *other: Any) -> Any:
        result = getattr(float, name)(self, *other)
        if isinstance(result, float):
            result = _TaggedRate(result)
            result.rate = self.rate
        return result

    return compute


for _name in ("mul", "rmul", "truediv", "add", "radd", "sub", "rsub", "pow"):
    setattr(_TaggedRate, f"__{_name}__", _keeping_the_tag(f"__{_name}__"))


def find_dropouts(sites: dict[Node, bool]) -> dict[Node, Found]:
    """`sites` says whether each is the end of a branch."""
    found = {node: Found({}, [], []) for node in sites}
    scopes = defaultdict(list)
    for node, is_branch in sites.items():
        scopes[_scope(node, is_branch)].append(node)
        if isinstance(node.module, nn.Dropout) and node.module.p:  # each of its calls runs the layer
            rate = rate_of(node.module)
            found[node].replaceable[_label(node, *rate)] = rate
    for scope, nodes in scopes.items():
        if any(_may_drop(module) for module in scope.module.modules()):
            run = _DropoutRun(scope)
            with run.on_a_copy():
                run.fill({node: found[node] for node in nodes})
    return found


def _scope(site: Node, is_branch: bool) -> Node:
    """The module whose code shows what comes just before and after the site."""
    if site.block or not site.parent:
        return site.block or site
    if is_branch:
        return next((n for n in site.parent.upwards() if not isinstance(n.module, CONTAINERS)), site.root)
    return site.parent if isinstance(site.parent.module, nn.Sequential) else site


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

    def fill(self, sites: dict[Node, Found]) -> None:
        """Add what drops at these sites of the block."""
        self._prepare()
        users = self._run()
        at_sites = [
            (n, s) for n, output in self._calls if n in sites and output for s in _line(output, users)
        ]
        steps = set().union(*users.values()) - {step for _, step in at_sites}
        taken = {each.rate for step in steps for each in within(step.call, _TaggedRate)}
        uses = self._block.root.uses
        for found in sites.values():  # so far, the rates of the sites' own modules
            for label in [label for label, rate in found.replaceable.items() if rate in taken]:
                del found.replaceable[label]
                found.fixed.append(label)
        for node, step in at_sites:
            if not _DROPS.fullmatch(step.name) or not step.call or not (given := step.call[0]):
                continue
            rate = given.rate if isinstance(given, _TaggedRate) else None
            if isinstance(given, nn.Module):
                label = _label(node, given)
            else:
                label = _label(node, *rate) if rate else f"F.{step.name} ({given:g})"
            found = sites[node]
            if not _ELEMENTWISE.fullmatch(step.name):
                found.others.append(label)
            elif rate and rate not in taken and uses[rate.module] == uses[self._block.module]:
                found.replaceable[label] = rate
            elif label not in (*found.replaceable, *found.fixed):
                found.fixed.append(label)

    def _prepare(self) -> None:
        for copy, original in self._originals.items():
            vars(copy)["training"] = True
            if node := self._nodes[copy]:
                node.library.simplify(copy)
            for name, value in _rates(original).items():
                tagged = vars(copy)[name] = _TaggedRate(value)
                tagged.rate = Rate(original, name)

    def _run(self) -> dict[Step, set[Step]]:
        """Returns the steps that use each step. Only those that reach the output count."""
        waiting = []
        for _, *names in self.arguments():
            given = {name: StandIn(self, Step("input")) for name in names}
            output = self._call(self._copy, StandIn(self, Step("input")), **given)
            waiting += [each._step for each in within(output, StandIn) if each._step]
        users: dict[Step, set[Step]] = defaultdict(set)
        while waiting:
            step = waiting.pop()
            for source in step.inputs:
                if source not in users:
                    waiting.append(source)
                users[source].add(step)
        return users


def _line(output: Step, users: dict[Step, set[Step]]) -> Iterator[Step]:
    """The scales, reshapes and dropouts just before and after a step, as far as nothing else uses them."""
    waiting = [output]
    while waiting:
        if _passes_on(step := waiting.pop()):
            yield step
            waiting += [source for source in step.inputs if len(users.get(source, ())) == 1]
    step = output
    while len(after := users.get(step, ())) == 1 and _passes_on(step := next(iter(after))):
        yield step


def _passes_on(step: Step) -> bool:
    return any(names.fullmatch(step.name) for names in (_DROPS, SCALES, RESHAPES))
