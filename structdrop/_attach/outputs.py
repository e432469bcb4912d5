"""Establishes what a module returns: from its family, or else from its layers."""

from dataclasses import replace
from typing import NamedTuple

from torch import nn

from . import anatomy
from .families import BATCH_SECOND, PATCHES, SEQUENCE, WHOLE_BLOCKS, is_among
from .libraries import is_transformers_model, libraries
from .places import Place
from .reading import Axes

MAPS = {1: "NCL", 2: "NCHW", 3: "NCDHW"}


class Output(NamedTuple):
    kind: str | None = None  # a layout of maps, SEQUENCE or PATCHES; None if only a call can tell
    axes: Axes | None = None  # how a call tells
    width: int | None = None  # C, for a block of tokens
    heads: int = 1
    batch_first: bool | None = None  # the flag of torch's own layers, where they decide

    @property
    def is_map(self) -> bool:
        return self.kind not in (None, SEQUENCE, PATCHES)


def output_of(place: Place) -> Output:
    block = place.nearest_block()
    if block and block.family and (known := _by_family(place, block)):
        return known
    # A module without weights, such as an activation, passes on what the layers around it make.
    holder = next((each for each in place.upwards() if each.weights), None)
    if holder is None:
        return Output()
    if is_among(place.module, WHOLE_BLOCKS):
        return Output("NCHW")
    if layout := _layout_of_maps(holder):
        return Output(layout)
    around = (place.block() or holder).module
    heads = anatomy.heads(around) or (anatomy.heads(block.module) if block else None) or 1
    width = width_of(place) if place.is_block else None
    batch_first = False if is_among(around, BATCH_SECOND) else anatomy.batch_first(around)
    if block and _is_for_text(place.tower()[-1]):
        return Output(SEQUENCE, None, width, heads, batch_first)
    axes = replace(_axes(place, holder), heads=heads, knows_batch=_knows_batch(place, around))
    return Output(None, axes, width, heads, batch_first)


def is_unclear(place: Place) -> Place | None:
    """The family's block near this place, if tensors of more than one order pass around that block."""
    block = place.nearest_block()
    if block is None or block.family is None or _by_family(place, block):
        return None
    return block if block.family.mixed or block.family.output == PATCHES else None


def _by_family(place: Place, block: Place) -> Output | None:
    family = block.family
    assert family is not None
    # A text model has tokens throughout, and an image model only in its blocks.
    if not (place is block or family.output == SEQUENCE or (family.output == PATCHES and place.block())):
        return None
    if family.output not in (SEQUENCE, PATCHES):
        return Output(family.output)
    width = width_of(block) if place is block else None
    heads = anatomy.heads(block.module) or 1
    return Output(family.output, None, width, heads, anatomy.batch_first(block.module))


def _is_for_text(model: Place) -> bool:
    """Whether it is one of transformers' towers, and has no convolution in it or before it."""
    *_, root = model.upwards()
    embeds = any(isinstance(part, nn.Embedding) for part in model.module.modules())
    convolves = any(layer.map_axes for layer in (model if embeds else root).weights)
    return is_transformers_model(model.module) and not convolves


def _layout_of_maps(place: Place) -> str | None:
    """Convolutions need their channels first, and there they stay unless some code moves them."""
    map_axes = {layer.map_axes for layer in place.weights} - {0}
    if len(map_axes) != 1 or any(layer.is_norm and layer.channels_last for layer in place.weights):
        return None
    if any(anatomy.moves_axes(part) for part in anatomy.parts(place.module)):
        return None
    return MAPS[map_axes.pop()]


def _axes(place: Place, holder: Place) -> Axes:
    layers = holder.weights
    moves = anatomy.moves_axes(holder.module)
    if not moves and len({layer.channels_last for layer in layers}) == 1 and _is_plain(holder):
        return Axes((), layers[0].channels_last)
    widths = {width for layer in layers for width in (layer.takes, layer.gives)}
    ends = (layers[0].takes, layers[-1].gives) if place is holder else ()
    return Axes(tuple(sorted(widths)), _usually_last(place, holder, moves), ends=ends)


def _knows_batch(place: Place, around: nn.Module) -> bool:
    """Tokens have their batch first, unless the model has layers of torch's that want it second."""
    flag = anatomy.batch_first(around)
    if flag is None:
        model = place.tower()[-1].module
        return bool(libraries(model)) or anatomy.batch_first(model) is not False
    # Code around such a layer may turn the tokens for it, or the whole model may have them turned.
    users = (part for part in anatomy.parts(around) if anatomy.batch_first(part) is False)
    return flag or not any(anatomy.moves_axes(part) for part in users if not hasattr(part, "batch_first"))


def _is_plain(place: Place) -> bool:
    """Whether nothing inside it moves the axes for good. Attention moves them, but also moves them back."""
    inner = (part for part in anatomy.parts(place.module) if anatomy.moves_axes(part))
    return all(anatomy.own_heads(part) for part in inner)


def _usually_last(place: Place, holder: Place, moves: bool) -> bool | None:
    layers = holder.weights
    # A library's block returns what it takes, and its first layer is made to take that.
    if place.is_block and libraries(place.module):
        return layers[0].channels_last
    if all(layer.channels_last for layer in layers) and (not moves or anatomy.own_heads(holder.module)):
        return True
    if place is not holder:
        return _order_before(place, holder)
    is_settled = not moves and layers[0].channels_last == layers[-1].channels_last
    return layers[0].channels_last if is_settled else None


def _order_before(place: Place, holder: Place) -> bool | None:
    """In a Sequential, the order that the last layer before this place leaves, unless something moves it."""
    if not isinstance(holder.module, nn.Sequential):
        return None
    for step in (place, *reversed(place.before(holder))):
        if layer := anatomy.weights_of(step.module):
            return layer.channels_last if step.parent is holder else None
        if anatomy.moves_axes(step.module):
            break
    return None


def width_of(block: Place) -> int | None:
    """A block of tokens adds to what it is given, so it returns as many channels as its first layer takes."""
    return next((layer.takes for layer in block.weights if layer.channels_last), None)
