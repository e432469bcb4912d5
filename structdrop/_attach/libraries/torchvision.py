"""torchvision's models."""

from .base import Family, Library


class Torchvision(Library):
    package = "torchvision"
    is_for_images = True
    families = {f"torchvision.models.resnet.{name}": Family() for name in ("BasicBlock", "Bottleneck")}
