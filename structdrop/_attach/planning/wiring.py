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
from ..table import FROM_A_PLAN, Choice
from ..tail.fusing import Fusing
from .blocks import is_like_a_head
from .dropouts import Rate, find_dropouts, rate_of
from .leaks import Leaks
from .outputs import Output, layout_for, output_of, output_of_branch
from .selection import why_idle
from .sources import Sources


class Wiring:
    def __init__(self, root: Node, choices: list[Choice], are_default: bool) -> None:
        """`are_default` says that attach picked the modules, and not the user."""
        self.changes = Changes()
        self.sites: list[tuple[str, Site, Layer, bool]] = []  # the arguments of `table.row_for`
        self.unreplaced: list[tuple[Node, str]] = []  # sites, with the dropout that they could not replace
        self._sources, self._leaks = Sources(self.changes), Leaks(self.changes)
        self._fusing = Fusing(self.changes)
        self._guards: dict[Node, SiteGuard] = {}
        self._taken: set[tuple[nn.Module, bool]] = set()
        self._layers: dict[Node, Layer] = {}
        self._outputs: dict[Node, Site] = {}
        for choice in choices:
            names = (choice.name, *root.library.other_names(root.module, choice.name))
            if (node := next(filter(None, map(root.by_name.get, names)), None)) is None:
                raise ValueError(f"the plan has a site {choice.name!r}, but {root} has no such module")
            if choice.at == "attention":
                self._add_to_attention(node, choice._replace(name=node.name))
            else:
                self._add_to_output(node, choice._replace(name=node.name), are_default)
        self._replace_dropouts()
        for library in all_libraries():
            library.guard(root, self._layers, self.changes)

    def _add_to_output(self, named: Node, choice: Choice, is_default: bool) -> None:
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
            _fit_vector(layer, node, output, node.block if is_branch else node)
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
                self.changes.add_child(host, layer)
        fuses = choice.fuse and self._fusing.add(node, site, layer)
        self._add(site, node, layer, choice, fuses, is_expected=not named.is_block and not choice.note)
        self._outputs[node] = site
        if is_default and not is_branch and node.parent and is_like_a_head(named):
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
            helper = OutputSite(
                dropout.name, self.changes.add_layer(dropout.module, layer), at="probabilities"
            )
            if site.reads_padding and needs_padding(layer):
                self._connect(helper, dropout, layer, Output())
            site.path = f"{site.dropout}.{helper.path}"
            self.changes.add(helper.put_on, dropout.module)
            self._turn_off(rate_of(dropout.module))
        else:
            site.path = self.changes.add_layer(node.module, layer)
        self._add(site, node, layer, choice, True, is_expected=is_own and not dropout)

    def _replace_dropouts(self) -> None:
        """Turn off the model's own dropout where a layer takes its place, and note what stays."""
        found = find_dropouts({node: site.at == "branch" for node, site in self._outputs.items()})
        # Sites may share a rate, which stays if one of them is to keep it.
        kept = {
            r for n, site in self._outputs.items() if not site.replace for r in found[n].replaceable.values()
        }
        rates = set()
        for node, site in self._outputs.items():
            replaceable, fixed, others = found[node]
            site.replaced = tuple(name for name, rate in replaceable.items() if rate not in kept)
            left = [*fixed, *(name for name in replaceable if name not in site.replaced)]
            site.staying = tuple(dict.fromkeys(left + others))
            rates |= {replaceable[name] for name in site.replaced}
            if left and site.replace:
                self.unreplaced.append((node, left[0]))
        for rate in rates:
            self._turn_off(rate)

    def _turn_off(self, rate: Rate) -> None:
        self.changes.add(replace, *rate, 0.0)
        if isinstance(rate.module, Layer):
            self.changes.add(replace, rate.module, "_live_p", {})

    def _add(
        self, site: Site, node: Node, layer: Layer, choice: Choice, fuses: bool, is_expected: bool
    ) -> None:
        self._claim(node, site.at == "attention")
        site.fuse, site.note, site.replace = choice.fuse, choice.note, choice.replace
        self.changes.add(site.put_on, node.module)
        self.sites.append((choice.name, site, layer, fuses))
        self._layers.setdefault(node, layer)
        if node.parent:
            self._guard(node.parent.tower).sites.append((node.path_from(node.parent.tower), site))
            near = self._guard(node.parent.block or node.root)
            near.expected += [site] if is_expected else []

    def _claim(self, node: Node, in_attention: bool) -> None:
        there = any((site.at == "attention") == in_attention for site in sites_on(node.module))
        if there or (node.module, in_attention) in self._taken:
            where = repr(node.name) if node.name else "the model"
            raise ValueError(
                f"a layer is already attached, at {where}; call detach(model), or name other sites"
            )
        self._taken.add((node.module, in_attention))

    def _guard(self, node: Node) -> SiteGuard:
        if node not in self._guards:
            self._guards[node] = SiteGuard([], [], [], is_new=True)
            self.changes.add(self._guards[node].put_on, node.module)
        return self._guards[node]

    def _connect(self, site: OutputSite, node: Node, layer: Layer, output: Output) -> None:
        """Give the site what its layer needs on each call: a way to read its output, a grid and padding."""
        layout, is_branch, block = getattr(layer, "layout", None), site.at == "branch", node.block
        reader = site.reader = OutputReader(node.name, heads=output.heads, channels_last=layout != "NCL")
        if isinstance(layer, BlockLayer) and layout is None:
            if output.widths is not None:
                reader.finds_layout, reader.convolves = True, bool((block or node).map_axes)
                reader.widths, reader.channels_last = output.widths, output.channels_last
            self._find_grid(site, reader, node, output, getattr(layer, "causal", None) is True)
        reader.on_grid = site.grid is not None or isinstance(layout, TokenGrid)
        # Unless a call shows a grid or signals, a layer without a layout of its own gets tokens.
        may_be_signals = reader.channels_last is not True or 1 in (block or node.parent or node).map_axes
        only_tokens = layout is None and not reader.on_grid and not may_be_signals
        if needs_padding(layer, Tokens() if only_tokens else None):
            self._find_padding(site, reader, node, output)
        if isinstance(layout, AttentionMap):
            return
        if (
            isinstance(layer, BlockLayer)
            and isinstance(node.module, nn.Dropout)
            and node.parent
            and not is_branch
        ):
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
        if output.kind == SEQUENCE and output.batch_first is not None:
            reader.missing_axis = 0
        elif not mixes_tokens and (reader.finds_layout or isinstance(layout, Tokens)):
            reader.missing_axis = 0 if is_branch or not site.chose_layout else 1
        elif output.kind == SEQUENCE and not isinstance(layer, AttentionDropout):
            reader.missing_axis = 1

    def _find_padding(self, site: OutputSite, reader: OutputReader, node: Node, output: Output) -> None:
        site.padding = self._sources.padding(node, site.at == "branch", reader.on_grid, site.mask)
        near = node.nearest_block
        if site.padding is None and site.mask is None and output.kind == SEQUENCE and near and near.family:
            raise ValueError(f"the padding mask of {node} is passed further up; attach to the whole model")

    def _find_grid(
        self, site: OutputSite, reader: OutputReader, node: Node, output: Output, causal: bool
    ) -> None:
        tower, block = node.tower, node.block or node
        drops_patches = any(each.library.drops_patches(each.module) for each in node.upwards(tower))
        if block.has_patches and block.width and output.knows_batch and not (drops_patches or causal):
            site.grid = self._sources.grid(node, site.at == "branch")
        reader.finds_layout |= output.kind == PATCHES and site.grid is None
        reader.spared = tower.class_tokens if site.grid is None else 0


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


def _fit_vector(layer: AttentionDropout, node: Node, output: Output, as_wide: Node | None) -> None:
    block = node.block
    probabilities = block and block.family and node is block.find(block.family.probabilities)
    if output.is_map or probabilities:
        returns = "attention probabilities" if probabilities else output.kind
        raise ValueError(
            f"AttentionDropout drops tokens of (N, T, C), but {node} returns {returns}; use a block layer"
        )
    width = (as_wide and as_wide.is_block and as_wide.width) or layer.hidden_size
    if vars(layer).pop(FROM_A_PLAN, False) and width != layer.hidden_size:
        raise ValueError(f"the plan has hidden_size={layer.hidden_size} at {node}, which is {width} wide")
    if width != layer.hidden_size or layer.weight.is_meta:
        layer._new_vector(width)
    # Quantized weights, in integers or 8-bit floats, say nothing of the activations' dtype.
    weights = (weight for holder in node.upwards() for weight in holder.module.parameters())
    like = next((weight for weight in weights if weight.is_floating_point() and weight.itemsize > 1), None)
    if like is not None:
        layer.to(like)
