"""Runs each path through the native kernels. It must be started with AddressSanitizer preloaded."""

import os

import torch

import structdrop as sd
from structdrop._backends.native import build, recipes
from structdrop._backends.native.attention import Cpu
from structdrop._backends.native.binding import Native
from structdrop._commands.comparison import compare
from tests.backends.native import cpu_cases, cuda_cases
from tests.support import attention_cases
from tests.support.samples import PATHS, path_input
from tests.support.targets import assert_agrees, standing_in
from tools import shim

# A GPU faults on a misaligned vector, where x86 would not.
FLAGS = ("-fsanitize=address,alignment", "-fno-sanitize-recover=all")


def run_paths(recipe):
    with standing_in("cpu", Native(build.load(recipe))), sd.use_backend("cpu"):
        for layer, shape, dtype in PATHS.values():
            for interleaved in (False, True):
                assert_agrees(layer, path_input(shape, dtype, "cpu", interleaved))


def run_cpu_cases(recipe):
    with standing_in("cpu", Cpu(build.load(recipe))), sd.use_backend("cpu"):
        cpu_cases.agree_on_sequences()


def run_cuda_cases(recipe):
    with standing_in("cuda", Native(build.load(recipe))):
        for case in cuda_cases.cases():
            compare(case, "cuda", torch.device("cpu"))


def run_attention(recipe):
    cases = [*attention_cases.CASES.values(), attention_cases.Case(1, 2, 203, head=5, padded=True)]
    with standing_in("cpu", Cpu(build.load(recipe))), sd.use_backend("cpu"):
        for case in cases:
            for layer in ("ProbDropBlock-batch", "causal-unbounded", "DropBlock"):
                if attention_cases.can_run(layer, case):
                    attention_cases.assert_agrees(attention_cases.LAYERS[layer](), case.arguments())


def sanitized_cpu():
    # The portable code, since the sanitizer cannot see into masked loads and stores.
    cpu = recipes.cpu("portable")
    *kernels, bindings = cpu.sources
    sources = (
        *((source, step._replace(flags=(*step.flags, "-O1", *FLAGS))) for source, step in kernels),
        bindings,
    )
    return cpu._replace(sources=sources, link=cpu.link._replace(flags=(*cpu.link.flags, *FLAGS)))


if __name__ == "__main__":
    torch.manual_seed(0)
    preload = os.environ.pop("LD_PRELOAD")  # the compilers are not under test
    assert "asan" in preload
    run_paths(sanitized_cpu())
    run_cpu_cases(sanitized_cpu())
    run_attention(sanitized_cpu())
    for reverse, shared_bytes in [("0", "232448"), ("1", "2048")]:
        os.environ |= {"SHIM_REVERSED": reverse, "SHIM_SHARED_BYTES": shared_bytes}
        run_paths(shim.recipe(*FLAGS))
        run_cuda_cases(shim.recipe(*FLAGS))
    print("clean")
