"""Finds out whether a GPU backend can launch anything at all."""

import torch

from .._core.frames import Frame, Strides
from .._core.geometry import geometry_for
from .._core.masks import Planes
from .._core.spec import DROPOUT
from .._core.torch_internals import real_tensors
from .first_use import on_trial
from .interface import Backend, Job, Operands, Unavailable, is_out_of_memory


def try_a_launch(backend: Backend, device: torch.device, advice: str) -> None:
    """A GPU backend can import and yet not run. Find that out before it is named as the default."""
    strides, one = Strides(0, 0, 1), Planes(1, 1)
    frame = Frame(
        samples=1, channels=1, size=32, interleaved=False, row=0, sequence=False, x=strides, y=strides
    )
    job = Job(frame, torch.float32, True, one, one, padded=False, geometry=geometry_for(DROPOUT, (32,)))
    try:
        with real_tensors(), on_trial():  # nothing reads the result
            x = torch.zeros(1, 1, 32, dtype=torch.float32, device=device)
            mask = x.new_empty(1, 1, 1, dtype=torch.int32)
            key = x.new_zeros((), dtype=torch.int64)
            backend.drop(job)(Operands(x, x, mask, x.new_empty(one), key=key, seed_rate=0.5))
    except Exception as error:  # compilers and drivers fail in many ways
        if isinstance(error, Unavailable) or is_out_of_memory(error):
            raise
        raise Unavailable(f"a test kernel failed to launch ({error!r}). {advice}") from error
