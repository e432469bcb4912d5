"""Which modules `after=` and `exclude=` name."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from torch import nn

from ..anatomy import class_names, has_forward
from ..nodes import Node
from .blocks import repeated_classes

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
    """The end of an error that asks for a class."""
    repeated = ", ".join(f"{kind} ({count})" for kind, count in repeated_classes(root)[:_MOST_LISTED])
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
        found = [node for node in root.downwards[1:] if _fits(node.name.split("."), selector.split("."))]
        found = found or [node for node in root.downwards if _is_a(node, selector)]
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


def _is_a(node: Node, class_name: str) -> bool:
    """The name is a class's own, or has before it any of the packages that hold it, as `nn.ReLU` has."""
    *packages, name = class_name.split(".")
    split = (full.split(".") for full in class_names(type(node.module)))
    return any(name == parts[-1] and set(packages) <= set(parts[:-1]) for parts in split)


def _fits(name: list[str], pattern: list[str]) -> bool:
    if not pattern:
        return not name
    if pattern[0] == "**":
        return any(_fits(name[skipped:], pattern[1:]) for skipped in range(len(name) + 1))
    return bool(name) and fnmatchcase(name[0], pattern[0]) and _fits(name[1:], pattern[1:])
