"""Establishes what a module returns: from its family, or else from its layers."""

from typing import NamedTuple

from torch import nn

from ..._core.layouts import LayoutOption, TokenGrid, Tokens
from ..introspection import CONTAINERS, moves_axes, own_heads
from ..libraries.base import PATCHES, SEQUENCE
from ..nodes import Node
from ..runtime.reading import CHANNELS_FIRST


class Output(NamedTuple):
    kind: str | None = None  # a layout of maps, SEQUENCE or PATCHES; None if only a call can tell
    heads: int = 1
    batch_first: bool | None = None  # the flag of torch's own layers, where they decide
    knows_batch: bool = True  # whether it is sure which of N and T comes first, in tokens
    # How a call tells, as in `OutputReader`. `widths` is None if it cannot.
    widths: tuple[tuple[int, ...], ...] | None = None
    channels_last: bool | None = True

    @property
    def is_map(self) -> bool:
        return self.kind not in (None, SEQUENCE, PATCHES)


def output_of(node: Node) -> Output:
    if known := _by_family(node):
        return known
    # A module without weights, such as an activation, passes on what the layers around it make.
    holder = next((each for each in node.upwards() if each.weights), None)
    if holder is None:
        return Output()
    if node.is_whole:
        return Output("NCHW")
    if layout := _layout_of_maps(holder):
        return Output(layout)
    block, around = node.nearest_block, node.block or holder
    heads = around.heads or (block and block.heads) or 1
    batch_first = False if around.is_a(around.library.batch_second) else around.batch_first
    if block and node.tower.is_for_text:
        return Output(SEQUENCE, heads, batch_first)
    return Output(None, heads, batch_first, _knows_batch(node, around), *_order_of_axes(node, holder))


def output_of_branch(node: Node) -> Output:
    """What a branch returns: the same as the stream, unless the module that adds it moves axes."""
    _, *holders = node.upwards()
    adder = next(each for each in holders if each.weights and not isinstance(each.module, CONTAINERS))
    own, stream = output_of(node), output_of(adder)
    if stream.kind == "NHWC":  # a branch may be flattened to tokens
        return Output(heads=stream.heads, widths=())
    if stream.kind is not None or not _moves_axes(adder):
        return stream
    if own.kind is None and own.channels_last is None:
        return own._replace(channels_last=stream.channels_last)
    return own


def layout_for(node: Node, output: Output, given: LayoutOption, is_branch: bool) -> LayoutOption:
    """The site's layout, or None where only each call can tell it, as for a grid of patches."""
    if given is None:
        block = node.nearest_block
        if not is_branch and block and block.family and block.family.mixed and not _by_family(node):
            raise ValueError(
                f"attach cannot tell the order of the axes that {node} returns; give the layer a layout=, "
                f"or name blocks such as {block.name!r} in after="
            )
        return Tokens(output.heads) if output.kind == SEQUENCE else output.kind if output.is_map else None
    # Only a library's block is sure to return what attach has found. Elsewhere the user knows best.
    block = node.block if is_branch else node
    if output.kind is None or not (block and block.is_block and (block.family or block.library.is_regular)):
        return given
    if not (given == output.kind if output.is_map else isinstance(given, (Tokens, TokenGrid))):
        returns = output.kind if output.is_map else "(N, T, C)"
        raise ValueError(f"layout={given!r} would misread {node}, which returns {returns}; leave layout= out")
    if isinstance(given, Tokens) and (block.width or 0) % given.heads:
        raise ValueError(
            f"layout={given!r} cannot split the {block.width} channels of {node}; pass heads that divide them"
        )
    return given


def _by_family(node: Node) -> Output | None:
    block = node.nearest_block
    if block is None or (family := block.family) is None:
        return None
    # A text model has tokens throughout, and an image model only in its blocks.
    if node is block or family.output == SEQUENCE or (family.output == PATCHES and node.block):
        return Output(family.output, block.heads or 1, block.batch_first)
    return None


def _moves_axes(node: Node) -> bool:
    library = node.library
    return not node.own_weights and moves_axes(node.module, not library.is_regular, library.moves_axes)


def _movers(node: Node) -> list[Node]:
    return [each for each in node.downwards if _moves_axes(each)]


def _layout_of_maps(node: Node) -> str | None:
    """The channels-first layout of its convolutions, or None if any of its code may move the axes."""
    if len(node.map_axes) != 1 or any(layer.is_norm and layer.channels_last for layer in node.weights):
        return None
    return None if _movers(node) else CHANNELS_FIRST[2 + min(node.map_axes)]


def _order_of_axes(node: Node, holder: Node) -> tuple[tuple[tuple[int, ...], ...], bool | None]:
    """`Output`'s `widths` and `channels_last`."""
    layers = holder.weights
    # Attention moves the axes, but also moves them back.
    is_plain = all(each is not holder and own_heads(each.module) for each in _movers(holder))
    if is_plain and len({layer.channels_last for layer in layers}) == 1:
        return (), layers[0].channels_last
    widths = tuple(sorted({width for layer in layers for width in (layer.takes, layer.gives)}))
    ends = (layers[0].takes, layers[-1].gives) if node is holder else ()
    return (widths, ends), _usually_last(node, holder)


def _usually_last(node: Node, holder: Node) -> bool | None:
    """Whether its structure suggests that the channels come last. None if it suggests nothing."""
    layers, moves = holder.weights, _moves_axes(holder)
    # A library's block returns what it takes, and its first layer is made to take that.
    if node.is_block and node.library.is_regular:
        return layers[0].channels_last
    if all(layer.channels_last for layer in layers) and (not moves or own_heads(holder.module)):
        return True
    if node is holder:
        is_settled = not moves and layers[0].channels_last == layers[-1].channels_last
        return layers[0].channels_last if is_settled else None
    # In a Sequential, it is the order that the last layer leaves, unless something has moved it since.
    earlier = [each for each in holder.children if each.order <= node.order]
    for step in reversed(earlier) if isinstance(holder.module, nn.Sequential) else ():
        if step.weights or _movers(step):
            return step.own_weights.channels_last if step.own_weights else None
    return None


def _knows_batch(node: Node, around: Node) -> bool:
    """Whether it is sure which of N and T comes first. Only layers with `batch_first=False` raise doubt."""
    if around.batch_first is None:
        return node.tower.library.is_regular or node.tower.batch_first is not False
    # Code around such a layer may turn the tokens for it, or the whole model may have them turned.
    return around.batch_first or not any(each.batch_first is False for each in _movers(around))
