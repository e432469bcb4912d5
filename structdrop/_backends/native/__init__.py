"""The C++ backends, for the CPU and for CUDA. They are built on first use."""

from types import ModuleType

import torch

from ..interface import Backend, Unavailable
from ..smoke_test import try_a_launch
from . import build, recipes, toolchain
from .attention import Cpu
from .binding import Native


def load(name: str, device: torch.device) -> Backend:
    if device.type != name:
        raise Unavailable(
            f"it needs a {name.upper()} tensor. Move the input to that device, or use another backend."
        )
    toolchain.check_platform()
    if name == "cpu":
        return Cpu(build.load(recipes.cpu()))
    if torch.version.hip:
        raise Unavailable("it needs an NVIDIA GPU. On an AMD GPU, install Triton and use its backend.")
    backend = Native(load_cuda(recipes.architecture_of(device)), device.index)
    advice = "If the NVIDIA driver is older than nvcc, update it, or set CUDA_HOME to an older CUDA toolkit."
    try_a_launch(backend, device, advice)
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
