"""Turns the arguments of `attach` into a list of sites."""

import copy
import warnings
from collections.abc import Iterator
from typing import NamedTuple

from ..._core.layouts import TokenGrid, Tokens
from ..._layers.modules import AttentionDropout, Layer
from ..._layers.rates import users_rate
from ..libraries.base import SEQUENCE
from ..nodes import Node
from ..runtime.reading import needs_padding
from ..table import Choice
from .blocks import is_transformer
from .branches import Branches, find_branches
from .outputs import layout_for, output_of, output_of_branch
from .selection import Selectors, list_repeated, select


class Options(NamedTuple):
    """The keywords of `attach`, with their defaults."""

    after: Selectors | None = None
    where: str | None = None
    exclude: Selectors = ()
    attention: bool = False
    fuse: bool = True
    replace: bool = True
    by_depth: bool = False


def choose(root: Node, blocks: list[Node], layer: Layer, options: Options) -> list[Choice]:
    """The sites, with those in attention last. `blocks` are what `find_blocks` found."""
    after, where, exclude, attention, fuse, replace, by_depth = options
    named = blocks if after is None else select(root, after, "after")
    if not named and after is None:
        raise ValueError(
            f"no site found: {root} has no block that attach knows; "
            "pass after=, with the class or the names of its blocks" + list_repeated(root)
        )
    if not named and not attention:
        raise ValueError("no site found: after= is empty; name a module in it, or pass attention=True")
    excluded = {each.module for node in select(root, exclude, "exclude") for each in node.downwards}
    kept = [node for node in named if node.module not in excluded]
    # AttentionDropout's sites are in stored state_dicts.
    is_free = where is None and after is None and not isinstance(layer, AttentionDropout)
    found = []
    for node in kept:
        on_branches = where == "branch" or (is_free and node.depth > 0)
        found += _on_branches(node, layer, is_free) if on_branches else [(node, "output", "")]
    if attention and (kept or not named):
        in_blocks = any(node.block or node.blocks for node in kept) or not root.blocks
        served = list(_attentions(kept if kept and in_blocks else [root], excluded))
        if kept and not in_blocks and needs_padding(layer, Tokens()) and any(n.is_causal for n in served):
            warnings.warn(
                "causal attention keeps its own dropout, since this layer would leak there", stacklevel=4
            )
            served = [node for node in served if not node.is_causal]
        found += [(node, "attention", "") for node in served]
    sites: dict[tuple[object, bool], tuple[Node, str, str]] = {}
    for node, at, note in found:
        if node.module not in excluded:  # a module that the model holds twice is one site
            sites.setdefault((node.module, at == "attention"), (node, at, note))
    if not (nodes := [node for node, _, _ in sites.values()]):
        raise ValueError("no site found: exclude= leaves out every one")
    _check_hidden_size(layer, nodes)
    shares = _shares_by_depth(nodes, kept) if by_depth else {}
    return [
        Choice(node.name, at, _adapted(layer, node, shares.get(node)), fuse, note=note, replace=replace)
        for node, at, note in sites.values()
    ]


def _on_branches(block: Node, layer: Layer, is_free: bool) -> list[tuple[Node, str, str]]:
    """Each site, with what it is at and its note."""
    ends, doubt = Branches({}) if block.is_whole else find_branches(block)
    outputs, layout = [output_of_branch(node) for node in ends], getattr(layer, "layout", None)
    needs_the_batch = isinstance(layout, TokenGrid) or needs_padding(layer, Tokens())
    has_none = not ends and not doubt  # and so no residual stream either
    if not ends:
        doubt = doubt or "no branch was found"
    elif needs_the_batch and not all(output.knows_batch for output in outputs):
        doubt = "its branches may have the batch second"
    elif is_free and isinstance(layout, str) and any(output.kind != layout for output in outputs):
        layout_for(block, output_of(block), layout, False)  # which raises if it misreads the block too
        doubt = "its branches may not have the layer's layout"
    else:
        note = doubt and f"the block may lack a site, since {doubt}"
        return [(end, "branch", note if always else "not every call runs it") for end, always in ends.items()]
    if not has_none and is_transformer(block):
        raise ValueError(
            f"attach cannot put the layer on the branches of {block}, since {doubt}; name the last module of "
            'each branch in after=, leave the block out with exclude=, or pass where="block"'
        )
    is_usual = is_free and has_none and not is_transformer(block)
    return [(block, "output", "" if is_usual else f"on the block's output, since {doubt}")]


def _attentions(sites: list[Node], excluded: set[object]) -> Iterator[Node]:
    """The attention modules of each block that has a site. With no such block, those inside the sites."""
    blocks = [block for site in sites for block in ([site.block] if site.block else site.blocks)]
    served = {
        block: [node for node in block.downwards if node.library.attention_site(node)]
        for block in blocks or sites
        if block.module not in excluded
    }
    for block, nodes in served.items():
        # A convolutional stem has no attention to miss.
        attends = block.family.output == SEQUENCE if block.family else block.heads is not None
        if not nodes and (attends or not any(served.values())):
            raise ValueError(
                f"attention=True found no attention that it can replace in {block}; "
                "leave it out, or see docs/models.md for the attentions that it serves"
            )
        yield from nodes


def _shares_by_depth(sites: list[Node], named: list[Node]) -> dict[Node, float]:
    """`i / n` for each site in the i-th of the `n` blocks with sites. A site in no block counts as one."""
    blocks = {site: site.block or next((n for n in site.upwards() if n in named), site) for site in sites}
    in_order = sorted(set(blocks.values()), key=lambda block: block.order)
    return {site: (in_order.index(block) + 1) / len(in_order) for site, block in blocks.items()}


def _adapted(layer: Layer, node: Node, share: float | None) -> Layer:
    """The layer with that share of its rate, and sparing the model's class tokens."""
    layer = copy.deepcopy(layer)
    if share is not None:
        layer.p = users_rate(layer) * share
    if isinstance(layer, AttentionDropout) and not layer.prefix:
        layer.prefix = node.tower.class_tokens
    return layer


def _check_hidden_size(layer: Layer, nodes: list[Node]) -> None:
    """Raise if no block is as wide as the layer's vector. One is enough, since stages may differ."""
    widths = sorted({node.width for node in nodes if node.is_block and node.width})
    if isinstance(layer, AttentionDropout) and widths and layer.hidden_size not in widths:
        raise ValueError(
            f"hidden_size={layer.hidden_size}, but the model's tokens have {' or '.join(map(str, widths))} "
            f"channels; pass AttentionDropout({widths[0]})"
        )
