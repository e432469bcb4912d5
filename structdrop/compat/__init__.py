"""Other libraries' DropBlock layers, with their signatures and their masks, on structdrop's kernels.

None of those libraries need be installed.
"""

from . import _first_operator, dropblock, timm, torchvision  # noqa: F401  (the first registers itself)

__all__ = ["dropblock", "timm", "torchvision"]
