"""How a tensor is seen as planes, `(N, C, *map)`. Always a view, never a copy."""

import torch
from torch import Tensor

from ._spec import check_choice

# Dropout's layout, for any shape. It is not offered to the block layers.
ELEMENTS = "elements"

_MAP_AXES = {"NCL": 1, "NCHW": 2, "NCDHW": 3, "NHWC": 2}

# Dropout keeps a tensor's own planes, so that kernels can follow its memory format. But a plane's mask
# is whole 32-bit words, so below this size the whole tensor is one plane instead.
_SMALLEST_DROPOUT_PLANE = 16


def check_layout(layout: str | None, block: tuple[int, ...]) -> None:
    """Check what can be known of a layout before there is an input."""
    if layout is None:
        return
    check_choice("layout", layout, tuple(_MAP_AXES))
    if len(block) not in (1, _MAP_AXES[layout]):
        raise ValueError(
            f"block_size={block} has {len(block)} axes, but a map in layout {layout!r} has "
            f"{_MAP_AXES[layout]}; pass an int, or one int an axis"
        )


def resolve_layout(layout: str | None, block: tuple[int, ...], x: Tensor) -> str:
    """The layout in which a block layer reads `x`."""
    if layout is None:
        if x.dim() == 3:
            raise ValueError(f"x of shape {tuple(x.shape)} is ambiguous with layout=None; pass layout='NCL'")
        if x.dim() not in (4, 5):
            raise ValueError(f"x has shape {tuple(x.shape)}; pass (N, C, *map), with a map of 1 to 3 axes")
        layout = "NCHW" if x.dim() == 4 else "NCDHW"
    check_layout(layout, block)
    if x.dim() != _MAP_AXES[layout] + 2:
        raise ValueError(
            f"layout={layout!r} needs {_MAP_AXES[layout] + 2} axes, but x has shape {tuple(x.shape)}; "
            "pass the layout that spells its axes"
        )
    return layout


def as_planes(x: Tensor, layout: str) -> Tensor:
    if layout == "NHWC":
        return x.permute(0, 3, 1, 2)
    if layout == ELEMENTS and x.numel() < _SMALLEST_DROPOUT_PLANE * max(_leading_planes(x), 1):
        return torch.atleast_1d(x)[None, None]
    return x


def is_interleaved(planes: Tensor) -> bool:
    """Whether channels are adjacent in memory, as in channels_last."""
    return planes.shape[1] > 1 and planes.stride(1) == 1


def _leading_planes(x: Tensor) -> int:
    return x.shape[0] * x.shape[1] if x.dim() > 2 else x.numel()
