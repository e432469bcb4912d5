"""Makes the copy of a layer that suits one site: its layout, width, device, dtype and mode."""

import copy

from torch import nn

from .._core.layouts import AttentionMap, LayoutOption, TokenGrid, Tokens, check_layout
from .._layers.modules import AttentionDropout, BlockLayer, Layer
from .families import PATCHES, SEQUENCE
from .libraries import libraries
from .outputs import Output, is_unclear
from .places import Place


def copy_for_output(layer: Layer, place: Place, output: Output) -> Layer:
    """A block layer's `layout` stays None where it is known only with each call, as a grid of patches is."""
    layer = _copy(layer, place)
    if isinstance(layer, BlockLayer):
        given = layer.layout
        layer.layout = _pick_layout(place, output) if given is None else _check_given(given, place, output)
        if layer.layout is not None or (place.family and output.kind == PATCHES):
            check_layout(layer.layout or "NCHW", layer._spec().block)
    elif isinstance(layer, AttentionDropout):
        _fit_vector(layer, place, output)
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


def check_hidden_size(layer: Layer, outputs: list[Output]) -> None:
    """Stages may differ in width, so one site of the layer's width is enough."""
    widths = sorted({output.width for output in outputs if output.width})
    if isinstance(layer, AttentionDropout) and widths and layer.hidden_size not in widths:
        raise ValueError(
            f"hidden_size={layer.hidden_size}, but the model's tokens have {' or '.join(map(str, widths))} "
            f"channels; pass AttentionDropout({widths[0]})"
        )


def _copy(layer: Layer, place: Place) -> Layer:
    layer = copy.deepcopy(layer).train(place.module.training)
    layer._settle_beside(holder.module for holder in place.upwards())
    return layer


def _pick_layout(place: Place, output: Output) -> LayoutOption:
    if block := is_unclear(place):
        raise ValueError(
            f"attach cannot tell the order of the axes that {place} returns; give the layer a layout=, "
            f"or name blocks such as {block.name!r} in after="
        )
    if output.kind == SEQUENCE:
        return Tokens(output.heads)
    return output.kind if output.is_map else None


def _check_given(layout: LayoutOption, place: Place, output: Output) -> LayoutOption:
    """Only a library's block is sure to return what attach has found. Elsewhere the user knows best."""
    if output.kind is None or not (place.family or (place.is_block and libraries(place.module))):
        return layout
    if not (layout == output.kind if output.is_map else isinstance(layout, (Tokens, TokenGrid))):
        raise ValueError(
            f"layout={layout!r} would misread {place}, which returns "
            f"{output.kind if output.is_map else '(N, T, C)'}; leave layout= out"
        )
    if isinstance(layout, Tokens) and (output.width or 0) % layout.heads:
        raise ValueError(
            f"layout={layout!r} cannot split the {output.width} channels of {place}; "
            "pass heads that divide them"
        )
    return layout


def _fit_vector(layer: AttentionDropout, place: Place, output: Output) -> None:
    block = place.block()
    probabilities = block and block.family and place is block.find(block.family.probabilities)
    if output.is_map or probabilities:
        returns = "attention probabilities" if probabilities else output.kind
        raise ValueError(
            f"AttentionDropout drops tokens of (N, T, C), but {place} returns {returns}; use a block layer"
        )
    if output.width and output.width != layer.hidden_size:
        layer.hidden_size = output.width
        layer.weight = nn.Parameter(layer.weight.new_empty(output.width), layer.weight.requires_grad)
        layer.reset_parameters()
    # Quantized weights, in integers or 8-bit floats, say nothing of the activations' dtype.
    weights = (weight for holder in place.upwards() for weight in holder.module.parameters())
    like = next((weight for weight in weights if weight.is_floating_point() and weight.itemsize > 1), None)
    if like is not None:
        layer.to(like)
