"""Draw a photo under Dropout, BatchDropBlock, DropBlock and ProbDropBlock, side by side."""

import argparse
import sys
from pathlib import Path

import torch

from .._layers.modules import BatchDropBlock, DropBlock, Dropout, ProbDropBlock


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("photo", type=Path, help="the input image, in any format that Pillow reads")
    parser.add_argument("-o", "--out", type=Path, required=True, help="the image to write, such as out.png")
    parser.add_argument("--p", type=float, default=0.15, help="the fraction to drop (default: %(default)s)")
    parser.add_argument(
        "--block-size",
        type=int,
        default=12,
        help="the side of a block in pixels, after the photo is resized to 256 (default: %(default)s)",
    )
    parser.add_argument("--seed", type=int, default=0, help="the random seed (default: %(default)s)")


def run(photo: Path, out: Path, p: float, block_size: int, seed: int) -> int:
    try:
        from . import pictures

        layers = [Dropout(p), *(kind(p, block_size) for kind in (BatchDropBlock, DropBlock, ProbDropBlock))]
        pictures.check_target(out, photo)
        x = pictures.read(photo)
        torch.manual_seed(seed)
        # Without the rescale, which would only make the picture brighter.
        panels = {type(layer).__name__: x * (layer(x[None].float())[0] != 0) for layer in layers}
        pictures.write({"Original": x, **panels}, out)
    except ImportError as error:
        print(f"show needs Pillow and NumPy ({error}); run: pip install pillow numpy", file=sys.stderr)
        return 2
    except (OSError, ValueError) as error:
        print(f"cannot show {photo}: {error}", file=sys.stderr)
        return 2
    print(f"wrote {out}")
    return 0
