"""Compile the CPU kernels ahead of time. If nvcc is found, also compile CUDA for TORCH_CUDA_ARCH_LIST."""

import os
import re
import sys

import torch

from .._backends.interface import Unavailable
from .._backends.native import build, recipes, toolchain

# Names that torch takes in TORCH_CUDA_ARCH_LIST.
_FAMILIES = {
    "Volta": (70,),
    "Turing": (75,),
    "Ampere": (80, 86),
    "Ada": (89,),
    "Hopper": (90,),
    "Blackwell": (100, 120),
}


def run() -> int:
    try:
        toolchain.check_platform()
    except Unavailable as error:
        print(error, file=sys.stderr)
        return 1
    # An image seldom runs on the processor that built it, so it gets every vector width.
    wanted = [recipes.cpu(target) for target in recipes.cpu_targets()]
    if toolchain.find_nvcc():
        try:
            wanted += map(recipes.cuda, architectures(os.environ.get("TORCH_CUDA_ARCH_LIST", "")))
        except ValueError as error:
            print(f"structdrop: {error}", file=sys.stderr)
            return 2
    else:
        print("cuda: skipped, since nvcc was not found. Set CUDA_HOME to a CUDA toolkit to build it.")
    status = 0
    for recipe in wanted:
        try:
            print(f"{recipe.backend} for {recipe.target}: {build.ensure_built(recipe)}")
        except Unavailable as error:
            print(f"{recipe.backend} for {recipe.target} failed: {error}", file=sys.stderr)
            status = 1
    return status


def architectures(listed: str) -> list[int]:
    """Those in the list; or else those of this machine's GPUs; or else 8.0 and 9.0."""
    found: set[int] = set()
    for entry in re.findall(r"[^;,\s]+", listed):
        name = entry.removesuffix("+PTX")  # every binary carries PTX
        if number := re.fullmatch(r"(\d+)\.(\d)[af]?", name):
            found.add(int(number[1] + number[2]))
        elif name in _FAMILIES:
            found.update(_FAMILIES[name])
        else:
            raise ValueError(f"TORCH_CUDA_ARCH_LIST has an invalid entry, {entry!r}; use the form '8.0;9.0'")
    present = (recipes.architecture_of(index) for index in range(torch.cuda.device_count()))
    return sorted(found or set(present) or {80, 90})
