"""What each native backend is built from, and with which flags."""

import platform
from pathlib import Path
from typing import NamedTuple

import torch


class Command(NamedTuple):
    tool: str  # a key of `toolchain.TOOLS`
    flags: tuple[str, ...]


class Recipe(NamedTuple):
    """With the sources, Python's ABI and the compiler's family, this is all that a binary depends on."""

    backend: str
    target: str  # the processor or GPU that it runs on
    sources: tuple[tuple[str, Command], ...]
    link: Command


_COMMON = ("-std=c++17", "-fPIC", "-fvisibility=hidden")

BINDINGS = "bindings.cpp"

# Optimising the bindings takes seconds and gains nothing that a call would show.
_BINDING_FLAGS = (*_COMMON, "-O1")
_WITH_BINDINGS = (BINDINGS, Command("c++", _BINDING_FLAGS))

# These are the parts of -O3 that the kernels gain from. The rest only lengthens the build.
_OPTIMISED = ("-O2", "-ftree-vectorize", "-fpeel-loops")

# Named features, never -march=native, so that the key says exactly where the binary can run.
_AVX2 = ("-mavx2", "-mfma", "-mf16c", "-mpopcnt")
_VECTOR_FLAGS = {
    "avx512": (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"),
    "avx2": _AVX2,
    "portable": (),
}


def cpu_targets() -> tuple[str, ...]:
    """Every target that a processor of this family may need."""
    return tuple(_VECTOR_FLAGS) if platform.machine() == "x86_64" else ("portable",)


def cpu(target: str | None = None) -> Recipe:
    """By default for the vectors that torch itself uses here, which `ATEN_CPU_CAPABILITY` can narrow."""
    if target is None:
        capability = torch.backends.cpu.get_cpu_capability().lower()
        target = capability if capability in cpu_targets() else "portable"
    # -Wno-psabi: wide vectors pass only between inlined functions, so their calling convention is moot.
    compiling, linking = _openmp_flags()
    flags = (*_COMMON, *_OPTIMISED, *compiling, "-Wno-psabi", *_VECTOR_FLAGS[target])
    kernels = Command("c++", flags)
    bindings = Command("c++", (*_BINDING_FLAGS, "-DSD_CPU"))  # which adds attention
    files = ("cpu/backend.cpp", "cpu/causal/causal.cpp", "cpu/attention/attention.cpp")
    sources = (*((file, kernels) for file in files), (BINDINGS, bindings))
    return Recipe("cpu", target, sources, Command("c++", ("-shared", *linking)))


def _openmp_flags() -> tuple[tuple[str, ...], tuple[str, ...]]:
    """For compiling, and for linking."""
    if platform.system() != "Darwin":
        # GNU's runtime, which torch uses. Given -fopenmp, clang would link LLVM's instead.
        return ("-fopenmp",), ("-pthread", "-lgomp")
    # Apple's compiler brings no OpenMP, and a second copy beside torch's would abort, so torch's serves.
    # Its linker also wants to be told that Python's symbols come at load time.
    home = Path(torch.__file__).parent
    return (
        ("-Xpreprocessor", "-fopenmp", f"-I{home / 'include'}"),
        ("-undefined", "dynamic_lookup", f"-L{home / 'lib'}", f"-Wl,-rpath,{home / 'lib'}", "-lomp"),
    )


def architecture_of(gpu: torch.device | int) -> int:
    major, minor = torch.cuda.get_device_capability(gpu)
    return 10 * major + minor


def cuda(architecture: int) -> Recipe:
    """Machine code for one architecture, such as 90, and PTX that newer ones can compile."""
    code = f"-gencode=arch=compute_{architecture},code=[sm_{architecture},compute_{architecture}]"
    flags = ("-std=c++17", "-O2", code, "-Xcompiler=-fPIC,-fvisibility=hidden")
    sources = (("cuda/backend.cu", Command("nvcc", flags)), _WITH_BINDINGS)
    # nvcc links CUDA's runtime statically, so the binary needs only a driver, and not torch's CUDA version.
    return Recipe("cuda", f"sm{architecture}", sources, Command("nvcc", ("-shared", code)))
