"""Instructions an element and registers of the Triton kernels on sm_90. It needs no GPU.

python -m bench.instructions > bench/results/instructions.csv
"""

import csv
import sys

import torch
import triton

import structdrop as sd

from .contenders import Workload, workloads
from .offline import Compiled, compile_launches


def launches(workload: Workload) -> list[Compiled]:
    x = workload.activations("cpu")
    return compile_launches(lambda: torch.autograd.grad(sd.ProbDropBlock()(x), x, x), 90)


def main() -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(
        [
            "workload",
            "kernel",
            "instructions_an_element",
            "registers",
            "spilled_bytes",
            "shared_bytes",
            "triton",
        ]
    )
    for workload in workloads(2, (torch.bfloat16, torch.float32)):
        for kernel in launches(workload):
            each = round(kernel.instructions / torch.Size(workload.shape).numel(), 1)
            writer.writerow(
                [
                    workload,
                    kernel.name,
                    each,
                    kernel.registers,
                    kernel.stack,
                    kernel.shared,
                    triton.__version__,
                ]
            )


if __name__ == "__main__":
    main()
