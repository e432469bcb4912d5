"""Looks for evidence that a model's maps are not causal, before ProbDropBlock may look at a whole plane."""

import re
from functools import cache
from itertools import chain
from typing import Any

from torch import nn

from ..introspection import has_forward, names_with_helpers, parameters
from ..nodes import Node
from ..runtime.trial import on_maps, try_on_noise

# For each axis along which a module mixes positions, counted from the end: whether it does so both ways.
Verdicts = dict[int, bool]

_SIDES = {2: 16, 3: 8}  # of the map that a module is tried on, by its number of axes
_SETTINGS = (type, bool, str, tuple)  # the attributes that tell modules apart, unlike their widths
# Code that names one of these may shift a map, or mask a convolution's kernel.
_MAY_SHIFT = re.compile(r"\w*pad(ding)?|weight")


class Maps:
    """For one call of `attach`."""

    def __init__(self) -> None:
        self._own = cache(self._verdicts)
        self._tried: dict[str, Verdicts | None] = {}

    def verdicts(self, site: Node) -> list[bool | None]:
        """For each axis of the site's map: that of its block, or else of the nearest module around it."""
        holders = list((site.block or site).upwards())
        count = max(next((each.map_axes for each in holders if each.map_axes), {0}))
        # Code around the block may pad or shift its input, and only a trial of that code can tell.
        shifting = [
            each for each in holders[1:] if _may_shift(each) or any("Pad" in n.kind for n in each.children)
        ]
        around = [self._try(each.module, each) or {} for each in shifting if _is_tried(each)]
        verdicts = {axis: False for each in around for axis in each if not each[axis]}
        for each in chain([self._own(holders[0], bool(shifting))], around, map(self._own, holders[1:])):
            verdicts = each | verdicts
            if len(verdicts) >= count:
                break
        return [verdicts.get(axis) for axis in range(-count, 0)]

    def _verdicts(self, node: Node, is_shifted: bool = False) -> Verdicts:
        """`is_shifted` says that the code around the module may pad its input on one side."""
        if not (count := max(node.map_axes - {1}, default=0)):
            return {}
        if node.library.is_for_images and node.is_stock:
            return dict.fromkeys(range(-count, 0), True)
        if _is_plain(node.module):
            return self._of_convolution(node, is_shifted)
        padded = {axis: True for each in node.weighted for axis in _centred_axes(each.module)}
        may_shift = any(map(_may_shift, node.downwards))
        if len(padded) == count and node.is_stock and not may_shift:
            return padded
        is_small = node.depth <= (2 if type(node.module) is nn.Sequential else 8) and not node.blocks
        can_tell = (node.is_block or is_small) and (may_shift or padded or not is_shifted)
        if can_tell and _is_tried(node) and (tried := self._try(node.module, node)) is not None:
            return padded | tried
        # It needs other arguments, or is a whole model. One causal part is enough to distrust the others.
        found: Verdicts = {}
        for child in node.children:
            for axis, verdict in self._own(child, is_shifted or _may_shift(node)).items():
                found[axis] = verdict and found.get(axis, True)
        return found

    def _of_convolution(self, node: Node, is_shifted: bool) -> Verdicts:
        module, earlier = node.module, node.root.downwards[node.order - 1]
        if "Pad" in earlier.kind and earlier.parent is node.parent:
            return self._try(nn.Sequential(earlier.module, module), node) or {}
        sizes = zip(module.kernel_size, module.stride, strict=True)
        overlapping = [axis for axis, (size, step) in enumerate(sizes, -max(node.map_axes)) if size > step]
        # It pads both sides alike, but other code may then crop one of them.
        is_even = (
            module.padding == "valid" or set(module.padding) == {0} or (node.parent and node.parent.is_stock)
        )
        return dict.fromkeys(overlapping if is_even and not is_shifted else _centred_axes(module), True)

    def _try(self, module: nn.Module, node: Node) -> Verdicts | None:
        """Modules that differ only in their widths share one trial."""
        states = ({"class": type(each)} | vars(each) for each in module.modules())
        kind = repr([item for state in states for item in state.items() if isinstance(item[1], _SETTINGS)])
        if kind not in self._tried:
            trials = (try_on_noise(module, shapes, 1, on_maps) for shapes in _input_shapes(module, node))
            self._tried[kind] = next((each for each in trials if each is not None), None)
        return self._tried[kind]


def _is_tried(node: Node) -> bool:
    return has_forward(node.module) and bool(node.map_axes - {1})


def _input_shapes(module: nn.Module, node: Node) -> list[list[Any]]:
    """A small map's. Any further argument is guessed to be None, an embedding or another such map."""
    count, takes = max(node.map_axes), next((n.takes for n in node.weights if not n.channels_last), 0)
    widest = max(max(getattr(each.module, "dilation", [1])) for each in node.weighted)
    shape = [2, takes, *[max(_SIDES[count], 2 * widest)] * count]
    further = sum(each.default is each.empty for each in parameters(type(module)).values()) - 1
    guesses = [None, [2, node.width or takes], shape]
    return [[shape, *[each] * further] for each in guesses[: 3 if further > 0 else 1]]


def _is_plain(module: nn.Module) -> bool:
    """Whether it is one of torch's own convolutions, and has not been pruned."""
    return type(module).__module__ == nn.Conv2d.__module__ and not hasattr(module, "weight_mask")


def _may_shift(node: Node) -> bool:
    if node.map_axes and node.own_weights:
        return not _is_plain(node.module)
    return "Pad" in node.kind or any(map(_MAY_SHIFT.fullmatch, names_with_helpers(type(node.module))))


def _centred_axes(module: Any) -> list[int]:
    """The axes on which a plain convolution has a kernel over 1, and is padded by half of its reach."""
    if not _is_plain(module) or module.padding == "valid":
        return []
    return [
        axis
        for axis, size in enumerate(module.kernel_size, -len(module.kernel_size))
        if size > 2
        and (module.padding == "same" or module.padding[axis] == module.dilation[axis] * (size - 1) // 2)
    ]
