"""The strings by which users name modules: a pattern of a module's name, or the name of its class."""

from fnmatch import fnmatchcase

from torch import nn

from .checks import full_name


def fits(name: list[str], pattern: list[str]) -> bool:
    """Both are split at their dots. `*` stands for one part, and `**` for any number of parts."""
    if not pattern:
        return not name
    if pattern[0] == "**":
        return any(fits(name[skipped:], pattern[1:]) for skipped in range(len(name) + 1))
    return bool(name) and fnmatchcase(name[0], pattern[0]) and fits(name[1:], pattern[1:])


def is_a(module: nn.Module, class_name: str) -> bool:
    """The name is a class's own, or has before it any of the packages that hold it, as `nn.ReLU` has."""
    *packages, name = class_name.split(".")
    split = (full_name(base).split(".") for base in type(module).__mro__)
    return any(name == parts[-1] and set(packages) <= set(parts[:-1]) for parts in split)
