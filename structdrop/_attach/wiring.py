"""Installs the layers and their hooks."""

import warnings
from collections import Counter
from functools import partial

from torch import nn

from .._core.layouts import AttentionMap, TokenGrid, Tokens
from .._layers.modules import AttentionDropout, BlockLayer, Layer
from . import anatomy, changes
from .arguments import Argument, position
from .attention import (
    AdditiveMask,
    FusedInEval,
    RoutingConfig,
    check_implementation,
    name_the_module,
    routed_forward,
)
from .causality import check_causality, guards_for
from .families import PATCHES, SEQUENCE
from .fitting import check_hidden_size, copy_for_attention, copy_for_output
from .fusing import FusedForward, can_fuse
from .guards import RollCall
from .hooks import Site
from .libraries import is_whole_model, libraries
from .outputs import Output, output_of
from .places import Place
from .reading import Axes, Reading
from .selection import self_attention_of
from .sources import Sources, drops_patches, unknown_mask


class Wiring:
    def __init__(self, root: Place, layer: Layer, fuse: bool) -> None:
        self._root = root
        self._fuse = fuse
        self._layer = layer
        self._uses = Counter(module for _, module in root.module.named_modules(remove_duplicate=False))
        self._sources = Sources()

    def add_after(self, places: list[Place]) -> None:
        ends = [self._end_of(place) for place in places]
        outputs = [output_of(end) for end in ends]
        check_hidden_size(self._layer, outputs)
        for place, end, output in zip(places, ends, outputs, strict=True):
            site = self._add_site(end, copy_for_output(self._layer, end, output), output)
            if self._fuse:
                _fuse(end.module, site)
            if not place.is_block and place.parent:
                changes.add_hook((place.parent.block() or self._root).module, RollCall(site))

    def add_to_attention(self, block: Place) -> str:
        """Returns the site's name."""
        attention = self_attention_of(block)
        dropout = block.find(block.family and block.family.attention_dropout)
        if attention is None or not (dropout or libraries(block.module) == {"transformers"}):
            raise ValueError(f"{block} has an attention that attach does not know; leave out attention=True")
        check_causality(self._root, [attention], self._layer)
        layer = copy_for_attention(self._layer, attention)
        module = attention.module
        if dropout and "timm" in libraries(block.module):
            site = self._add_site(dropout, layer, Output())
            changes.replace(dropout.module, "p", 0.0)
            if hasattr(module, "fused_attn") and "forward" not in vars(module):
                path = f"{dropout.name.removeprefix(attention.name).lstrip('.')}.{site.path}"
                forward = partial(routed_forward, module, path, site.padding is not None)
                changes.add_attribute(module, "forward", forward)
                changes.add_pre_hook(module, name_the_module)
            elif getattr(module, "fused_attn", False):
                changes.replace(module, "fused_attn", FusedInEval(layer))
                if position(module, "attn_mask") is not None:
                    changes.add_pre_hook(module, AdditiveMask(layer, Argument(module, "attn_mask")))
        else:
            # Before 5.18, DINOv2 has its self-attention one level further in.
            module = next(each for each in module.modules() if hasattr(each, "config"))
            if isinstance(module.config, RoutingConfig):
                raise _taken(attention)
            check_implementation(module.config)
            self._guard(attention, layer)
            changes.add_layer(module, layer)
            asked = self._sources.flag(attention, "output_attentions")
            changes.replace(module, "config", RoutingConfig(module.config, layer, asked))
        return attention.name

    def _end_of(self, place: Place) -> Place:
        """A Sequential's last module, since checkpointing often runs the members and never the whole."""
        module = place.module
        plain = isinstance(module, nn.Sequential) and type(module).forward is nn.Sequential.forward
        if not plain or not place.children or any(self._uses[member] > 1 for member in module.children()):
            return place
        return (
            self._end_of(place.children[-1])
            if place.children[-1].module is list(module.children())[-1]
            else place
        )

    def _add_site(self, place: Place, layer: Layer, output: Output) -> Site:
        if any(isinstance(hook, Site) for hook in changes.added_hooks(place.module)):
            raise _taken(place)
        site = Site(place.name)
        if _may_read_tokens(layer, output):
            self._connect(site, place, layer, output)
        self._guard(place, layer)
        site.path = changes.add_layer(place.module, layer)
        # First, so that hooks that collect outputs see what the next block does.
        changes.add_hook(place.module, site, first=True)
        return site

    def _connect(self, site: Site, place: Place, layer: Layer, output: Output) -> None:
        """Give the site what its layer needs on each call: a way to read its output, a grid and padding."""
        reading = site.reading = Reading(place.name)
        layout = getattr(layer, "layout", None)
        if isinstance(layer, BlockLayer) and layout is None:
            reading.axes = output.axes
            self._find_grid(site, reading, place, output)
        reading.on_grid = site.grid is not None or isinstance(layout, TokenGrid)
        site.padding = self._sources.padding(place, reading.on_grid)
        if site.padding is None and not reading.on_grid:
            _check_unpadded(place, output)
        if isinstance(layout, AttentionMap):
            return
        if isinstance(layer, BlockLayer) and isinstance(place.module, nn.Dropout) and place.parent:
            reading.attention_heads = anatomy.own_heads(place.parent.module)
        # A layout that the user gave describes the output as it is, unless the site's family says more.
        if output.kind == SEQUENCE or (layout is None and output.axes and output.axes.knows_batch):
            reading.batch_first = output.batch_first is not False
        if output.kind == SEQUENCE:
            # Two axes are a sequence without a batch in torch.nn, and a pooled token in transformers.
            if output.batch_first is not None:
                reading.missing_axis = 0
            elif not isinstance(layer, AttentionDropout):  # dropping a sample's only token is never meant
                reading.missing_axis = 1

    def _find_grid(self, site: Site, reading: Reading, place: Place, output: Output) -> None:
        dropper = drops_patches(place)
        if dropper and output.kind == PATCHES:
            raise ValueError(f"{dropper} drops patches, which leaves no grid; pass layout=Tokens(heads)")
        if not dropper and any(layer.channels_last for layer in (place.block() or place).weights):
            site.grid = self._sources.grid(place)
        tower = place.tower()[-1]
        if site.grid is None and output.kind == PATCHES:
            if not is_whole_model(tower.module):
                raise ValueError(
                    f"attach cannot find the grid of {place}; attach to the whole model, "
                    "or pass layout=TokenGrid(size)"
                )
            reading.axes = Axes((), True, anatomy.heads((place.block() or place).module) or 1)
        convolves_images = any(layer.map_axes > 1 for layer in tower.weights)
        reading.of_images = site.grid is not None or convolves_images or "timm" in libraries(tower.module)

    def _guard(self, place: Place, layer: Layer) -> None:
        for module, guard in guards_for(place, layer):
            changes.add_pre_hook(module, guard)


