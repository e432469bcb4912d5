"""The C++ backends, for the CPU and for CUDA. They are built on first use."""

from types import ModuleType

import torch

from ..interface import Backend, Unavailable
from ..smoke_test import try_a_launch
from . import build, recipes
from .attention import Cpu
from .binding import Native


def load(name: str, device: torch.device) -> Backend:
    if device.type != name:
        raise Unavailable(f"it needs a {name.upper()} tensor. Move the input, or choose another backend.")
    if name == "cpu":
        return Cpu(build.load(recipes.cpu()))
    if torch.version.hip:
        raise Unavailable("it needs an NVIDIA GPU. Install Triton, which serves AMD's too.")
    backend = Native(load_cuda(recipes.architecture_of(device)), device.index)
    cure = "The driver must be as new as the nvcc that built it; set CUDA_HOME to an older toolkit."
    try_a_launch(backend, device, cure)
    return backend


def load_cuda(architecture: int) -> ModuleType:
    """The binary for this GPU. If none can be built, one built ahead for an older GPU runs here too."""
    try:
        return build.load(recipes.cuda(architecture))
    except Unavailable:
        for older in sorted(build.built_architectures(), reverse=True):
            if older < architecture and build.is_built(recipes.cuda(older)):
                return build.load(recipes.cuda(older))
        raise
