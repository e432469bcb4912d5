"""Keeps a layer that looks at every token out of a model in which no token may see a later one."""

import re

from torch import nn

from .._layers.modules import AttentionDropout, Layer, ProbDropBlock
from . import anatomy
from .arguments import Argument, position
from .guards import LEAK, CausalGuard
from .libraries import is_transformers_model, libraries, names_beside
from .outputs import output_of
from .places import Place
from .selection import selectors_for


def check_causality(root: Place, places: list[Place], layer: Layer) -> None:
    causal = [place for place in places if _leaks(place, layer) and _is_causal(place)]
    if not causal:
        return
    message = LEAK.format(layer=type(layer).__name__, where=causal[0])
    if others := [place for place in places if place not in causal]:
        message += f", or leave the causal part out with after={selectors_for(root, others)!r}"
    raise ValueError(message)


def guards_for(place: Place, layer: Layer) -> list[tuple[nn.Module, CausalGuard]]:
    """Pre-hooks and their modules, for models that are told only with each call whether they are causal."""
    if not _leaks(place, layer):
        return []
    caller = place.block() or place
    # transformers spreads any padding over four axes for its blocks, so the model's own mask is watched.
    # Looking at a mask waits for the GPU, and this way only a mask that the user spelled out costs that.
    model = place.tower()[-1]
    if model is not caller and is_transformers_model(model.module):
        return [_guard(caller, None, layer), _guard(model, "attention_mask", layer)]
    names = ("src_mask", "attn_mask", "attention_mask")
    return [
        _guard(
            caller, next((name for name in names if position(caller.module, name) is not None), None), layer
        )
    ]


def _guard(place: Place, mask: str | None, layer: Layer) -> tuple[nn.Module, CausalGuard]:
    module = place.module
    return module, CausalGuard(layer, Argument(module, "is_causal"), Argument(module, mask) if mask else None)


def _leaks(place: Place, layer: Layer) -> bool:
    if not isinstance(layer, (ProbDropBlock, AttentionDropout)):
        return False
    around = place.block() or place
    on_images = output_of(around).kind in ("NCHW", "NHWC", "NCDHW")
    return not on_images and not (
        around.family is None and libraries(around.module) & {"timm", "torchvision"}
    )


def _is_causal(place: Place) -> bool:
    """The nearest modules that say so decide, so that the encoder of an encoder-decoder is served."""
    model = place.tower()[-1].module
    if _always_masks_the_future(model):
        return True
    for holder in place.upwards():
        if _only_generates(holder.module):
            return True
        flags = [flag for module in holder.module.modules() for flag in _flags(module)]
        if flags:
            return any(flags)
        if holder.module is model and _is_language_model(model):
            return True
    return False


def _flags(module: nn.Module) -> list[bool]:
    if isinstance(module, (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)):
        return [isinstance(module, nn.TransformerDecoderLayer)]
    if re.search("Causal(Self)?Att|CausalConv", type(module).__name__):
        return [True]
    flags = [getattr(module, name, None) for name in ("is_causal", "is_decoder", "causal")]
    return [flag for flag in flags if isinstance(flag, bool)]


def _always_masks_the_future(model: nn.Module) -> bool:
    """As CLIP's text tower does, whose layers are also those of its image tower and carry no flag."""
    names = anatomy.names_in_forward(model) if is_transformers_model(model) else set()
    return "create_causal_mask" in names and "create_bidirectional_mask" not in names


def _only_generates(module: nn.Module) -> bool:
    """Whether this is one of transformers' decoder-only models. Not all of them set a flag."""
    can_generate = getattr(module, "can_generate", None)
    config = getattr(module, "config", None)
    return callable(can_generate) and can_generate() and not getattr(config, "is_encoder_decoder", False)


def _is_language_model(model: nn.Module) -> bool:
    """Whether this is the body of such a model, without its head."""
    names = names_beside(model) if getattr(model, "main_input_name", None) == "input_ids" else {}
    generates = any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in names)
    return generates and not any(
        name.endswith(("ForMaskedLM", "ForQuestionAnsweringSimple")) for name in names
    )
