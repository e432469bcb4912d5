"""Runs a layer within attention: fused wherever nothing needs to see the probabilities."""

from functools import partial

import torch
from torch import Tensor

from .._backends.attention import Inputs
from .._core.checks import check_flag, full_name
from .._core.layouts import AttentionMap, check_layout
from .._core.torch_internals import has_tangents, is_dtensor, is_transforming
from .._ops import attention
from .._ops.attention import checked_inputs
from .fusion import observers_if_fusable
from .modules import BlockLayer, Dropout

__all__ = ["attend", "attend_in_steps", "checked_inputs"]

_LAYOUT = AttentionMap()


def attend(layer: object, inputs: Inputs) -> Tensor:
    layer = _checked_layer(layer, inputs)
    observers = observers_if_fusable(layer)
    # `torch.func` and forward mode need rules that only the plain steps have.
    if observers is None or is_transforming() or has_tangents() or (observers and is_dtensor(inputs.query)):
        out, _ = attend_in_steps(layer, inputs)
        return out
    request = layer._request(inputs.query, _LAYOUT)
    if check_flag("training", request.training) and observers:
        with torch.no_grad():
            for piece in attention.rehearse(inputs, request):
                for observer in observers:
                    observer.add(*piece)
    return attention.attend(inputs, request)


def attend_in_steps(layer: object, inputs: Inputs) -> tuple[Tensor, Tensor]:
    """The output, and the weights that the layer made of the probabilities."""
    layer = _checked_layer(layer, inputs)
    return attention.attend_in_steps(inputs, partial(_drop, layer, inputs.real))


def _drop(layer: BlockLayer | Dropout, attention_mask: Tensor | None, probabilities: Tensor) -> Tensor:
    if layer.inplace:  # the softmax needs its output for backward
        probabilities = probabilities.clone()
    if isinstance(layer, Dropout):
        return layer(probabilities)
    arguments = () if attention_mask is None else (attention_mask,)
    return layer(probabilities, *arguments, **({"_layout": _LAYOUT} if layer.layout is None else {}))


def _checked_layer(layer: object, inputs: Inputs) -> BlockLayer | Dropout:
    if isinstance(layer, Dropout):
        return layer
    if not isinstance(layer, BlockLayer):
        raise TypeError(
            f"layer is a {full_name(type(layer))}; pass structdrop's ProbDropBlock, DropBlock, "
            "BatchDropBlock or Dropout"
        )
    if not (layer.layout is None or isinstance(layer.layout, AttentionMap)):
        raise ValueError(
            f"the layer has layout={layer.layout!r}; for attention, give it AttentionMap() or None"
        )
    spec = layer._spec(_LAYOUT)
    check_layout(_LAYOUT, spec.block)
    if spec.salient and (inputs.causal or inputs.causal_bias) and not spec.causal:
        raise ValueError(
            "with causal=False, ProbDropBlock's blocks reach earlier queries, so with is_causal=True or a "
            "causal bias it would leak later tokens; remove causal=False, or use DropBlock, BatchDropBlock "
            "or Dropout"
        )
    return layer
