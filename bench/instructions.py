"""What ProbDropBlock's GPU kernels would do on sm_90, for each workload. It needs nvcc, and no GPU.

python -m bench.instructions > bench/results/instructions.csv
"""

import argparse
import csv
import math
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton

import structdrop as sd
from structdrop._backends.native import toolchain
from tools.offline import cuda_kernels, triton_kernels
from tools.offline.occupancy import occupancy
from tools.offline.sass import Launch
from tools.offline.trace import trace

from .contenders import ours
from .workloads import HEADS, Workload, workloads

COMPILERS = {
    "triton": partial(triton_kernels.compile_launches, capability=90),
    "cuda": cuda_kernels.compile_launches,
}

# Samples and tokens, as in bench/test_attention.py.
_SEQUENCES = ((128, 128), (32, 512), (8, 2048))
_HEAD = 64

Calls = dict[str, Callable[[], object]]


class Subject(NamedTuple):
    """What is counted. No kernel runs, so the tensors' memory is never touched."""

    group: str
    workload: str
    backend: str
    elements: int  # for attention, its scores
    make_calls: Callable[[], Calls]  # by direction, in the order in which they must run


def subjects() -> Iterator[Subject]:
    for workload in workloads(256):
        for backend in COMPILERS:
            elements = math.prod(workload.shape)
            yield Subject(workload.group, str(workload), backend, elements, partial(_layer_calls, workload))
    for samples, tokens in _SEQUENCES:
        name, scores = f"{samples}x{HEADS}x{tokens}x{_HEAD} bfloat16", samples * HEADS * tokens**2
        yield Subject("fused.attention", name, "triton", scores, partial(_attention_calls, samples, tokens))
    # Hidden scores count too, so that this can be compared with the row above.
    causal = partial(_attention_calls, samples, tokens, is_causal=True)
    yield Subject("fused.attention", f"{name} causal", "triton", scores, causal)


def _layer_calls(workload: Workload) -> Calls:
    x, layer, outputs = workload.empty("cpu").requires_grad_(), ours(workload)["ProbDropBlock"], []
    calls = {
        "forward": lambda: outputs.append(layer(x)),
        "backward": lambda: torch.autograd.grad(outputs, x, x),
    }
    if workload.is_headline:
        calls["add_relu"] = lambda: sd.fused.add_relu(layer, x, workload.empty("cpu"))
        terms, sums = (x, workload.empty("cpu").requires_grad_()), []
        calls["branch"] = lambda: sums.append(sd.fused.add_relu(layer, *terms, where="branch"))
        calls["branch backward"] = lambda: torch.autograd.grad(sums, terms, x)
    return calls


def _attention_calls(samples: int, tokens: int, is_causal: bool = False) -> Calls:
    """The heads are interleaved, as a projection leaves them."""
    *inputs, d_out = (
        torch.empty(samples, tokens, HEADS, _HEAD, dtype=torch.bfloat16).transpose(1, 2).requires_grad_()
        for _ in range(4)
    )
    layer, outputs = sd.ProbDropBlock(0.1, layout=sd.AttentionMap()), []
    return {
        "forward": lambda: outputs.append(sd.fused.attention(layer, *inputs, is_causal=is_causal)),
        "backward": lambda: torch.autograd.grad(outputs, inputs, d_out),
    }


def describe(launches: list[Launch], elements: int) -> dict[str, Any]:
    """The columns. Those that neither add up nor have a worst case are the busiest launch's."""
    counts, resources = [trace(each) for each in launches], [each.resources() for each in launches]
    busiest, its_counts = max(zip(launches, counts, strict=True), key=lambda pair: pair[1].instructions)
    registers, _, static_shared = busiest.resources()
    warps, waves = occupancy(busiest.blocks, busiest.threads, registers, busiest.shared + static_shared)
    moved = sum(each.moved for each in counts)
    return {
        "launches": len(launches),
        "instructions_an_element": round(sum(each.instructions for each in counts) / elements, 1),
        "bytes_an_element": round(moved / elements, 2),
        "coalescing": round(moved / sum(each.in_sectors for each in counts), 2),
        "use_of_64_bytes": round(
            sum(each.distinct for each in counts) / sum(each.in_pieces for each in counts), 2
        ),
        "access_bytes": max(counts, key=lambda each: each.moved).width,
        "barriers": max(each.barriers for each in counts),
        "warps_an_sm": warps,
        "waves": round(waves, 2),
        "bytes_in_flight": round(warps * its_counts.in_flight),
        "registers": max(each.registers for each in resources),
        "spilled_bytes": max(each.stack for each in resources),
        "shared_bytes": max(each.shared for each in launches),
    }


def rows(subject: Subject, by_launch: bool) -> Iterator[dict[str, Any]]:
    group, workload, backend, elements, make_calls = subject
    version = f"Triton {triton.__version__}" if backend == "triton" else Path(toolchain.version("nvcc")).name
    for direction, call in make_calls().items():
        row = {"group": group, "workload": workload, "backend": backend, "direction": direction}
        launches = COMPILERS[backend](call)
        if by_launch:
            for launch in launches:
                yield row | {"kernel": launch.name} | describe([launch], elements) | {"compiler": version}
        else:
            yield row | describe(launches, elements) | {"compiler": version}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the rows with all of these, such as: cuda 7x7")
    parser.add_argument("--by-launch", action="store_true", help="a row for each launch, and not their sum")
    options, writer = parser.parse_args(), None
    for subject in subjects():
        if all(word in f"{subject.group} {subject.workload} {subject.backend}" for word in options.words):
            for row in rows(subject, options.by_launch):
                if writer is None:
                    writer = csv.DictWriter(sys.stdout, list(row), lineterminator="\n")
                    writer.writeheader()
                writer.writerow(row)
                sys.stdout.flush()
    if writer is None:
        parser.error(f"no workload has all of {options.words}")


if __name__ == "__main__":
    main()
