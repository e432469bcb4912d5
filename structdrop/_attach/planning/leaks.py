"""Keeps a layer that looks at later tokens out of causal models. What cannot be told now, a call tells."""

import torch

from ..._core.layouts import TokenGrid
from ..._layers.modules import AttentionDropout, Layer, ProbDropBlock
from ..anatomy import parameters
from ..changes import Changes
from ..nodes import Node
from ..runtime.arguments import Argument
from ..runtime.causality import CausalWatch, behaves_causally, leak
from ..runtime.reading import Reading
from .causal_maps import is_causal_on_maps
from .outputs import output_of

_MASKS = ("src_mask", "tgt_mask", "attn_mask", "attention_mask", "causal_mask", "mask")


class Leaks:
    """For one call of `attach`. Alike modules in one list share a watch."""

    def __init__(self, changes: Changes) -> None:
        self._changes = changes
        self._watches: dict[tuple[type, Node | None], CausalWatch] = {}
        self._watched: set[Node] = set()
        self._says: dict[Node, bool | None] = {}
        self._tried_on_maps: set[tuple[type, Node | None]] = set()

    def check(self, node: Node, layer: Layer, reading: Reading | None) -> None:
        """Raise if the layer would leak at this site. Patches on a grid are read as a sequence instead."""
        if isinstance(layer, ProbDropBlock):
            self._check_map(node)
            can_yield = reading is not None and reading.on_grid and layer.layout is None
            leaks = layer.causal is False or isinstance(layer.layout, TokenGrid)
        else:
            can_yield, leaks = False, isinstance(layer, AttentionDropout)
        if not (leaks or can_yield) or output_of(node.block or node).kind in ("NCHW", "NHWC", "NCDHW"):
            return
        watches = [self._watch(each, leaks) for each in _mixers(node)]
        if self._says_it_is_causal(node) or None in watches:
            if leaks:
                raise ValueError(f"{leak(layer, node)}, or leave that part out with exclude=")
            assert reading is not None
            return reading.leave_the_grid()
        for watch in filter(None, watches):
            if leaks:
                watch.layers.append(layer)
            elif reading:
                watch.grids.append((layer, reading))

    def _check_map(self, node: Node) -> None:
        """On a map, ProbDropBlock looks at the whole plane."""
        kind, mixer = output_of(node.block or node).kind, node.block or node.tower
        takes_maps = mixer.is_block and any(not first.channels_last for first in mixer.weights[:1])
        if kind not in ("NCHW", "NCDHW") and not (kind is None and takes_maps):
            return
        if (alike := (type(mixer.module), mixer.parent)) not in self._tried_on_maps:
            self._tried_on_maps.add(alike)
            if is_causal_on_maps(mixer):
                raise ValueError(
                    f"on a map ProbDropBlock looks at the whole plane, so it would leak later positions to "
                    f"earlier ones in {mixer}, which is causal; use DropBlock, BatchDropBlock or Dropout, or "
                    "leave that part out with exclude="
                )

    def _says_it_is_causal(self, node: Node) -> bool:
        """Whether flags call it causal. The nearest decide, so that an encoder beside a decoder is served."""
        said = (self._within(holder) for holder in node.upwards())
        return node.tower.library.is_causal(node.tower) or next(
            (each for each in said if each is not None), False
        )

    def _within(self, node: Node) -> bool | None:
        if node not in self._says:
            said = [node.library.is_causal(node), *map(self._within, node.children)]
            self._says[node] = any(said) if any(each is not None for each in said) else None
        return self._says[node]

    def _watch(self, node: Node, must_know: bool) -> CausalWatch | None:
        """The pre-hook that watches the module's calls. None if a trial already shows that it is causal."""
        module, names = node.module, parameters(type(node.module))
        if (watch := self._watches.get((type(module), node.parent))) is None:
            flags = [Argument.of(module, name) for name in ("is_causal", "tgt_is_causal")]
            # Looking at a mask of four axes waits for the GPU, and a library may give its blocks one for mere
            # padding. So there only the model's own mask is watched, which has four axes if the user says so.
            is_spread = node is not node.tower and "attention_mask" in names and node.library.is_regular
            masks = [Argument.of(module, name) for name in _MASKS if name in names and not is_spread]
            watch = CausalWatch([], [], flags, masks)
            if (
                not node.family
                and not node.library.is_for_images
                and not (node is node.tower and node.blocks)
            ):
                watch.token_axes = (
                    (2,) if output_of(node).kind == "NCL" else (int(node.batch_first is not False),)
                )
            if watch.token_axes and not node.library.is_regular:
                if verdict := _try(node, watch.token_axes):
                    return None
                watch.is_untried = must_know and verdict is None and node.is_block
            self._watches[type(module), node.parent] = watch
        if node not in self._watched:
            self._watched.add(node)
            self._changes.add_hooks(module, watch)
        return watch


def _mixers(node: Node) -> list[Node]:
    """The modules whose calls show whether tokens near the site see later ones."""
    if block := node.block or next(
        (each.blocks[0] for each in node.upwards(node.tower) if each.blocks), None
    ):
        return list(dict.fromkeys([block, node.tower] if node.tower.library.is_regular else [block]))
    holders = list(node.upwards(node.tower))
    return holders + [
        each for each in holders[-1].weighted if each.batch_first is not None and each is not node
    ]


def _try(node: Node, axes: tuple[int, ...]) -> bool | None:
    """Whether the module is causal on random tokens. None if that does not tell."""
    weight = next(node.module.parameters(), None)
    if weight is None or weight.is_meta or not node.weights:
        return None
    shape = [2, node.weights[0].takes]
    shape.insert(axes[0], 12)
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu").to(weight)
    return behaves_causally(node.module, (x,), {}, axes)
