"""The Triton backend. Triton itself is imported only by `load`."""

import torch

from ..interface import Backend, Unavailable
from ..smoke_test import try_a_launch


def load(device: torch.device) -> Backend:
    try:
        import triton

        from .backend import Triton
        from .launcher import ADVICE
    except Exception as error:  # a broken install fails in many ways
        raise Unavailable(
            f"importing Triton failed ({error!r}). Triton requires Linux, where GPU builds of torch "
            "include it. If yours does not, run `pip install 'triton>=3.6'`."
        ) from error
    if triton.knobs.runtime.interpret and device.type in ("cpu", "cuda"):
        return Triton(None)
    if device.type != "cuda":
        raise Unavailable(
            "it needs a CUDA tensor. To use Triton's slow CPU interpreter, set TRITON_INTERPRET=1."
        )
    backend = Triton(device.index)
    try_a_launch(backend, device, ADVICE)
    return backend
