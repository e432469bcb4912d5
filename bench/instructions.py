"""What ProbDropBlock's GPU kernels would do on sm_90, for each workload. It needs nvcc, and no GPU.

python -m bench.instructions > bench/results/instructions.csv
"""

import argparse
import csv
import math
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import triton

import structdrop as sd
from structdrop._backends.native import toolchain

from .contenders import ours
from .offline import cuda_kernels, triton_kernels
from .offline.sass import Launch
from .offline.trace import trace
from .workloads import Workload, workloads

COMPILERS = {
    "triton": partial(triton_kernels.compile_launches, capability=90),
    "cuda": cuda_kernels.compile_launches,
}


def describe(launches: list[Launch], elements: int) -> dict[str, Any]:
    counts, resources = [trace(each) for each in launches], [each.resources() for each in launches]
    moved = sum(each.loaded + each.stored for each in counts)
    return {
        "launches": len(launches),
        "instructions_an_element": round(sum(each.instructions for each in counts) / elements, 1),
        "bytes_an_element": round(moved / elements, 2),
        "coalescing": round(moved / sum(each.fetched for each in counts), 2),
        "access_bytes": max(counts, key=lambda each: each.loaded + each.stored).width,
        "registers": max(each.registers for each in resources),
        "spilled_bytes": max(each.stack for each in resources),
        "shared_bytes": max(each.shared for each in launches),
    }


def rows(workload: Workload, backend: str) -> Iterator[dict[str, Any]]:
    """No kernel runs, so the tensors' memory is never touched."""
    x, layer, outputs = workload.empty("cpu").requires_grad_(), ours(workload)["ProbDropBlock"], []
    calls = {
        "forward": lambda: outputs.append(layer(x)),
        "backward": lambda: torch.autograd.grad(outputs, x, x),
    }
    if workload.is_headline:
        calls["add_relu"] = lambda: sd.fused.add_relu(layer, x, workload.empty("cpu"))
    version = f"Triton {triton.__version__}" if backend == "triton" else Path(toolchain.version("nvcc")).name
    for direction, call in calls.items():
        row = {"group": workload.group, "workload": workload, "backend": backend, "direction": direction}
        yield row | describe(COMPILERS[backend](call), math.prod(workload.shape)) | {"compiler": version}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the rows with all of these, such as: cuda 7x7")
    words, writer = parser.parse_args().words, None
    for workload in workloads(256):
        for backend in COMPILERS:
            if all(word in f"{workload.group} {workload} {backend}" for word in words):
                for row in rows(workload, backend):
                    if writer is None:
                        writer = csv.DictWriter(sys.stdout, list(row), lineterminator="\n")
                        writer.writeheader()
                    writer.writerow(row)
                    sys.stdout.flush()
    if writer is None:
        parser.error(f"no workload has all of {words}")


if __name__ == "__main__":
    main()
