"""The image data sets. All but the digits need torchvision."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.utils.data import TensorDataset

from .training import Split

# torchvision's class, its channels and its classes.
DOWNLOADS = {
    "cifar10": ("CIFAR10", 3, 10),
    "cifar100": ("CIFAR100", 3, 100),
    "fashion-mnist": ("FashionMNIST", 1, 10),
}
NAMES = ("digits", *DOWNLOADS)


class Images(NamedTuple):
    train: Split
    test: Split
    channels: int
    side: int
    classes: list[str]


def load(name: str, root: Path, side: int) -> Images:
    """`name` is one of `NAMES`, or a folder."""
    if name == "digits":
        return _digits(side)
    return _download(name, root, side) if name in DOWNLOADS else _folder(Path(name), side)


def numbered(count: int) -> list[str]:
    return list(map(str, range(count)))


def _digits(side: int) -> Images:
    """scikit-learn's 1,797 images, enlarged from 8x8, in two halves."""
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    data = load_digits()
    images = F.interpolate(torch.tensor(data.images / 16).float()[:, None], side, mode="bilinear")
    labels = torch.tensor(data.target)
    halves = train_test_split(range(len(labels)), test_size=0.5, stratify=data.target, random_state=0)
    train, test = (Split(TensorDataset(images[half], labels[half])) for half in halves)
    return Images(train, test, 1, side, numbered(10))


def _download(name: str, root: Path, side: int) -> Images:
    from torchvision import datasets, transforms

    kind, channels, classes = DOWNLOADS[name]
    resize, shift = transforms.Resize(side), transforms.RandomCrop(side, padding=side // 8)
    train, test = (
        getattr(datasets, kind)(root, is_train, _to_input(*steps), download=True)
        for is_train, steps in [(True, [resize, shift, transforms.RandomHorizontalFlip()]), (False, [resize])]
    )
    return Images(Split(train), Split(test), channels, side, numbered(classes))


def _folder(folder: Path, side: int) -> Images:
    from torchvision import datasets, transforms

    if not all((folder / part).is_dir() for part in ("train", "val")):
        raise ValueError(
            f"--data {folder} is none of {', '.join(NAMES)}, nor a folder that holds train/ and val/, "
            "each with a folder for each class"
        )
    augment = _to_input(transforms.RandomResizedCrop(side), transforms.RandomHorizontalFlip())
    centre = _to_input(transforms.Resize(side * 8 // 7), transforms.CenterCrop(side))
    train, test = (
        datasets.ImageFolder(folder / part, transform, loader=_upright, is_valid_file=_is_image)
        for part, transform in [("train", augment), ("val", centre)]
    )
    if unmatched := sorted(set(train.classes) ^ set(test.classes)):
        raise ValueError(f"only one of train/ and val/ has the classes {unmatched}; give both the same")
    return Images(Split(train), Split(test), 3, side, train.classes)


def _is_image(path: str) -> bool:
    """macOS leaves a hidden `._name.jpg` beside each file."""
    from torchvision.datasets.folder import is_image_file

    return is_image_file(path) and not Path(path).name.startswith(".")


def _upright(path: str) -> Any:
    from PIL import Image, ImageOps

    with Image.open(path) as image:
        return ImageOps.exif_transpose(image).convert("RGB")


def _to_input(*steps: Any) -> Any:
    from torchvision import transforms

    return transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize(0.45, 0.25)])
