"""The processes of a run under `torchrun`. Without it there is one."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

# Making an optimizer imports this, and its default arguments then hold the process group for good. gloo's
# threads would outlive the run, and at times abort Python's exit. So it is imported before there is a group.
import torch.distributed.nn

RANK = int(os.environ.get("RANK", 0))
RANKS = int(os.environ.get("WORLD_SIZE", 1))


def take_device(device: str) -> None:
    """Give each process its own GPU, and raise if the device does not work."""
    if RANKS > 1 and torch.device(device).type == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.zeros(1, device=device)


@contextmanager
def joined(device: str) -> Iterator[None]:
    if RANKS > 1:
        dist.init_process_group(dist.get_default_backend_for_device(device))
    yield
    if RANKS > 1:
        dist.destroy_process_group()


@contextmanager
def one_at_first() -> Iterator[None]:
    """The first process runs the block before the others do, so that it alone downloads."""
    if RANK > 0:
        dist.barrier()
    yield
    if RANK == 0 and RANKS > 1:
        dist.barrier()


def share_buffers(model: torch.nn.Module) -> None:
    """Each process has estimated BatchNorm's statistics from its own samples. All take the first one's."""
    if RANKS > 1:
        for buffer in model.buffers():
            dist.broadcast(buffer, 0)


def merged(ours: dict[str, str]) -> dict[str, str]:
    """One dictionary of what all the processes have."""
    parts = [ours] * RANKS
    if RANKS > 1:
        dist.all_gather_object(parts, ours)
    return {key: value for part in parts for key, value in part.items()}


def say(*lines: str) -> None:
    """Print in the first process. A letter that the terminal lacks is escaped, so that it ends no run."""
    if RANK == 0:
        encoding = sys.stdout.encoding or "utf-8"
        print("\n".join(lines).encode(encoding, "backslashreplace").decode(encoding), flush=True)
