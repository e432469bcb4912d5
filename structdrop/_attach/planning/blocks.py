"""Finds a model's blocks from its structure. docs/models.md gives the rules in words."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator

from torch import nn

from ..introspection import CONVOLUTIONS, has_forward, names_in_forward, runs_its_children
from ..nodes import Node
from .branches import find_branches
from .outputs import output_of

# Attributes that lead to predictions, and not to features.
HEAD = re.compile(r"(^|_)(heads?|classifier|predictor|pooler)$|^aux|logits$", re.IGNORECASE)
# Classes that repeat, but as parts of a block or as the steps between stages.
_PART = re.compile(
    r"(Attention|Attn|Mlp|MLP|FeedForward|FFN|Gate|SE|SE(Module|Layer)|Excit\w+|Head"
    r"|Embed(dings?)?|PosEnc|Stem|Merging|[Dd]own[Ss]ample\w*|[Uu]p[Ss]ample\w*)([123][dD])?$"
)
_ATTENDS = {"softmax", "scaled_dot_product_attention"}


def find_blocks(root: Node) -> list[Node]:
    """The modules that `after=None` means, in the model's order. Every block is marked as one."""
    blocks = list(_outermost(root, _BlockFinder(root).is_block))
    # A hand-written wrapper of attention may leave the add to the module around it.
    if all(is_transformer(n) and not (n.library.is_regular or n.family or _has_branches(n)) for n in blocks):
        blocks = (blocks and _stacks(root)) or blocks
    for inner in (each for block in blocks if block.is_whole for each in block.downwards):
        inner.family = None
    known = [node for node in root.downwards if node.family]
    for block in blocks + known:
        block.mark_as_block()
    if known:
        others = [b for b in blocks if not any(each.family for each in b.downwards) and is_transformer(b)]
        return sorted(known + others, key=lambda node: node.order)
    for found in (blocks, _outermost(root, _is_unit), _outermost(root, _ends_convolution)):
        if sites := [node for node in found if not gives_predictions(node)]:
            return sites
    stacks = _stacks(root)
    for stack in stacks:
        stack.mark_as_block()
    return stacks


def _stacks(root: Node) -> list[Node]:
    """Attention and feed-forward parts may take turns in one module, with no class for a block."""
    return list(_outermost(root, lambda n: n is not root and is_transformer(n) and _has_branches(n)))


def is_transformer(block: Node) -> bool:
    """Whether it is a block of attention, or of other layers that mix tokens between layer norms."""
    if block.family:
        return block.family.output != "NCHW"
    if not has_forward(block.module) or output_of(block).is_map:
        return False
    if block.map_axes - {1}:  # a convolutional block's "attention" may be a gate on its channels
        return block.heads is not None
    return _attends(block) or any(layer.is_norm and layer.channels_last for layer in block.weights)


def gives_predictions(node: Node) -> bool:
    """Whether it returns what the model's last layer makes, and that is not a backbone's features."""
    root = node.root
    if not root.weights or node.family or node.library.is_block(node.module):
        return False
    last = root.weighted[-1]
    if not isinstance(last.module, (nn.Linear, *CONVOLUTIONS)):
        return False
    if node is last:
        return True
    if node not in last.upwards():  # it may still run after that layer, as an activation does
        return node.is_in_a_sequential and node.parent in list(last.upwards()) and last.order < node.order
    # A last block that is narrower than the stem, or lacks the norms of its like, has been made into a head.
    alike = [each for each in root.downwards if type(each.module) is type(node.module)]
    lacks_norms = node.depth == len(node.weights) and any(each.depth < len(each.weights) for each in alike)
    return lacks_norms or root.weights[-1].gives < root.weights[0].gives


def is_like_a_head(node: Node) -> bool:
    """Whether it narrows its input and ends in no norm, so that it would be a head if it ended the model."""
    layers = node.weights
    return bool(layers) and not node.family and not layers[-1].is_norm and layers[-1].gives < layers[0].takes


