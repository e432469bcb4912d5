"""Photos to and from `(3, H, W)` tensors of bytes. Pillow is optional, so this is imported only when used."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont, ImageOps
from torch import Tensor

_SIDE, _GAP, _CAPTION, _NARROWEST = 256, 8, 28, 140  # pixels


def check_target(out: Path, photo: Path) -> None:
    if Image.registered_extensions().get(out.suffix.lower()) not in Image.SAVE:
        raise ValueError(f"{out} does not have an image file extension; use .png")
    if out.exists() and out.samefile(photo):
        raise ValueError("-o would overwrite the photo; choose another name")


def read(path: Path) -> Tensor:
    """Upright, on white where it is transparent, and with a longer side of `_SIDE`."""
    try:
        with Image.open(path) as opened:
            photo = ImageOps.exif_transpose(opened)
    except Image.UnidentifiedImageError:
        raise ValueError("Pillow cannot read this format; save it as JPEG or PNG") from None
    except Image.DecompressionBombError as error:
        raise ValueError(f"{error} Save a smaller copy.") from None
    if photo.mode.startswith(("I", "F")):  # grey of over 8 bits, which `convert` would clip to white
        levels = np.asarray(photo, dtype=np.float32)
        photo = Image.fromarray(levels * (255 / (levels.max() or 1)))
    photo = Image.alpha_composite(Image.new("RGBA", photo.size, "white"), photo.convert("RGBA"))
    width, height = (max(round(side * _SIDE / max(photo.size)), 1) for side in photo.size)
    return torch.from_numpy(np.array(photo.convert("RGB").resize((width, height)))).movedim(-1, 0)


def write(panels: dict[str, Tensor], path: Path) -> None:
    """In a row, each over its name."""
    _, height, width = next(iter(panels.values())).shape
    step = max(width, _NARROWEST) + _GAP
    sheet = Image.new("RGB", (step * len(panels) + _GAP, _GAP + height + _CAPTION), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(16)
    for index, (name, pixels) in enumerate(panels.items()):
        middle = index * step + (step + _GAP) // 2
        sheet.paste(Image.fromarray(pixels.movedim(0, -1).numpy()), (middle - width // 2, _GAP))
        pen.text((middle, _GAP + height + _CAPTION // 2), name, "black", font, anchor="mm")
    sheet.save(path)
