"""Finds where a site's padding mask and grid come from, and which hooks must bring them."""

import math
import re
from functools import cache

from torch import nn

from ..changes import Changes
from ..introspection import parameters
from ..libraries.base import SEQUENCE
from ..nodes import Node
from ..runtime.arguments import Argument, Padding, Shape, Sides, Source
from ..runtime.calls import Enclosing
from ..runtime.grids import PatchGrid

_GRID = ("feat_size", "input_dimensions", "grid_size", "hw_shape", "thw", "x_size", "size")
_SIDES = (("height", "width"), ("H", "W"))
# Names that do not tell how an argument marks padding, the likeliest first. A decoder's own are its target's.
_UNKNOWN = (r"t(gt|rg)_\w*(mask|lens|lengths)", r"masks?", r"\w*(pad\w*mask|lens|lengths)", r"\w+_masks?")
_OF_OTHER_TOKENS = re.compile("head_|mem|enc|cross|context")


class Sources:
    """For one call of `attach`. Sites that need the same thing share its hooks."""

    def __init__(self, changes: Changes) -> None:
        self._changes = changes
        self._earlier_layers = cache(_layers_outside_blocks)

    def padding(self, node: Node, is_branch: bool, on_grid: bool, mask: str | None) -> Source | None:
        """The source of a site's padding: the nearest call with a mask of known form, or else with any.

        A branch has the padding of what it is added to. Beyond its block, a grid has none.
        """
        holders = list(node.upwards((on_grid and node.block) or node.tower))[is_branch:]
        found = [(holder, known) for holder in holders if (known := _known_padding(holder, node))][:1] or [
            (holder, Padding.of(holder.module, name, marks="unknown"))
            for holder in holders
            if not holder.library.is_regular and not holder.family
            for pattern in _UNKNOWN
            for name in parameters(type(holder.module))
            if re.fullmatch(pattern, name) and not _OF_OTHER_TOKENS.match(name)
        ]
        if mask not in (None, "none") and not found:
            raise ValueError(f"the plan gives {node} mask={mask!r}, but no call around it takes a mask")
        family = (node.nearest_block or node).family
        if mask is None and not found and family and family.output == SEQUENCE:
            raise ValueError(f"the padding mask of {node} is passed further up; attach to the whole model")
        if mask == "none" or not found:
            return None
        holder, argument = found[0]
        argument.marks = mask or argument.marks
        return self._bring(argument, holder, node)

    def grid(self, node: Node, is_branch: bool) -> Source | None:
        """The source of a site's grid: its block's arguments, or else the convolution that cut it."""
        block = node.block or node
        dropouts = (each.find(each.library.patch_dropout) for each in node.upwards(node.tower))
        drops_patches = any(each and not isinstance(each.module, nn.Identity) for each in dropouts)
        if not (block.has_patches and block.width) or drops_patches or block.is_a(block.library.off_the_grid):
            return None
        if argument := _grid_argument(block, is_branch):
            return self._bring(argument, block, node)
        convolution = self._patch_convolution(block)
        if convolution is None or convolution.parent is None:
            return None
        if fixed := convolution.parent.library.fixed_grid(convolution.parent.module):
            return fixed
        model = next(each for each in block.upwards() if each in convolution.upwards())
        grid = self._changes.shared((convolution, model), PatchGrid(_key(model, "grid")))
        self._changes.add_hooks(convolution.module, after=grid.note)
        self._changes.add_hooks(model.module, grid.enter, grid.leave)
        self._changes.add_hooks(block.module, grid.follow)
        if node is not block:
            self._carry(block, node)
        return grid

    def flag(self, node: Node, name: str) -> Source:
        """A keyword of the model around a site."""
        return self._bring(Argument.of(node.tower.module, name), node.tower, node, is_flag=True)

    def _bring(self, argument: Argument, holder: Node, node: Node, is_flag: bool = False) -> Source:
        if holder is node:
            return argument
        what = f"{argument.name}_{type(argument).__name__}_{getattr(argument, 'marks', '')}"
        source = self._changes.shared((holder, what), Enclosing(argument, _key(holder, what), False, is_flag))
        self._changes.add_hooks(holder.module, source.enter, source.leave)
        self._carry(holder, node)
        return source

    def _carry(self, holder: Node, node: Node) -> None:
        """Let `holder`'s call reach the site through any module that checkpoints itself."""
        for between in node.upwards(holder):
            if (kind := between.library.carrier) and between.library.is_block(between.module):
                carrier = self._changes.shared((holder, kind), kind([]))
                self._changes.add_hooks(holder.module, carrier)
                if (path := between.path_from(holder)) not in carrier.paths:
                    carrier.paths.append(path)

    def _patch_convolution(self, block: Node) -> Node | None:
        """The last convolution before the block, if it makes as many channels as the block takes."""
        for holder in list(block.upwards())[1:]:
            earlier = [each for each in self._earlier_layers(holder) if each.order < block.order]
            if convolutions := [each for each in earlier if each.map_axes]:
                last = convolutions[-1]
                cuts = math.prod(last.module.stride) > 1 or "patch" in last.name
                return last if cuts and last.weights[0].gives == block.width else None
            if earlier:
                break  # a tower for text
        return None


def _layers_outside_blocks(holder: Node) -> list[Node]:
    """Its embeddings and its convolutions of images. Another tower's are for another input."""
    kinds = (nn.Conv2d, nn.Conv3d, nn.Embedding)
    found = (each for each in holder.weighted if isinstance(each.module, kinds) and not each.block)
    return [each for each in found if holder in each.upwards(each.tower)]


def _key(holder: Node, what: str) -> str:
    return re.sub(r"\W", "_", f"{holder.kind}_{len(list(holder.upwards()))}_{what}")


def _known_padding(holder: Node, node: Node) -> Padding | None:
    if family := holder.family:
        return Padding.of(holder.module, family.padding, marks=family.marks) if family.padding else None
    return holder.library.padding(holder, node)


def _grid_argument(block: Node, is_branch: bool) -> Argument | None:
    module, names = block.module, parameters(type(block.module))
    for height, width in _SIDES:
        if height in names and width in names:
            return Sides.of(module, height, width=Argument.of(module, width))
    if is_branch and block.family and block.family.output == "NHWC":
        return Shape.of(module, next(iter(names)))
    return next((Argument.of(module, name) for name in _GRID if name in names), None)
