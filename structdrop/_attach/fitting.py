"""Makes the copy of a layer that suits one site: its layout, width, device, dtype and mode."""

import copy

from torch import nn

from .._layouts import AttentionMap, LayoutOption, TokenGrid, Tokens, check_layout
from .._modules import AttentionDropout, BlockLayer, Layer
from .families import PATCHES, SEQUENCE
from .places import Place


def copy_for_output(layer: Layer, place: Place) -> Layer:
    """A block layer's `layout` stays None on patches, whose grid is known only with each call."""
    layer = _copy(layer, place)
    if isinstance(layer, BlockLayer):
        layer.layout = _pick_layout(place) if layer.layout is None else _check_given(layer.layout, place)
        if layer.layout is not None or place.output in ("NCHW", PATCHES):
            check_layout(layer.layout or "NCHW", layer._spec().block)
    elif isinstance(layer, AttentionDropout):
        _fit_vector(layer, place)
    return layer


def copy_for_attention(layer: Layer, place: Place) -> Layer:
    if isinstance(layer, AttentionDropout):
        raise ValueError(
            "AttentionDropout drops tokens, not attention probabilities; leave out attention=True"
        )
    layer = _copy(layer, place)
    if isinstance(layer, BlockLayer):
        layer.layout = AttentionMap()
        check_layout(layer.layout, layer._spec().block)
    return layer


def check_hidden_size(layer: Layer, places: list[Place]) -> None:
    """Stages may differ in width, so one site of the layer's width is enough."""
    widths = sorted({width for place in places if (width := _width(place))})
    if isinstance(layer, AttentionDropout) and widths and layer.hidden_size not in widths:
        raise ValueError(
            f"hidden_size={layer.hidden_size}, but the model's tokens have {' or '.join(map(str, widths))} "
            f"channels; pass AttentionDropout({widths[0]})"
        )


def _copy(layer: Layer, place: Place) -> Layer:
    return copy.deepcopy(layer).train(place.module.training)


def _width(place: Place) -> int | None:
    return place.get(place.family.width) if place.family and place.family.width else None


def _pick_layout(place: Place) -> LayoutOption:
    if place.output == SEQUENCE:
        return Tokens(place.fact("heads"))
    if place.output == PATCHES:
        return None
    block = place.nearest_block()
    if place.output is None and block and block.family and (block.family.mixed or block.output == PATCHES):
        raise ValueError(
            f"attach cannot tell the order of the axes that {place} returns; give the layer a layout=, "
            f"or name blocks such as {block.name!r} in after="
        )
    return place.output


def _check_given(layout: LayoutOption, place: Place) -> LayoutOption:
    """Only a known block is sure to return what its family does."""
    if not place.family:
        return layout
    on_tokens = place.output in (SEQUENCE, PATCHES)
    if not (isinstance(layout, (Tokens, TokenGrid)) if on_tokens else layout == place.output):
        raise ValueError(
            f"layout={layout!r} would misread {place}, which returns "
            f"{'(N, T, C)' if on_tokens else place.output}; leave layout= out"
        )
    if isinstance(layout, Tokens) and (_width(place) or 0) % layout.heads:
        raise ValueError(
            f"layout={layout!r} cannot split the {_width(place)} channels of {place}; "
            "pass heads that divide them"
        )
    return layout


def _fit_vector(layer: AttentionDropout, place: Place) -> None:
    if place.output in ("NCHW", "NHWC"):
        raise ValueError(
            f"AttentionDropout drops tokens of (N, T, C), but {place} returns {place.output}; "
            "use a block layer"
        )
    if (width := _width(place)) and width != layer.hidden_size:
        layer.hidden_size = width
        layer.weight = nn.Parameter(layer.weight.new_empty(width), layer.weight.requires_grad)
        layer.reset_parameters()
    # Quantized weights, in integers or 8-bit floats, say nothing of the activations' dtype.
    weights = (weight for holder in place.upwards() for weight in holder.module.parameters())
    like = next((weight for weight in weights if weight.is_floating_point() and weight.itemsize > 1), None)
    if like is not None:
        layer.to(like)
