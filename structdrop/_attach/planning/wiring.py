"""Prepares each site of a plan: a copy of the layer that suits it, and the hooks that will run that."""

import copy

from torch import nn

from ..._core.layouts import AttentionMap, TokenGrid, Tokens, check_layout
from ..._core.torch_internals import BatchNorm
from ..._layers.modules import AttentionDropout, BlockLayer, Layer, ProbDropBlock
from ..changes import Changes
from ..introspection import own_heads, runs_its_children
from ..libraries import all_libraries
from ..libraries.base import PATCHES, SEQUENCE
from ..nodes import Node
from ..runtime.hooks import replace
from ..runtime.reading import OutputReader, needs_padding
from ..runtime.site import OutputSite, Site, sites_on
from ..runtime.site_guard import SiteGuard
from ..table import Choice
from ..tail.forward import FusedForward, can_fuse
from .blocks import is_like_a_head
from .dropouts import Rate, find_dropouts, rate_of
from .leaks import Leaks
from .outputs import Output, layout_for, output_of, output_of_branch
from .selection import why_idle
from .sources import Sources


class Wiring:
    def __init__(self, root: Node, choices: list[Choice], is_stored: bool, is_named: bool) -> None:
        """The choices are those of a stored plan, or the modules that the user named, or else attach's."""
        self.changes = Changes()
        self.sites: list[tuple[str, Site, Layer, bool]] = []  # the arguments of `table.row_for`
        self.unreplaced: list[tuple[Node, str]] = []  # sites, with the dropout that they could not replace
        self._is_stored, self._is_default = is_stored, not (is_stored or is_named)
        self._sources, self._leaks = Sources(self.changes), Leaks(self.changes)
        for choice in choices:
            names = (choice.name, *root.library.other_names(root.module, choice.name))
            if (node := next(filter(None, map(root.by_name.get, names)), None)) is None:
                raise ValueError(f"the plan has a site {choice.name!r}, but {root} has no such module")
            (self._add_to_attention if choice.at == "attention" else self._add_to_output)(node, choice)
        placed = [(root.by_name[site.name], site, layer) for _, site, layer, _ in self.sites]
        self._replace_dropouts({node: site for node, site, _ in placed if site.at != "attention"})
        for library in all_libraries():
            library.guard(root, [(node, layer) for node, _, layer in placed], self.changes)

    def _add_to_output(self, named: Node, choice: Choice) -> None:
        if why := why_idle(named):
            raise ValueError(f"the plan has the site {named}, which {why}")
        node, is_branch = _end_of(named), choice.at == "branch" and named.parent is not None
        output = output_of_branch(named) if is_branch else output_of(node)
        layer, site = _copy(choice.layer, node), OutputSite(node.name, at=choice.at, mask=choice.mask)
        site.levels_up = len(list(node.upwards(named))) - 1
        if isinstance(layer, BlockLayer):
            site.chose_layout = layer.layout is None
            layer.layout = layout_for(node, output, layer.layout, is_branch)
            if layer.layout is not None or output.kind == PATCHES:
                check_layout(layer.layout or "NCHW", layer._spec(layer.layout).block)
        elif isinstance(layer, AttentionDropout):
            _fit_vector(layer, node, output, is_branch, self._is_stored)
        if _needs_reader(layer, output):
            self._connect(site, node, layer, output)
        if isinstance(layer, ProbDropBlock) and site.chose_layout:
            self._leaks.check_maps(node, layer, site.reader)
        self._leaks.check(node, layer, site.reader)
        site.is_checked = not is_branch
        site.path = self.changes.add_layer(node.module, layer)
        if isinstance(node.module, BatchNorm):
            # Here too, since a frozen BatchNorm may not hand the model's mode on to its children.
            above = (each.module for each in node.upwards() if each is not node)
            if (host := next((each for each in above if not runs_its_children(each)), None)) is not None:
                self.changes.add_layer(host, layer)
        self.sites.append((named.name, site, layer, choice.fuse and self._fuse(site, node, layer)))
        self._add(site, node, layer, choice, is_expected=not named.is_block and not choice.note)
        if self._is_default and not is_branch and node.parent and is_like_a_head(named):
            self._guard(node.root).like_heads.append(site)

    def _add_to_attention(self, node: Node, choice: Choice) -> None:
        if isinstance(choice.layer, AttentionDropout):
            raise ValueError(
                "AttentionDropout drops tokens, not attention probabilities; leave out attention=True"
            )
        if (site := node.library.attention_site(node)) is None:
            raise ValueError(f"{node} has no attention that attach can replace")
        layer = _copy(choice.layer, node)
        if isinstance(layer, BlockLayer):
            layer.layout, site.chose_layout = AttentionMap(), True
            check_layout(layer.layout, layer._spec(layer.layout).block)
        # In a decoder's block, an attention after the first has the encoder's tokens for keys.
        earlier = (each for each in (node.block or node).downwards if each.order < node.order)
        is_own = not any(each.library.attention_site(each) for each in earlier)
        site.reads_padding, site.mask = site.reads_padding and is_own and choice.mask != "none", choice.mask
        site.replaced = ("the attention's dropout",)
        if site.model_flag:
            site.flag = self._sources.flag(node, site.model_flag)
        self._leaks.check(node, layer, None)
        if dropout := node.find(site.dropout):
            self._claim(dropout, False)
            helper = OutputSite(dropout.name, at="probabilities")
            helper.path = self.changes.add_layer(dropout.module, layer)
            if site.reads_padding and needs_padding(layer):
                self._connect(helper, dropout, layer, Output())
            site.path = f"{site.dropout}.{helper.path}"
            self.changes.add(helper.put_on, dropout.module)
            self._turn_off(rate_of(dropout.module))
        else:
            site.path = self.changes.add_layer(node.module, layer)
        self.sites.append((node.name, site, layer, True))
        self._add(site, node, layer, choice, is_expected=is_own and not dropout)

    def _fuse(self, site: OutputSite, node: Node, layer: Layer) -> bool:
        """Fuse the site with the last add and ReLU of a block around it, if it can be. A block takes one."""
        for holder in node.upwards():
            block, path = holder.module, node.path_from(holder)
            can_be = "forward" not in vars(block) and can_fuse(block, path, layer)
            if can_be and self.changes.claim(block, "forward"):
                self.changes.add(FusedForward(block, site, path).put_on, block)
                return True
        return False

    def _replace_dropouts(self, sites: dict[Node, Site]) -> None:
        """Turn off the model's own dropout where a layer takes its place, and note what stays."""
        found = find_dropouts({node: site.at == "branch" for node, site in sites.items()})
        # Sites may share a rate, which stays if one of them is to keep it.
        kept = {drop.rate for node, site in sites.items() if not site.replace for drop in found[node]}
        for node, site in sites.items():
            rates = {drop.label: drop.rate for drop in found[node] if drop.rate and drop.rate not in kept}
            staying = {drop.label: drop.is_elementwise for drop in found[node] if drop.label not in rates}
            site.replaced, site.staying = tuple(rates), tuple(staying)
            self.unreplaced += [(node, label) for label in staying if staying[label] and site.replace][:1]
            for rate in rates.values():
                self._turn_off(rate)

    def _turn_off(self, rate: Rate) -> None:
        if self.changes.claim(*rate):
            self.changes.add(replace, *rate, 0.0)
            if isinstance(rate.module, Layer):
                self.changes.add(replace, rate.module, "_live_p", {})

    def _add(self, site: Site, node: Node, layer: Layer, choice: Choice, is_expected: bool) -> None:
        self._claim(node, site.at == "attention")
        site.fuse, site.note, site.replace = choice.fuse, choice.note, choice.replace
        self.changes.add(site.put_on, node.module)
        if node.parent:
            self._guard(node.parent.tower).sites.append((node.path_from(node.parent.tower), site))
            near = self._guard(node.parent.block or node.root)
            near.expected += [site] if is_expected else []

    def _claim(self, node: Node, in_attention: bool) -> None:
        there = any((site.at == "attention") == in_attention for site in sites_on(node.module))
        if there or not self.changes.claim(node.module, ("site", in_attention)):
            where = repr(node.name) if node.name else "the model"
            raise ValueError(
                f"a layer is already attached, at {where}; call detach(model), or name other sites"
            )

    def _guard(self, node: Node) -> SiteGuard:
        guard = self.changes.shared((node, SiteGuard), SiteGuard([], [], [], is_new=True))
        if self.changes.claim(node.module, guard):
            self.changes.add(guard.put_on, node.module)
        return guard

    def _connect(self, site: OutputSite, node: Node, layer: Layer, output: Output) -> None:
        """Give the site what its layer needs on each call: a way to read its output, a grid and padding."""
        layout, is_branch, block = getattr(layer, "layout", None), site.at == "branch", node.block
        reader = site.reader = OutputReader(node.name, heads=output.heads, channels_last=layout != "NCL")
        if isinstance(layer, BlockLayer) and layout is None:
            if output.widths is not None:
                reader.finds_layout, reader.convolves = True, bool((block or node).map_axes)
                reader.widths, reader.channels_last = output.widths, output.channels_last
            if output.knows_batch and getattr(layer, "causal", None) is not True:
                site.grid = self._sources.grid(node, is_branch)
            reader.finds_layout |= output.kind == PATCHES and site.grid is None
            reader.spared = node.tower.class_tokens if site.grid is None else 0
        reader.on_grid = site.grid is not None or isinstance(layout, TokenGrid)
        # Unless a call shows a grid or signals, a layer without a layout of its own gets tokens.
        may_be_signals = reader.channels_last is not True or 1 in (block or node.parent or node).map_axes
        only_tokens = layout is None and not reader.on_grid and not may_be_signals
        if needs_padding(layer, Tokens() if only_tokens else None):
            site.padding = self._sources.padding(node, is_branch, reader.on_grid, site.mask)
        if isinstance(layout, AttentionMap):
            return
        may_get_probabilities = isinstance(node.module, nn.Dropout) and not is_branch
        if may_get_probabilities and isinstance(layer, BlockLayer) and node.parent:
            reader.attention_heads = own_heads(node.parent.module)
        mixes_tokens = needs_padding(layer, Tokens())
        # A layout that the user gave describes the output as it is, unless more is known.
        if is_branch and not (output.knows_batch or mixes_tokens):  # at worst, blocks lie across samples
            reader.batch_first = node.batch_first is not False
        elif output.kind == SEQUENCE or is_branch or (layout is None and output.knows_batch):
            reader.batch_first = output.batch_first is not False
        elif reader.finds_layout and mixes_tokens:
            reader.batch_first = None
        # Two axes are a sequence without a batch in torch.nn, and all of a batch's tokens on a branch.
        # Elsewhere they are one pooled token for each sample, which AttentionDropout must not drop.
        is_beside_blocks = reader.finds_layout and node.nearest_block is not block  # in a library's model
        if output.kind == SEQUENCE and output.batch_first is not None:
            reader.missing_axis = 0
        elif not mixes_tokens and (reader.finds_layout or isinstance(layout, Tokens)):
            reader.missing_axis = 0 if is_branch or not site.chose_layout else 1
        elif isinstance(layer, BlockLayer) and (output.kind == SEQUENCE or is_beside_blocks):
            reader.missing_axis = 1


