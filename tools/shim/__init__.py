"""Builds the CUDA kernels' source for the CPU, on fibers."""

import hashlib
from functools import cache
from pathlib import Path

from structdrop._backends.native import build, recipes, toolchain
from structdrop._backends.native.binding import Native

HERE = Path(__file__).parent


def recipe(*flags):
    _, bindings = recipes.cuda(90).sources
    version = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(HERE.glob("*.[ch]*")))).hexdigest()
    step = recipes.Command(
        "c++", ("-std=c++17", "-fPIC", "-O1", "-fno-strict-aliasing", f"-I{toolchain.SOURCES}", *flags)
    )
    sources = ((str(HERE / "backend.cpp"), step), bindings)
    return recipes.Recipe("shim", version[:8], sources, recipes.Command("c++", ("-shared", *flags)))


@cache
def backend():
    return Native(build.load(recipe()))
