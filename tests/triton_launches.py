"""Prints what forward and backward would launch on a GPU of the given capability, as JSON."""

import json
import sys
from functools import partial

import torch

from bench.memory import peak_bytes
from bench.offline.triton_kernels import compile_launches
from structdrop import _ops
from structdrop._spec import block_spec

from .samples import PATHS, path_input


def live_p(x):
    p = torch.tensor(0.1, dtype=torch.float64)
    return _ops.drop(
        x, None, torch.tensor(1), 0.0, p, None, "NCHW", (), *block_spec(3, "seed", "plane", salient=True)
    )[0]


def cases(capability):
    """Compiling is slow, so the architectures take turns with the memory formats. Each meets every kernel."""
    fused = ["7x7", "14x14", "28x28", "56x56", "64x64, two passes an axis", "ragged"]
    others = ["uniform", "mask for a sample", "dropout", "tiled volume"]
    for index, name in enumerate(fused + others):
        label = f"fused {name}" if name in fused else name
        yield label, *PATHS[name], (index + capability // 10) % 2 == 0
    for name in ["padded heads", "padded attention", "attention dropout"]:
        yield name, *PATHS[name], False
    yield "p in memory", live_p, (2, 8, 4, 4), torch.float32, False


def describe(capability, layer, x):
    launches = []
    call = partial(compile_launches, lambda: torch.autograd.grad(layer(x), x, x), capability)
    peak = peak_bytes(lambda: launches.extend(call()), "cpu")
    return {
        "launches": [(each.name, each.resources().stack) for each in launches],
        "peak_over_input": peak / x.nbytes,
    }


if __name__ == "__main__":
    capability = int(sys.argv[1])
    report = {
        name: describe(capability, layer, path_input(shape, dtype, "cpu", interleaved).requires_grad_())
        for name, layer, shape, dtype, interleaved in cases(capability)
    }
    print(json.dumps(report))
