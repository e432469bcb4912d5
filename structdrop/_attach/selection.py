"""Which modules `after=` and `attention=` mean."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from torch import nn

from .anatomy import has_forward, heads, keywords_in_forward, names_in_forward
from .discovery import repeated_classes
from .families import SEQUENCE
from .libraries import class_names
from .places import Place

Selector = type[nn.Module] | str

_MOST_LISTED = 12

# The table of transformers' attention functions, and the arguments to them that change the scores.
_SHARED = "ALL_ATTENTION_FUNCTIONS"
_FURTHER_TERMS = {"block_indices", "cu_seq_lens_q", "indices", "position_bias", "s_aux", "sinks"}


def select(root: Place, after: Selector | Iterable[Selector]) -> list[Place]:
    """The sites, in the model's order. A module that the model holds twice is one site."""
    several = isinstance(after, Iterable) and not isinstance(after, (str, nn.Module))
    selectors = list(after) if several else [after]  # type: ignore[arg-type]
    found = {place for selector in selectors for place in _matches(root, selector)}
    return distinct([place for place in root.downwards() if place in found])


def selectors_for(root: Place, places: list[Place]) -> list[str]:
    """Patterns that select these places and no others, with `*` for an index wherever that holds."""
    selectors = []
    for place in places:
        pattern = ".".join("*" if part.isdigit() else part for part in place.name.split("."))
        if pattern not in selectors:
            selectors.append(pattern if set(_named(root, pattern)) <= set(places) else place.name)
    return selectors


def list_repeated(root: Place) -> str:
    """The end of an error that asks for `after=`."""
    repeated = ", ".join(f"{kind} ({count})" for kind, count in repeated_classes(root)[:_MOST_LISTED])
    return f". The classes that repeat are {repeated}" if repeated else ""


def select_attention(root: Place, sites: list[Place]) -> list[Place]:
    """The blocks that are, hold or lie in one of the sites; or all, if there is no site."""
    near = {place for site in sites or [root] for place in (*site.upwards(), *site.downwards())}
    blocks = [place for place in root.downwards() if place.is_block and place in near]
    blocks = [block for block in blocks if block.family] or blocks
    unserved = [block for block in blocks if self_attention_of(block) is None]
    # A convolutional stem has no attention to miss, but an encoder layer has.
    if len(unserved) == len(blocks) or any(map(_is_encoder_layer, unserved)):
        raise ValueError(
            f"attention=True found no attention that it can replace in {(unserved or sites or [root])[0]}; "
            "leave it out, or see docs/models.md for the families that it serves"
        )
    return distinct([block for block in blocks if block not in unserved])


def self_attention_of(block: Place) -> Place | None:
    """The one that `attention=True` can serve. In a decoder's block it comes before the cross-attention."""
    if block.family:
        return block.find(block.family.attention)
    first = next((place for place in block.downwards() if _SHARED in names_in_forward(place.module)), None)
    return first if first and _is_plain_attention(first.module) else None


def _is_plain_attention(module: nn.Module) -> bool:
    """Whether its scores are `query @ key.mT * scale + mask`, and no more."""
    config = getattr(module, "config", None)
    is_capped = getattr(config, "attn_logit_softcapping", None) is not None
    return config is not None and not is_capped and not _FURTHER_TERMS & keywords_in_forward(module)


def _is_encoder_layer(block: Place) -> bool:
    return block.family.output == SEQUENCE if block.family else heads(block.module) is not None


def distinct(places: list[Place]) -> list[Place]:
    first: dict[nn.Module, Place] = {}
    for place in places:
        first.setdefault(place.module, place)
    return list(first.values())


def _matches(root: Place, selector: object) -> list[Place]:
    if isinstance(selector, str):
        found = _named(root, selector) or [place for place in root.downwards() if _is_a(place, selector)]
    elif isinstance(selector, type) and issubclass(selector, nn.Module):
        found = [place for place in root.downwards() if isinstance(place.module, selector)]
    else:
        kind = type(selector).__name__
        raise TypeError(f"after= holds a {kind}; pass a module class, a name pattern, or a list of those")
    if not found:
        raise ValueError(
            f"no site found: after={selector!r} matches nothing in {root}; pass a class, its name, or a name "
            "from model.named_modules(), where * stands for one part of a name and ** for any number of parts"
            + list_repeated(root)
        )
    called = [place for place in found if not _why_idle(place)]
    if not called:
        raise ValueError(f"after={selector!r} matches {found[0]}, which {_why_idle(found[0])}")
    return called


def _named(root: Place, pattern: str) -> list[Place]:
    parts = pattern.split(".")
    return [place for place in root.downwards() if place.name and _fits(place.name.split("."), parts)]


def _is_a(place: Place, class_name: str) -> bool:
    """The name is a class's own, or has before it any of the packages that hold it, as `nn.ReLU` has."""
    *packages, name = class_name.split(".")
    for full in class_names(place.module):
        *its_packages, its_name = full.split(".")
        if name == its_name and set(packages) <= set(its_packages):
            return True
    return False


def _fits(name: list[str], pattern: list[str]) -> bool:
    if not pattern:
        return not name
    if pattern[0] == "**":
        return any(_fits(name[skipped:], pattern[1:]) for skipped in range(len(name) + 1))
    return bool(name) and fnmatchcase(name[0], pattern[0]) and _fits(name[1:], pattern[1:])


def _why_idle(place: Place) -> str | None:
    """Why a hook on this module would never run, and the cure."""
    if not has_forward(place.module):
        return f"has no forward; name its members, as in '{place.name}.*'"
    if place.parent and isinstance(place.parent.module, nn.MultiheadAttention):
        return "torch never calls; name the attention itself"
    block = place.block()
    dropout = block and block.family and block.family.attention_dropout
    if dropout and place.name.endswith(dropout):
        return "fused attention never calls; pass attention=True instead"
    return None
