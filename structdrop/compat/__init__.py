"""Drop-in replacements for other libraries' DropBlock layers, which run on structdrop's kernels.

They have the same signatures, and sample masks from the same distribution. The original libraries do not need
to be installed.
"""

from . import dropblock, timm, torchvision

__all__ = ["dropblock", "timm", "torchvision"]
