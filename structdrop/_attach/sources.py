"""Finds where a site's padding mask and grid come from, and hooks the modules that have them."""

import inspect
import math
import re
from typing import Any

from torch import nn

from . import changes
from .arguments import Argument, BinaryPadding, Padding, Sides, WaveformPadding, WindowPadding, position
from .calls import CarryIntoCheckpoints, Enclosing, EnclosingFlag
from .families import OFF_THE_GRID, is_among
from .grids import FixedGrid, PatchGrid
from .hooks import Source
from .libraries import is_checkpointing_layer, is_transformers_model, is_whole_model, libraries, names_beside
from .outputs import width_of
from .places import Place

_PADDING = ("attention_mask", "tgt_key_padding_mask", "src_key_padding_mask", "key_padding_mask")
_GRID = ("feat_size", "input_dimensions", "grid_size", "hw_shape", "thw", "x_size", "size")
_SIDES = (("height", "width"), ("H", "W"))
# What a decoder computes from its encoder's tokens.
_CROSS_KEYS = re.compile(
    r"(cross_?att\w+|encoder_attn|EncDecAttention)\.(self\.)?(k|v|key|value|[kv]_proj|c_attn)$"
)


class Sources:
    """For one call of `attach`. Sites that need the same thing share its hooks."""

    def __init__(self) -> None:
        self._enclosing: dict[tuple[Place, str, type], Enclosing] = {}
        self._carriers: dict[Place, CarryIntoCheckpoints] = {}
        self._grids: dict[Place, PatchGrid] = {}

    def padding(self, place: Place, on_grid: bool = False) -> Source | None:
        """From the nearest module whose mask has a known form. Beyond its block, a grid has no padding."""
        if _CROSS_KEYS.search(place.name):
            raise ValueError(
                f"{place} returns the encoder's tokens, whose padding differs; leave it out of after="
            )
        for holder in place.tower():
            if argument := _padding_argument(holder, place):
                return self._argument(place, holder, argument)
            if on_grid and holder.is_block:
                break
        return None

    def grid(self, place: Place) -> Source | None:
        """From the arguments of the site's block, or else from the convolution that cut its patches."""
        block = place.block() or place
        if is_among(block.module, OFF_THE_GRID):
            return None
        if argument := _grid_argument(block.module):
            return self._argument(place, block, argument)
        convolution = _patch_convolution(block)
        if convolution is None:
            return None
        assert convolution.parent is not None
        if _has_one_size(convolution.parent.module):
            return FixedGrid(convolution.parent.module)
        grid = self._patch_grid(convolution, block)
        if grid.follow not in changes.added_hooks(block.module):
            changes.add_pre_hook(block.module, grid.follow)
        if place is not block:
            self._carry(place, block)
        return grid

    def flag(self, place: Place, name: str) -> Source:
        """A keyword of the model around a site. Many models, such as GPT-2 and SigLIP, do not hand it on."""
        model = place.tower()[-1]
        return self._argument(place, model, Argument(model.module, name), EnclosingFlag)

    def _argument(
        self, place: Place, holder: Place, argument: Argument, kind: type[Enclosing] = Enclosing
    ) -> Source:
        if holder is place:
            return argument
        key = holder, argument.name, type(argument)
        if key not in self._enclosing:
            source = self._enclosing[key] = kind(argument, _key(holder, argument.name))
            changes.add_pre_hook(holder.module, source.enter)
            changes.add_hook(holder.module, source.leave, always=True)
        self._carry(place, holder)
        return self._enclosing[key]

    def _carry(self, place: Place, holder: Place) -> None:
        """Let `holder`'s call reach the site through any layer of transformers that is checkpointed."""
        for between in place.upwards():
            if is_checkpointing_layer(between.module):
                if holder not in self._carriers:
                    self._carriers[holder] = CarryIntoCheckpoints([])
                    changes.add_pre_hook(holder.module, self._carriers[holder])
                path = between.name.removeprefix(holder.name).lstrip(".")
                if path not in self._carriers[holder].paths:
                    self._carriers[holder].paths.append(path)
            if between is holder:
                break

    def _patch_grid(self, convolution: Place, block: Place) -> PatchGrid:
        if convolution not in self._grids:
            model = next(each for each in block.upwards() if each in convolution.upwards())
            grid = self._grids[convolution] = PatchGrid(_key(model, "grid"))
            changes.add_hook(convolution.module, grid.note)
            changes.add_pre_hook(model.module, grid.enter)
            changes.add_hook(model.module, grid.leave, always=True)
        return self._grids[convolution]


