"""Keeps a layer that looks at every token out of a model in which no token may see a later one."""

from torch import nn

from .._modules import AttentionDropout, Layer, ProbDropBlock
from .arguments import Argument
from .families import PATCHES, SEQUENCE
from .hooks import LEAK, CausalGuard
from .places import Place


def check_causality(place: Place, layer: Layer) -> None:
    if _leaks(place, layer) and _is_causal(place):
        raise ValueError(LEAK.format(layer=type(layer).__name__, where=place))


def guard_for(place: Place, layer: Layer) -> tuple[nn.Module, CausalGuard] | None:
    """A pre-hook and its module, for models that are told only with each call whether they are causal."""
    if not _leaks(place, layer):
        return None
    caller = place.block() or place
    mask = caller.family and caller.family.mask
    arguments = Argument(caller.module, "is_causal"), Argument(caller.module, mask) if mask else None
    return caller.module, CausalGuard(layer, *arguments)


def _leaks(place: Place, layer: Layer) -> bool:
    block = place.block()
    on_images = block and block.family and block.family.output not in (SEQUENCE, PATCHES)
    return isinstance(layer, (ProbDropBlock, AttentionDropout)) and not on_images


def _is_causal(place: Place) -> bool:
    """The nearest modules that say so decide, so that the encoder of an encoder-decoder is served."""
    for holder in place.upwards():
        if _only_generates(holder.module):
            return True
        flags = [flag for module in holder.module.modules() for flag in _flags(module)]
        if flags:
            return any(flags)
    return False


def _flags(module: nn.Module) -> list[bool]:
    if isinstance(module, (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)):
        return [isinstance(module, nn.TransformerDecoderLayer)]
    flags = [getattr(module, name, None) for name in ("is_causal", "is_decoder")]
    return [flag for flag in flags if isinstance(flag, bool)]


def _only_generates(module: nn.Module) -> bool:
    """Whether this is one of transformers' decoder-only models. Not all of them set a flag."""
    can_generate = getattr(module, "can_generate", None)
    config = getattr(module, "config", None)
    return callable(can_generate) and can_generate() and not getattr(config, "is_encoder_decoder", False)
