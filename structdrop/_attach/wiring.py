"""Installs the layers, and connects each to the model's padding mask and grid."""

from collections import Counter

from torch import nn

from .._layouts import AttentionMap, TokenGrid, Tokens
from .._modules import AttentionDropout, BlockLayer, Layer
from . import changes
from .arguments import Argument, Padding, position
from .attention import FusedInEval, RoutingConfig, check_implementation
from .causality import check_causality, guard_for
from .families import PATCHES, SEQUENCE, is_whole_model, libraries
from .fitting import copy_for_attention, copy_for_output
from .hooks import Site, Source
from .places import Place
from .relay import Relay


class Wiring:
    def __init__(self, root: Place, layer: Layer) -> None:
        self._layer = layer
        self._uses = Counter(module for _, module in root.module.named_modules(remove_duplicate=False))
        self._relays: dict[tuple[nn.Module, str | None], Relay] = {}

    def end_of(self, place: Place) -> Place:
        """A Sequential's last module, since checkpointing often runs the members and never the whole."""
        module = place.module
        plain = isinstance(module, nn.Sequential) and type(module).forward is nn.Sequential.forward
        if plain and place.children and all(self._uses[member] == 1 for member in module.children()):
            return self.end_of(place.children[-1])
        return place

    def add_after(self, place: Place) -> None:
        check_causality(place, self._layer)
        self._add_site(place, copy_for_output(self._layer, place))

    def add_to_attention(self, block: Place) -> str:
        """Returns the site's name."""
        attention = block.find(block.family and block.family.attention)
        dropout = block.find(block.family and block.family.attention_dropout)
        if attention is None or not (dropout or libraries(block.module) == {"transformers"}):
            raise ValueError(f"{block} has an attention that attach does not know; leave out attention=True")
        check_causality(attention, self._layer)
        layer = copy_for_attention(self._layer, attention)
        if dropout and "timm" in libraries(block.module):
            self._add_site(dropout, layer)
            changes.replace(dropout.module, "p", 0.0)
            if getattr(attention.module, "fused_attn", False):
                changes.replace(attention.module, "fused_attn", FusedInEval(layer))
        else:
            check_implementation(attention.module.config)
            self._guard(attention, layer)
            changes.add_layer(attention.module, layer)
            changes.replace(attention.module, "config", RoutingConfig(attention.module.config, layer))
        return attention.name

    def _add_site(self, place: Place, layer: Layer) -> None:
        site = Site(place.name)
        layout = layer.layout if isinstance(layer, BlockLayer) else None
        if isinstance(layer, BlockLayer) and layout is None and place.output == PATCHES:
            site.grid = self._grid(place, layer)
        site.on_grid = site.grid is not None or isinstance(layout, TokenGrid)
        on_tokens = isinstance(layout, Tokens) or isinstance(layer, AttentionDropout)
        if on_tokens or site.on_grid or isinstance(layout, AttentionMap):
            site.padding = self._padding(place, layer)
        if place.output == SEQUENCE and (on_tokens or site.on_grid):
            # Two axes are a sequence without a batch in torch.nn, and a pooled token in transformers.
            batch_first = place.fact("batch_first")
            site.batch_first, site.missing_axis = (True, 1) if batch_first is None else (batch_first, 0)
            if site.missing_axis == 1 and isinstance(layer, AttentionDropout):
                site.missing_axis = None  # dropping a sample's only token is never meant
        self._guard(place, layer)
        site.path = changes.add_layer(place.module, layer)
        # First, so that hooks that collect outputs see what the next block does.
        changes.add_hook(place.module, site, first=True)

    def _guard(self, place: Place, layer: Layer) -> None:
        if guard := guard_for(place, layer):
            changes.add_pre_hook(*guard)

    def _padding(self, place: Place, layer: Layer) -> Source | None:
        for holder in place.tower():
            if name := _padding_argument(holder):
                return self._argument(place, holder, Padding(holder.module, name), layer)
        if place.output == SEQUENCE:
            raise ValueError(f"the padding mask of {place} is passed further up; attach to the whole model")
        return None

    def _grid(self, place: Place, layer: Layer) -> Source:
        block = place.block()
        assert block is not None
        assert block.family is not None
        if block.family.grid_argument:
            return self._argument(place, block, Argument(block.module, block.family.grid_argument), layer)
        for model in block.upwards():
            if patches := model.find(block.family.patches):
                if not isinstance(getattr(model.module, "patch_drop", nn.Identity()), nn.Identity):
                    raise ValueError(
                        f"{model} drops patches, which leaves no grid; pass layout=Tokens(heads)"
                    )
                return self._relay(patches, None, layer)
        raise ValueError(
            f"attach cannot find the grid of {place}; attach to the whole model, "
            "or pass layout=TokenGrid(size)"
        )

    def _argument(self, place: Place, holder: Place, argument: Argument, layer: Layer) -> Source:
        return argument if holder is place else self._relay(holder, argument, layer)

    def _relay(self, holder: Place, argument: Argument | None, layer: Layer) -> Relay:
        """Of one of the module's arguments, or else of the grid that it returns."""
        module = holder.module
        key = module, argument.name if argument else None
        if key not in self._relays:
            relay = self._relays[key] = Relay(argument, of_block=holder.family is not None)
            if argument:
                changes.add_pre_hook(module, relay.note_argument)
            changes.add_hook(module, relay.note_end if argument else relay.note_grid)
        self._relays[key].layers.append(layer)
        return self._relays[key]


def _padding_argument(place: Place) -> str | None:
    if place.family:
        return place.family.padding
    # Inside, each of a library's models has its own convention for a mask. What they are given has one form.
    if libraries(place.module) and not is_whole_model(place.module):
        return None
    names = ("attention_mask", "tgt_key_padding_mask", "src_key_padding_mask", "key_padding_mask")
    return next((name for name in names if position(place.module, name) is not None), None)