def unknown_mask(place: Place) -> str | None:
    """An argument around the site that may hold its padding, in a form that attach does not know."""
    for holder in place.tower():
        if not libraries(holder.module) and not holder.family:
            for name in inspect.signature(type(holder.module).forward).parameters:
                if re.fullmatch(r"(pad\w*_)?masks?|lengths", name):
                    return f"{name} of {holder.kind}"
    return None


def drops_patches(place: Place) -> Place | None:
    """The model around this place that drops some patches in training, if there is one."""
    for model in place.tower():
        if not isinstance(getattr(model.module, "patch_drop", None), (nn.Identity, type(None))):
            return model
    return None


def _key(holder: Place, what: str) -> str:
    return re.sub(r"\W", "_", f"{holder.kind}_{len(list(holder.upwards()))}_{what}")


def _padding_argument(holder: Place, place: Place) -> Argument | None:
    module = holder.module
    if holder.family:
        kind = BinaryPadding if holder.family.binary_padding else Padding
        return kind(module, holder.family.padding) if holder.family.padding else None
    if holder.is_block and "timm" in libraries(module) and position(module, "attn_mask") is not None:
        return Padding(module, "attn_mask")
    # Inside, a library's model may have any convention for a mask. What the model is given has one form, and
    # so has what transformers passes on to its shared attention functions.
    takes_sdpa = getattr(holder.tower()[-1].module, "_supports_sdpa", False)
    shares_attention = holder.is_block and takes_sdpa and "ALL_ATTENTION_FUNCTIONS" in names_beside(module)
    if libraries(module) and not (is_whole_model(module) or shares_attention):
        return None
    name = next((name for name in _PADDING if position(module, name) is not None), None)
    if name and is_transformers_model(module):
        return _models_padding(holder, place)
    return Padding(module, name) if name else None


def _models_padding(holder: Place, place: Place) -> Padding:
    model: Any = holder.module
    inside = place.name.removeprefix(holder.name)
    if position(model, "decoder_attention_mask") is not None and "encoder" not in inside:
        return Padding(model, "decoder_attention_mask")
    if model.main_input_name != "input_ids" and hasattr(model, "_get_feature_vector_attention_mask"):
        # An adapter shortens the frames again, at the end of the base model.
        has_option = "add_adapter" in inspect.signature(model._get_feature_vector_attention_mask).parameters
        before_adapter = has_option and model.base_model is model and "adapter" not in inside
        return WaveformPadding(model, add_adapter=False) if before_adapter else WaveformPadding(model)
    if hasattr(model, "_pad_to_window_size") or hasattr(model, "_pad_to_block_size"):
        return WindowPadding(model, "attention_mask")
    return Padding(model, "attention_mask")


def _grid_argument(block: nn.Module) -> Argument | None:
    for height, width in _SIDES:
        if position(block, height) is not None and position(block, width) is not None:
            return Sides(block, height, width)
    return next((Argument(block, name) for name in _GRID if position(block, name) is not None), None)


def _patch_convolution(block: Place) -> Place | None:
    """The last convolution before the blocks, if it makes their channels and none has changed them since."""
    path = block.family and block.family.patches
    if known := next(filter(None, (model.find(path) for model in block.upwards())), None):
        return known
    width = width_of(block)
    for holder in list(block.upwards())[1:]:
        # Another tower's layers are for another input.
        earlier = [each for each in block.before(holder) if not each.block() and holder in each.tower()]
        convolutions = [each for each in earlier if isinstance(each.module, (nn.Conv2d, nn.Conv3d))]
        if convolutions:
            last = convolutions[-1]
            cuts = math.prod(last.get("stride")) > 1 or "patch" in last.name
            return last if cuts and last.weights[0].gives == width else None
        if any(isinstance(each.module, nn.Embedding) for each in earlier):
            break  # a tower for text
    return None


def _has_one_size(embedding: Any) -> bool:
    if "timm" not in libraries(embedding) or getattr(embedding, "img_size", None) is None:
        return False
    return getattr(embedding, "strict_img_size", False) and not getattr(embedding, "dynamic_img_pad", False)