def _fuse(block: nn.Module, site: Site) -> None:
    if can_fuse(block, block.get_submodule(site.path)):
        attributes = FusedForward(block, site).attributes()
        if not attributes.keys() & vars(block).keys():
            for name, value in attributes.items():
                changes.add_attribute(block, name, value)


def _may_read_tokens(layer: Layer, output: Output) -> bool:
    """Otherwise the layer has a layout for maps, or is Dropout, and needs nothing but the output."""
    if not isinstance(layer, BlockLayer):
        return isinstance(layer, AttentionDropout)
    if layer.layout is None:
        return output.kind == PATCHES or output.axes is not None
    return isinstance(layer.layout, (Tokens, TokenGrid, AttentionMap))


def _check_unpadded(place: Place, output: Output) -> None:
    """For a site that has no source of padding."""
    block = place.nearest_block()
    if output.kind == SEQUENCE and block and block.family:
        raise ValueError(f"the padding mask of {place} is passed further up; attach to the whole model")
    if argument := unknown_mask(place):
        warnings.warn(
            f"attach does not know the form of the argument {argument}, so it takes every token for a real "
            "one; if that is padding, pass it as attention_mask, (N, T) and nonzero for a real token",
            stacklevel=1,
        )


def _taken(place: Place) -> ValueError:
    where = repr(place.name) if place.name else "the model"
    return ValueError(
        f"a layer is already attached, at {where}; call detach(model) first, or name other sites"
    )
