"""Looks for evidence that a model's maps are not causal, before ProbDropBlock may look at a whole plane."""

import re
from functools import cache
from typing import Any

from torch import nn

from ..introspection import CONVOLUTIONS, has_forward, names_with_helpers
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
        return [
            next((self._own(each)[axis] for each in holders if axis in self._own(each)), None)
            for axis in range(-count, 0)
        ]

    def _verdicts(self, node: Node, is_shifted: bool = False) -> Verdicts:
        """`is_shifted` says that the code around the module may pad its input on one side."""
        if not (count := max(node.map_axes - {1}, default=0)):
            return {}
        if node.library.is_for_images and node.is_stock:
            return dict.fromkeys(range(-count, 0), True)
        if _is_plain(node.module):
            return self._of_convolution(node, is_shifted)
        padded = {axis: True for each in node.weighted for axis in _centred_axes(each.module)}
        if len(padded) == count and not any(map(_may_shift, node.downwards)):
            return padded
        is_small = node.depth <= (2 if type(node.module) is nn.Sequential else 8) and not node.blocks
        if has_forward(node.module) and (node.is_block or is_small):
            tried = self._try(node.module, node)
            if tried is not None and not (is_shifted and not any(map(_may_shift, node.downwards))):
                return tried
        # It needs more arguments, or is a whole model. One causal part is enough to distrust the others.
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
        is_unpadded = not is_shifted and (module.padding == "valid" or set(module.padding) == {0})
        return dict.fromkeys(overlapping if is_unpadded else _centred_axes(module), True)

    def _try(self, module: nn.Module, node: Node) -> Verdicts | None:
        """Modules that differ only in their widths share one trial."""
        states = ({"class": type(each)} | vars(each) for each in module.modules())
        kind = repr([item for state in states for item in state.items() if isinstance(item[1], _SETTINGS)])
        if kind not in self._tried:
            count = max(node.map_axes)
            takes = next((each.takes for each in node.weights if not each.channels_last), 0)
            self._tried[kind] = try_on_noise(module, [2, takes, *[_SIDES[count]] * count], 1, on_maps)
        return self._tried[kind]


def _is_plain(module: nn.Module) -> bool:
    return type(module) in CONVOLUTIONS and not hasattr(module, "weight_mask")  # as pruning adds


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
