"""Keeps a layer that mixes positions out of models that keep them apart. A call tells what a plan cannot."""

from ..._core.layouts import TokenGrid
from ..._layers.modules import AttentionDropout, Layer, ProbDropBlock
from ..changes import Changes
from ..introspection import parameters
from ..nodes import Node
from ..runtime.arguments import Argument
from ..runtime.causality import CausalWatch, leak
from ..runtime.reading import OutputReader, no_evidence
from ..runtime.trial import on_sequences, try_on_noise
from .blocks import HEAD, is_transformer
from .maps import Maps
from .outputs import output_of

_MASKS = ("src_mask", "tgt_mask", "attn_mask", "attention_mask", "causal_mask", "perm_mask", "mask")
_MAPS = ("NCHW", "NHWC", "NCDHW")


class Leaks:
    """For one call of `attach`. Alike modules in one list share a watch."""

    def __init__(self, changes: Changes) -> None:
        self._changes = changes
        self._maps = Maps()
        self._watches: dict[tuple[type, Node | None], CausalWatch] = {}

    def check_maps(self, node: Node, layer: ProbDropBlock, reader: OutputReader | None) -> None:
        """For a layer whose layout is attach's choice. Without evidence, channels-last maps become tokens."""
        block = node.block or node
        if block.has_patches and not node.is_causal and (block.family or is_transformer(block)):
            if reader:
                reader.per_token = layer.causal is True
            return
        if layer.layout not in _MAPS and not (reader and reader.finds_layout):
            return
        verdicts = self._maps.verdicts(node)
        if not all(verdicts) and (layer.layout in _MAPS or (False in verdicts and not is_transformer(block))):
            raise ValueError(no_evidence(block))
        if reader:
            reader.map_axes = max(len(verdicts), 1) if all(verdicts) else 1
            has_tokens = reader.map_axes == 1 or is_transformer(block) or block.batch_first is not None
            reader.per_token = layer.causal is True or (has_tokens and layer.causal is None)

    def check(self, node: Node, layer: Layer, reader: OutputReader | None) -> None:
        """Raise if the layer would leak between tokens. Patches on a grid are read as a sequence instead."""
        if isinstance(layer, ProbDropBlock):
            can_yield = reader is not None and reader.on_grid and layer.layout is None
            leaks = layer.causal is False or isinstance(layer.layout, TokenGrid)
        else:
            can_yield, leaks = False, isinstance(layer, AttentionDropout)
        if not (leaks or can_yield) or output_of(node.block or node).kind in _MAPS:
            return
        is_in_a_head = not node.block and any(HEAD.search(each.key) for each in node.upwards())
        if node.is_causal and reader and isinstance(layer, ProbDropBlock) and is_in_a_head:
            reader.takes_only_pooled = True
            return
        watches = [None] if node.is_causal else [self._watch(each, leaks) for each in _mixers(node)]
        if None in watches and leaks:
            raise ValueError(f"{leak(layer, node)}, or leave that part out with exclude=")
        for watch in watches:
            if watch and leaks:
                watch.layers.append(layer)
            elif watch and reader:
                watch.grids.append((layer, reader))
            elif reader:
                reader.leave_the_grid()

    def _watch(self, node: Node, must_know: bool) -> CausalWatch | None:
        """The pre-hook that watches the module's calls. None if a trial already shows that it is causal."""
        module, names = node.module, parameters(type(node.module))
        if (watch := self._watches.get((type(module), node.parent))) is None:
            flags = [Argument.of(module, name) for name in ("is_causal", "tgt_is_causal")]
            # Looking at a mask of four axes waits for the GPU, and a library may give its blocks one for mere
            # padding. So there only the model's own mask is watched, which has four axes if the user says so.
            is_spread = node is not node.tower and "attention_mask" in names and node.library.is_regular
            masks = [name for name in _MASKS if name in names and not is_spread]
            masks += ["position_ids"] if masks and "position_ids" in names else []
            watch = CausalWatch([], [], flags, [Argument.of(module, name) for name in masks])
            if must_know and not (node.family or node.has_patches or (node is node.tower and node.blocks)):
                watch.channels = 1 if output_of(node).kind == "NCL" else -1
            if watch.channels and node.is_block and not node.library.is_regular:
                width = node.weights[0].takes
                shape = [12, width, 12] if watch.channels == 1 else [12, 12, width]
                verdicts = try_on_noise(module, [shape], watch.channels, on_sequences)
                if verdicts and not all(verdicts.values()):
                    return None
                watch.is_untried = verdicts is None
            self._watches[type(module), node.parent] = watch
        self._changes.add_hooks(module, watch)
        return watch


def _mixers(node: Node) -> list[Node]:
    """The modules whose calls show whether tokens near the site see later ones."""
    holders = list(node.upwards(node.tower))
    if block := node.block or next((each.blocks[0] for each in holders if each.blocks), None):
        return list(dict.fromkeys([block, node.tower] if node.tower.library.is_regular else [block]))
    flagged = [each for each in node.tower.weighted if each.batch_first is not None and each is not node]
    return holders + flagged
