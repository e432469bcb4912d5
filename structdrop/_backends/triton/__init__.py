"""The Triton backend. Triton itself is imported only by `load`."""

import torch

from ..interface import Backend, Unavailable, try_a_launch


def load(device: torch.device) -> Backend:
    try:
        import triton

        from . import entries
    except Exception as error:  # a broken install fails in many ways
        raise Unavailable(f"importing Triton failed ({error!r}). Run `pip install 'triton>=3.6'`.") from error
    if triton.knobs.runtime.interpret and device.type in ("cpu", "cuda"):
        return entries
    if device.type != "cuda":
        raise Unavailable("it needs a CUDA tensor. To run it on a CPU, slowly, set TRITON_INTERPRET=1.")
    try_a_launch(entries, device, "Triton needs a C compiler, Python's headers, and a GPU that it supports.")
    return entries
