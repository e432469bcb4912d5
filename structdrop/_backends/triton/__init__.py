"""The Triton backend. Triton itself is imported only by `load`."""

import torch

from ..._plan import plan_for
from ..._spec import DROPOUT
from ..interface import Backend, Unavailable


def load(device: torch.device) -> Backend:
    try:
        import triton

        from . import launch
    except Exception as error:  # a broken install fails in many ways
        raise Unavailable(f"importing Triton failed ({error!r}). Run `pip install 'triton>=3.6'`.") from error
    if triton.knobs.runtime.interpret and device.type in ("cpu", "cuda"):
        return launch
    if device.type != "cuda":
        raise Unavailable("it needs a CUDA tensor. To run it on a CPU, slowly, set TRITON_INTERPRET=1.")
    try:
        _try_a_launch(launch, device)
    except Exception as error:  # no C compiler, no Python headers, a GPU that is too old, and so on
        raise Unavailable(
            f"a first launch failed ({error!r}). Triton needs a C compiler, Python's headers, "
            "and a GPU that it supports."
        ) from error
    return launch


def _try_a_launch(backend: Backend, device: torch.device) -> None:
    x = torch.zeros(1, 1, 32, dtype=torch.float32, device=device)
    mask, scale, key = x.new_empty(1, 1, 1, dtype=torch.int32), x.new_empty(1, 1), x.new_zeros((), dtype=torch.int64)
    backend.drop(x, x, mask, scale, key, 0.5, plan_for(DROPOUT, (32,)))
