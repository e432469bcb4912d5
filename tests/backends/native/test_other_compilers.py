"""The CPU kernels built with clang, and cross-compiled for 64-bit Arm. `.ci/run` installs both compilers."""

import shutil
import subprocess

import pytest
import torch

from structdrop._backends.native import build, recipes, toolchain
from structdrop._backends.native.attention import Cpu
from structdrop._commands.cases import cases
from structdrop._commands.comparison import compare
from tests.backends.native import sanitized
from tests.support.targets import standing_in

pytestmark = pytest.mark.slow


def use_compiler(name, monkeypatch):
    if not shutil.which(name):
        pytest.skip(f"{name} is not installed")
    monkeypatch.setenv("CXX", name)


def readelf(option, binary):
    return subprocess.check_output(["readelf", "--wide", option, binary], text=True)


def test_clang_agrees_with_the_reference_on_torchs_threads(monkeypatch):
    use_compiler("clang++", monkeypatch)
    recipe = recipes.cpu()
    binary = build.ensure_built(recipe)
    assert "clang version" in readelf("--string-dump=.comment", binary)
    assert "GOMP_parallel" in readelf("--dyn-syms", binary)
    assert "libomp" not in readelf("--dynamic", binary)

    sanitized.run_paths(recipe)
    sanitized.run_cpu_cases(recipe)
    sanitized.run_attention(recipe)
    with standing_in("cpu", Cpu(build.load(recipe))):
        for case in cases():
            if case.fused:
                compare(case, "cpu", torch.device("cpu"))


def test_the_kernels_compile_and_link_for_aarch64(monkeypatch, tmp_path):
    """Without the bindings, which would need the headers of a Python for Arm."""
    use_compiler("aarch64-linux-gnu-g++", monkeypatch)
    recipe = recipes.cpu("portable")
    recipe = recipe._replace(
        sources=tuple(each for each in recipe.sources if each[0] != recipes.BINDINGS),
        link=recipe.link._replace(flags=(*recipe.link.flags, "-Wl,--no-undefined")),
    )
    binary = toolchain.compile_module(recipe, toolchain.find_tools(recipe), "unused", tmp_path)
    assert "AArch64" in readelf("--file-header", binary)