def _end_of(node: Node) -> Node:
    """The module to hook: of a Sequential its last, since checkpointing may never call the whole."""
    members = list(node.module.children())
    if type(node.module).forward is not nn.Sequential.forward or not node.children:
        return node
    is_shared = any(node.root.uses[member] > 1 for member in members)
    return node if is_shared or node.children[-1].module is not members[-1] else _end_of(node.children[-1])


def _copy(layer: Layer, node: Node) -> Layer:
    # A BatchNorm in eval mode may only be frozen.
    holder = node.parent if node.parent and isinstance(node.module, BatchNorm) else node
    layer = copy.deepcopy(layer).train(holder.module.training)
    layer._settle_beside(each.module for each in node.upwards())
    return layer


def _needs_reader(layer: Layer, output: Output) -> bool:
    """Whether the layer needs a layout, padding or a grid on each call. Dropout and maps need none."""
    if not isinstance(layer, BlockLayer):
        return isinstance(layer, AttentionDropout)
    if layer.layout is None:
        return output.kind == PATCHES or output.widths is not None
    return needs_padding(layer) if layer.layout == "NCL" else not isinstance(layer.layout, str)


def _fit_vector(layer: AttentionDropout, node: Node, output: Output, is_branch: bool, stored: bool) -> None:
    """A `stored` plan's vector must fit its site as it is. A layer that is passed alone gets new ones."""
    block, as_wide = node.block, node.block if is_branch else node
    probabilities = block and block.family and node is block.find(block.family.probabilities)
    if output.is_map or probabilities:
        returns = "attention probabilities" if probabilities else output.kind
        raise ValueError(
            f"AttentionDropout drops tokens of (N, T, C), but {node} returns {returns}; use a block layer"
        )
    width = (as_wide and as_wide.is_block and as_wide.width) or layer.hidden_size
    if stored and width != layer.hidden_size:
        raise ValueError(f"the plan has hidden_size={layer.hidden_size} at {node}, which is {width} wide")
    if width != layer.hidden_size or layer.weight.is_meta:
        layer._new_vector(width)
    # Quantized weights, in integers or 8-bit floats, say nothing of the activations' dtype.
    weights = (weight for holder in node.upwards() for weight in holder.module.parameters())
    like = next((weight for weight in weights if weight.is_floating_point() and weight.itemsize > 1), None)
    if like is not None:
        layer.to(like)
    if not (layer.weight.is_meta or layer.weight.isfinite().all()):
        raise ValueError(f"the vector for {node} is not finite in {layer.weight.dtype}")
