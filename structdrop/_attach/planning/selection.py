"""Which modules `after=` and `exclude=` name."""

from collections import Counter
from collections.abc import Iterable

from torch import nn

from ..._core.names import fits, is_a
from ..introspection import has_forward
from ..nodes import Node

Selector = type[nn.Module] | str
Selectors = Selector | Iterable[Selector]

_MOST_LISTED = 12


def select(root: Node, selectors: Selectors, keyword: str) -> list[Node]:
    """In the model's order. `keyword` is "after", which takes only modules that are called, or "exclude"."""
    several = isinstance(selectors, Iterable) and not isinstance(selectors, (str, nn.Module))
    found: set[Node] = set()
    for selector in selectors if several else [selectors]:  # type: ignore[union-attr]
        matches = _matches(root, selector, keyword)
        called = [node for node in matches if keyword == "exclude" or not why_idle(node)]
        if not called:
            raise ValueError(f"after={selector!r} matches {matches[0]}, which {why_idle(matches[0])}")
        found.update(called)
    return sorted(found, key=lambda node: node.order)


def list_repeated(root: Node) -> str:
    """The end of an error that asks for a class. Those made of modules, the likelier blocks, come first."""
    counts = Counter(node.kind for node in root.downwards if has_forward(node.module)).most_common()
    composite = {node.kind for node in root.downwards if node.children}
    in_order = sorted(counts, key=lambda row: row[0] not in composite)
    repeated = ", ".join([f"{kind} ({count})" for kind, count in in_order if count > 1][:_MOST_LISTED])
    return f". The classes that repeat are {repeated}" if repeated else ""


def why_idle(node: Node) -> str | None:
    """Why a hook on this module would never run, and the cure."""
    if not has_forward(node.module):
        return f"has no forward; name its members, as in '{node.name}.*'"
    if node.parent and isinstance(node.parent.module, nn.MultiheadAttention):
        return "torch never calls; name the attention itself"
    block = node.block
    if block and block.family and node is block.find(block.family.idle):
        return "fused attention never calls; pass attention=True instead"
    return None


def _matches(root: Node, selector: object, keyword: str) -> list[Node]:
    if isinstance(selector, str):
        found = [node for node in root.downwards[1:] if fits(node.name.split("."), selector.split("."))]
        found = found or [node for node in root.downwards if is_a(node.module, selector)]
    elif isinstance(selector, type) and issubclass(selector, nn.Module):
        found = [node for node in root.downwards if isinstance(node.module, selector)]
    else:
        kind = type(selector).__name__
        raise TypeError(f"{keyword}= holds a {kind}; pass a module class, a name pattern, or a list of those")
    if not found:
        raise ValueError(
            f"{'no site found: ' * (keyword == 'after')}{keyword}={selector!r} matches nothing in {root}; "
            "pass a class, its name, or a name from model.named_modules(), where * stands for one part of a "
            "name and ** for any number of parts" + list_repeated(root)
        )
    return found
