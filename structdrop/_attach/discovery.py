"""Finds a model's blocks from its structure. docs/models.md gives the rules in words."""

import re
from collections import Counter
from collections.abc import Callable, Iterator

from torch import nn

from . import anatomy
from .families import WHOLE_BLOCKS, is_among
from .libraries import is_checkpointing_layer, is_whole_model, libraries
from .places import Place

# Attributes that lead to predictions, and not to features.
_HEAD = re.compile(r"(^|_)(heads?|classifier|predictor|pooler)$|^aux|logits$", re.IGNORECASE)
# Classes that repeat, but as parts of a block or as the steps between stages.
_PART = re.compile(
    r"(Attention|Attn|Mlp|MLP|FeedForward|FFN|Gate|SE|SE(Module|Layer)|Excit\w+|Head"
    r"|Embed(dings?)?|PosEnc|Stem|Merging|[Dd]own[Ss]ample\w*|[Uu]p[Ss]ample\w*)([123][dD])?$"
)


def find_blocks(root: Place) -> list[Place]:
    """The sites that `after=None` means, in the model's order. Every block is marked as one."""
    finder = _BlockFinder(root)
    blocks = list(finder.outermost(root))
    for block in blocks:
        if is_among(block.module, WHOLE_BLOCKS):
            for inner in block.downwards():
                inner.family, inner.is_block = None, False
        block.is_block = True
    if known := [place for place in root.downwards() if place.family]:
        return known
    for found in (blocks, list(_outermost(root, _is_unit)), list(_outermost(root, _ends_convolution))):
        if sites := [place for place in found if not gives_predictions(place)]:
            return sites
    return []


def repeated_classes(root: Place) -> list[tuple[str, int]]:
    """With their counts. Those that are made of other modules come first, as the likelier blocks."""
    places = [place for place in root.downwards() if anatomy.has_forward(place.module)]
    composite = {place.kind for place in places if place.children}
    counts = Counter(place.kind for place in places).most_common()
    return sorted(((kind, n) for kind, n in counts if n > 1), key=lambda row: row[0] not in composite)


def gives_predictions(place: Place) -> bool:
    """Whether it returns what the model's last layer makes, and that is not a backbone's features."""
    *_, root = place.upwards()
    layers = [each for each in root.downwards() if anatomy.weights_of(each.module)]
    if not layers or root.weights[-1].is_norm or place.family or is_checkpointing_layer(place.module):
        return False
    last = layers[-1]
    if not isinstance(last.module, (nn.Linear, *anatomy.CONVOLUTIONS)):
        return False
    if place is last:
        return True
    if place not in last.upwards():  # it may still run after that layer, as an activation does
        in_turn = place.parent and isinstance(place.parent.module, nn.Sequential)
        return bool(in_turn and place.parent and last in place.before(place.parent))
    # A last block that is narrower than the stem, or lacks the norms of its like, has been made into a head.
    alike = [each for each in root.downwards() if type(each.module) is type(place.module)]
    lacks_norms = not _has_norm(place) and any(_has_norm(each) for each in alike)
    return lacks_norms or root.weights[-1].gives < root.weights[0].gives


class _BlockFinder:
    def __init__(self, root: Place) -> None:
        places = list(root.downwards())
        self._counts = Counter(type(place.module) for place in places)
        # A class that holds itself, as the levels of a U-Net may, is a scaffold for the blocks.
        self._scaffolds = {
            type(place.module)
            for place in places
            if place.parent
            and any(type(each.module) is type(place.module) for each in place.parent.upwards())
        }

    def outermost(self, root: Place) -> Iterator[Place]:
        return _outermost(root, self._is_block)

    def _is_block(self, place: Place) -> bool:
        if place.family or is_among(place.module, WHOLE_BLOCKS):
            return True
        return self._may_be_block(place) and not self._is_stage(place)

    def _may_be_block(self, place: Place) -> bool:
        module = place.module
        if place.family:
            return True
        if place.parent is None or _depth(place) < 2 or is_whole_model(module):
            return False
        if type(module) is nn.Sequential or not anatomy.has_forward(module) or place.kind.endswith("Stage"):
            return False
        if is_checkpointing_layer(module):
            return True
        if type(module) in self._scaffolds or _PART.search(place.kind):
            return False
        listed = anatomy.runs_its_children(place.parent.module)
        if listed and libraries(module):
            return True
        # Linear layers alone may work on (N, C), which has nowhere for a block to lie.
        on_maps = any(layer.map_axes for layer in place.weights)
        return self._counts[type(module)] > 1 and (on_maps or _mixes_tokens(module))

    def _is_stage(self, place: Place) -> bool:
        """A stage holds a list of blocks, where a block may hold a list of unlike steps, or of experts."""
        for inner in place.downwards():
            members = inner.children
            if not anatomy.runs_its_children(inner.module) or not members or "expert" in inner.key:
                continue
            if is_checkpointing_layer(place.module) and inner.key not in ("blocks", "layers"):
                continue
            if inner.key == "blocks" and any(self._may_be_block(each) for each in inner.downwards()):
                return True
            alike = len({type(each.module) for each in members}) == 1
            if alike and all(self._may_be_block(each) for each in members):
                return True
        return False


def _outermost(place: Place, is_wanted: Callable[[Place], bool]) -> Iterator[Place]:
    if is_wanted(place):
        yield place
    elif not _HEAD.search(place.key):
        for child in place.children:
            if not _HEAD.search(child.key):
                yield from _outermost(child, is_wanted)


def _is_unit(place: Place) -> bool:
    """One or two convolutions, with their norms and activations."""
    convolutions = [child for child in place.children if isinstance(child.module, anatomy.CONVOLUTIONS)]
    if place.parent is None or not anatomy.has_forward(place.module):
        return False
    return _depth(place) == len(convolutions) in (1, 2) and len(place.children) > len(convolutions)


def _ends_convolution(place: Place) -> bool:
    """The activation of a convolution, in a plain list of layers such as VGG's."""
    if place.parent is None or not isinstance(place.parent.module, nn.Sequential):
        return False
    if type(place.module).__module__ != nn.ReLU.__module__:
        return False
    earlier = [layer for each in place.before(place.parent) for layer in each.weights if not layer.is_norm]
    return bool(earlier) and earlier[-1].map_axes > 0


def _depth(place: Place) -> int:
    return sum(not layer.is_norm for layer in place.weights)


def _has_norm(place: Place) -> bool:
    return any(layer.is_norm for layer in place.weights)


def _mixes_tokens(module: nn.Module) -> bool:
    named = any(re.search("Attention|Attn", type(part).__name__) for part in anatomy.parts(module))
    return named or anatomy.heads(module) is not None or anatomy.batch_first(module) is not None
