"""Other libraries' DropBlock layers, with their signatures and their masks, on structdrop's kernels.

None of those libraries need be installed.
"""

from . import dropblock, timm, torchvision

__all__ = ["dropblock", "timm", "torchvision"]
