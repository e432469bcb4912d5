"""Finds convolutions that are causal along an axis of their map, as in PixelCNN or a video generator."""

import torch
from torch import Tensor

from ..nodes import Node
from ..runtime.causality import flows_one_way
from ..runtime.site import first_tensor
from ..scratch import scratch_copy

_SIDE = 5  # of the map that a module is tried on


def is_causal_on_maps(node: Node) -> bool:
    """Whether, along some axis, the module's outputs depend on earlier positions and on no later one."""
    return any(_verdicts(node).values())


def _verdicts(node: Node) -> dict[int, bool]:
    """For each axis along which the module mixes positions, whether it does so one way only."""
    if node.library.is_regular or not node.map_axes - {1}:
        return {}
    if verdicts := _try(node):
        return verdicts
    # It needs more arguments, changes the map's size, or has zeros for weights. Its parts may still tell.
    for child in node.children:
        for axis, is_causal in _verdicts(child).items():
            verdicts[axis] = is_causal and verdicts.get(axis, True)
    return verdicts


def _try(node: Node) -> dict[int, bool]:
    shape = (1, node.weights[0].takes, *[_SIDE] * max(node.map_axes))
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    try:
        with scratch_copy(node.module, _on_cpu) as copy, torch.no_grad():
            found = {
                axis: flows_one_way(lambda x: first_tensor(copy.forward(x.clone())), x, axis)
                for axis in range(2, x.dim())
            }
    except Exception:  # whatever the module's own code makes of this input
        return {}
    return {axis: verdict for axis, verdict in found.items() if verdict is not None}


def _on_cpu(tensor: Tensor) -> Tensor:
    """A GPU's Winograd and FFT convolutions spread their rounding errors to positions on all sides."""
    return tensor.detach().to("cpu", torch.float32 if tensor.is_floating_point() else None, copy=True)
