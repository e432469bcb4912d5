"""The Triton backend. Triton itself is imported only by `load`."""

import torch

from ..interface import Backend, Unavailable
from ..smoke_test import try_a_launch


def load(device: torch.device) -> Backend:
    try:
        import triton

        from .backend import Triton
        from .launcher import CURE
    except Exception as error:  # a broken install fails in many ways
        raise Unavailable(
            f"importing Triton failed ({error!r}). A GPU build of torch for Linux brings its own; "
            "without one, run `pip install 'triton>=3.6'`."
        ) from error
    if triton.knobs.runtime.interpret and device.type in ("cpu", "cuda"):
        return Triton(None)
    if device.type != "cuda":
        raise Unavailable("it needs a CUDA tensor. To run it on a CPU, slowly, set TRITON_INTERPRET=1.")
    backend = Triton(device.index)
    try_a_launch(backend, device, CURE)
    return backend