class _BlockFinder:
    def __init__(self, root: Node) -> None:
        self._by_class: dict[type, list[Node]] = defaultdict(list)
        for node in root.downwards:
            self._by_class[type(node.module)].append(node)
        # A class that holds itself, as the levels of a U-Net may, is a scaffold for the blocks.
        self._scaffolds = {
            type(node.module)
            for node in root.downwards
            if node.parent and any(type(each.module) is type(node.module) for each in node.parent.upwards())
        }

    def is_block(self, node: Node) -> bool:
        if node.family or node.is_whole:
            return True
        is_users = not node.library.is_regular
        if not self._may_be_block(node, whatever_its_name=is_users) or self._is_stage(node):
            return False
        # A user's block may be named after one of its parts, as ResBlockSE is.
        return self._may_be_block(node) or "Block" in node.kind or _has_branches(node)

    def _may_be_block(self, node: Node, whatever_its_name: bool = False) -> bool:
        module = node.module
        if node.family:
            return True
        if node.parent is None or node.depth < 2 or node is node.tower:
            return False
        if type(module) is nn.Sequential or not has_forward(module) or node.kind.endswith("Stage"):
            return False
        if node.library.is_block(module):
            return True
        if type(module) in self._scaffolds or (_PART.search(node.kind) and not whatever_its_name):
            return False
        if node.library.is_regular and runs_its_children(node.parent.module):
            return True
        # Linear layers alone may work on (N, C), which has nowhere for a block to lie.
        # One wrapper may hold an attention here, and an MLP there.
        alike = self._by_class[type(module)]
        return len(alike) > 1 and (
            bool(node.map_axes) or any(n.batch_first is not None or _attends(n) for n in alike)
        )

    def _is_stage(self, node: Node) -> bool:
        """Whether it holds a list of blocks. A list of unlike steps, or of experts, does not count."""
        for inner in node.downwards:
            members = inner.children
            if not members or not runs_its_children(inner.module) or "expert" in inner.key:
                continue
            if node.library.is_block(node.module) and inner.key not in ("blocks", "layers"):
                continue
            if inner.key == "blocks" and any(map(self._may_be_block, inner.downwards)):
                return True
            if len({type(each.module) for each in members}) == 1 and all(map(self._is_member, members)):
                return True
        return False

    def _is_member(self, node: Node) -> bool:
        """Whether a list of such modules is a stage. A list of a hand-written attention's heads is not."""
        is_head = not node.library.is_regular and not node.map_axes and node.depth == len(node.weights)
        return self._may_be_block(node) and not (is_head and not node.family and not _has_branches(node))


def _outermost(node: Node, is_wanted: Callable[[Node], bool]) -> Iterator[Node]:
    if is_wanted(node):
        yield node
    else:
        for child in node.children:
            if not HEAD.search(child.key):
                yield from _outermost(child, is_wanted)


def _is_unit(node: Node) -> bool:
    """Whether it is one or two convolutions, with their norms and activations."""
    convolutions = [child for child in node.children if isinstance(child.module, CONVOLUTIONS)]
    if node.parent is None or not has_forward(node.module):
        return False
    return node.depth == len(convolutions) in (1, 2) and len(node.children) > len(convolutions)


def _ends_convolution(node: Node) -> bool:
    """Whether it is the activation of a convolution, in a plain list of layers such as VGG's."""
    if not (node.parent and node.is_in_a_sequential) or type(node.module).__module__ != nn.ReLU.__module__:
        return False
    earlier = (each for each in reversed(node.parent.weighted) if each.order < node.order and each.depth)
    return next((bool(each.map_axes) for each in earlier), False)


def _has_branches(node: Node) -> bool:
    return bool(find_branches(node).ends)


def _attends(node: Node) -> bool:
    return node.heads is not None or any(
        re.search("Attention|Attn", each.kind) or _ATTENDS & names_in_forward(type(each.module))
        for each in node.downwards
    )
