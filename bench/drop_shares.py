"""Measures the table of docs/migration.md: the share of a map that each library drops at the same `p`."""

import dropblock
import timm.layers
import torch
import torchvision.ops

import structdrop as sd

LAYERS = {
    "torchvision": torchvision.ops.DropBlock2d,
    "timm": timm.layers.DropBlock2d,
    "dropblock": dropblock.DropBlock2D,
    "`sd.DropBlock`": sd.DropBlock,
}

# The side of the map, the side of a block, and p.
CASES = [
    (56, 5, 0.1),
    (56, 5, 0.5),
    (28, 7, 0.1),
    (14, 7, 0.1),
    (14, 4, 0.1),
    (7, 3, 0.1),
    (7, 7, 0.1),
    (4, 7, 0.2),
]


def share(layer, x):
    try:
        return (layer(x) == 0).double().mean().item()
    except ValueError:  # torchvision's refusal of an even block
        return None


def rows(elements):
    for side, block_size, p in CASES:
        x = torch.ones(elements // side**2, 1, side, side)
        yield (
            f"{side}x{side} | {block_size} | {p}",
            [share(make(p, block_size), x) for make in LAYERS.values()],
        )


if __name__ == "__main__":
    torch.manual_seed(0)
    print("| Map | Block | `p` |", " | ".join(LAYERS), "|")
    print("|---" * (3 + len(LAYERS)) + "|")
    for label, shares in rows(elements=2**24):
        print("|", label, "|", " | ".join("error" if each is None else f"{each:.1%}" for each in shares), "|")
