"""The native build, under faults that each test really causes."""

import os
import platform
import shutil
import signal
import sysconfig
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from structdrop import __main__, _backends
from structdrop._backends.interface import Unavailable
from structdrop._backends.native import build, recipes, toolchain
from structdrop._commands import check
from tests.support.processes import ROOT, finish, python, start

USE = """
import torch, structdrop as sd
x = torch.ones(2, 8, 8, 8)
for _ in range(2):
    assert (sd.ProbDropBlock(0.5)(x) == 0).any()
print(sd.backend_for(x))
"""
BUILDING = "structdrop: building"

# root may write anywhere until it gives up this capability.
WITHOUT_PRIVILEGE = (
    ("setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override") if os.geteuid() == 0 else ()
)


def use(cache, **options):
    out, err = python("-c", USE, STRUCTDROP_CACHE=cache, **options)
    return out.strip(), err


def assert_falls_back(outcome, cause, advice):
    backend, err = outcome
    assert backend == "reference"
    assert err.count("UserWarning") == 1
    assert cause in err
    assert advice in err


@pytest.fixture
def built(tmp_path):
    """A cache that holds this machine's binary."""
    (tmp_path / "cache").mkdir()
    shutil.copy(build.ensure_built(recipes.cpu()), tmp_path / "cache")
    return tmp_path / "cache"


@pytest.fixture
def hasty_compiler(tmp_path_factory):
    """It does not optimise, which halves the time of a build."""
    path = tmp_path_factory.mktemp("compiler") / "c++"
    path.write_text(f'#!/bin/sh\nexec {shutil.which("c++")} "$@" -O0\n')
    path.chmod(0o755)
    return path


def test_importing_builds_nothing_and_loads_no_compiler(tmp_path):
    code = "import sys, structdrop; print(sorted({'triton', 'ninja', 'pybind11'} & set(sys.modules)))"
    assert python("-c", code, STRUCTDROP_CACHE=tmp_path) == ("[]\n", "")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_four_ranks_on_a_cold_cache_after_a_killed_build(tmp_path, hasty_compiler, monkeypatch):
    monkeypatch.setenv("CXX", str(hasty_compiler))
    killed = start("-c", USE, STRUCTDROP_CACHE=tmp_path)
    assert BUILDING in killed.stderr.readline()
    while not list(tmp_path.glob("*/build.ninja")):
        time.sleep(0.05)
    time.sleep(0.5)
    killed.kill()  # its compilers live on as orphans
    finish(killed, -signal.SIGKILL)
    assert not list(tmp_path.glob("*.so"))

    ranks = [start("-c", USE, STRUCTDROP_CACHE=tmp_path) for _ in range(4)]
    outputs, errors = zip(*map(finish, ranks), strict=True)
    assert outputs == ("cpu\n",) * 4
    assert [line[: len(BUILDING)] for line in "".join(errors).splitlines()] == [BUILDING]
    assert [path.suffix for path in tmp_path.iterdir() if path.suffix != ".lock"] == [".so"]


@pytest.mark.slow
def test_a_truncated_binary_is_built_again_from_odd_paths_with_no_environment_activated(
    built, tmp_path, hasty_compiler
):
    project, cache = tmp_path / "my project: $1 'a'", built.rename(tmp_path / "my cache $HOME")
    for folder in ("structdrop", "csrc"):
        shutil.copytree(ROOT / folder, project / folder)
    # Only the compiler's own programs are on the PATH: no ninja, and no Python.
    (tools := tmp_path / "my tools").mkdir()
    for tool in ("as", "ld"):
        (tools / tool).symlink_to(shutil.which(tool))
    shutil.copy(hasty_compiler, tools)
    (binary,) = cache.iterdir()
    os.truncate(binary, binary.stat().st_size // 2)

    backend, err = use(cache, cwd=project, PYTHONPATH=None, PATH=tools, VIRTUAL_ENV=None, CXX=None)
    assert (backend, err.count(BUILDING)) == ("cpu", 1)


@pytest.mark.slow
def test_a_read_only_cache_that_is_built_is_used_with_no_compiler(built):
    built.chmod(0o555)
    assert use(built, prefix=WITHOUT_PRIVILEGE, CXX="no-such-compiler") == ("cpu", "")


@pytest.mark.slow
def test_a_cache_that_cannot_be_written(tmp_path):
    tmp_path.chmod(0o555)
    assert_falls_back(use(tmp_path, prefix=WITHOUT_PRIVILEGE), "Permission denied", "Set STRUCTDROP_CACHE")


def test_no_compiler(tmp_path):
    assert_falls_back(use(tmp_path, PATH=tmp_path, CXX=None), "no C++ compiler", "Install g++")


@pytest.mark.slow
def test_a_compiler_that_fails_poisons_nothing(tmp_path):
    assert_falls_back(use(tmp_path, CXX="c++ -fno-such-flag"), "-fno-such-flag", "Set CXX")
    assert [path for path in tmp_path.iterdir() if path.suffix != ".lock"] == []


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("head -c 1 /dev/zero > /dev/full", "the disk filled up"), ("sh -c 'kill -9 $$'", "was killed")],
)
def test_a_machine_that_runs_out_is_not_blamed_on_the_compiler(fault, cause, tmp_path, monkeypatch):
    (compiler := tmp_path / "compiler").write_text(f"#!/bin/sh\n{fault}\nexit 1\n")
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("STRUCTDROP_CACHE", str(tmp_path))
    with pytest.raises(Unavailable, match=cause) as caught:
        build.ensure_built(recipes.cpu())
    assert "Set CXX" not in str(caught.value)


@pytest.mark.slow
def test_no_home_and_a_user_with_no_name():
    nameless = "import pwd; pwd.getpwuid = {}.__getitem__\n"
    unset = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "STRUCTDROP_CACHE", "USER", "LOGNAME"])
    out, err = python("-c", nameless + USE, **unset)
    assert_falls_back((out.strip(), err), "home directory", "Set STRUCTDROP_CACHE")


@pytest.mark.slow
def test_a_node_with_other_vectors_does_not_take_this_ones_binary(built):
    if recipes.cpu().target == "portable":
        pytest.skip("this processor has one kind of vector")
    outcome = use(built, ATEN_CPU_CAPABILITY="default", CXX="no-such-compiler")
    assert_falls_back(outcome, "no-such-compiler", "set CXX")


def test_the_key_covers_target_flags_abi_and_sources(tmp_path, monkeypatch):
    cpu = recipes.cpu()
    flagged = cpu._replace(link=recipes.Command("c++", ("-shared",)))
    others = [flagged, recipes.cuda(80), recipes.cuda(90), *map(recipes.cpu, recipes.cpu_targets())]
    assert len({build.module_name(recipe, "gcc") for recipe in others}) == len(others)

    name = build.module_name(cpu, "gcc")
    monkeypatch.setattr(toolchain, "SOURCES", shutil.copytree(toolchain.SOURCES, tmp_path / "csrc"))
    assert build.module_name(cpu, "gcc") == name
    with monkeypatch.context() as other_python:
        other_python.setattr(sysconfig, "get_config_var", lambda _: ".cpython-399-x86_64-linux-gnu.so")
        assert build.module_name(cpu, "gcc") != name
    with Path(toolchain.SOURCES, "cpu/simd.h").open("a") as header:
        header.write("\n")
    assert build.module_name(cpu, "gcc") != name


def test_a_build_that_hangs_elsewhere_is_not_waited_on_for_ever(tmp_path, monkeypatch):
    monkeypatch.setenv("STRUCTDROP_CACHE", str(tmp_path))
    monkeypatch.setattr(build, "_PATIENCE", 0.2)
    name = build.module_name(recipes.cpu(), toolchain.compiler_family())
    lock = build.filelock.FileLock(tmp_path / f"{name}.lock")
    with lock, pytest.raises(Unavailable, match="another process has been building it"):
        # filelock tells a thread that would wait on itself so, at once.
        ThreadPoolExecutor().submit(build.ensure_built, recipes.cpu()).result()


@pytest.fixture
def other_family(built, tmp_path, monkeypatch):
    """With the `built` cache, CXX claims to be of the other family. Its builds write a dummy file."""
    macro = {"gcc": "__clang__", "clang": "__GNUC__"}[toolchain.compiler_family()]
    (compiler := tmp_path / "c++").write_text(
        f'#!/bin/sh\n[ "$1" = -dM ] && exec echo "#define {macro} 1"\n'
        '[ "$BROKEN" ] && exit 1\nfor last; do :; done\necho dummy > "$last"\n'
    )
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("STRUCTDROP_CACHE", str(built))


def test_each_family_of_compilers_has_its_own_binary(built, other_family, monkeypatch):
    (first,) = built.iterdir()
    assert build.ensure_built(recipes.cpu()).read_text() == "dummy\n"
    monkeypatch.undo()
    monkeypatch.setenv("STRUCTDROP_CACHE", str(built))
    assert build.ensure_built(recipes.cpu()) == first


@pytest.mark.parametrize("compiler", ["false", "true", "no-such-compiler"])
def test_without_a_working_compiler_a_cached_binary_is_used(built, compiler, monkeypatch):
    (binary,) = built.iterdir()
    monkeypatch.setenv("STRUCTDROP_CACHE", str(built))
    monkeypatch.setenv("CXX", compiler)
    assert build.ensure_built(recipes.cpu()) == binary
    assert list(built.iterdir()) == [binary]


def test_if_the_build_fails_another_familys_binary_is_used_with_a_warning(built, other_family, monkeypatch):
    (binary,) = built.iterdir()
    monkeypatch.setenv("BROKEN", "1")
    with pytest.warns(UserWarning, match="a different compiler built.*compilation failed"):
        assert build.load(recipes.cpu()).__name__ == binary.name.split("-")[0]
    with pytest.raises(Unavailable, match="compilation failed"):
        build.ensure_built(recipes.cpu())


@pytest.mark.parametrize("compiler", ["c++", "no-such-compiler"])
def test_on_windows_no_message_advises_a_compiler(compiler, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(platform, "system", lambda: "Windows")
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setenv("STRUCTDROP_CACHE", str(tmp_path))
    monkeypatch.setattr(_backends, "try_load", _backends.try_load.__wrapped__)
    monkeypatch.setattr(_backends, "_defaults", {})
    monkeypatch.setattr(_backends, "_warned", set())
    with pytest.warns(UserWarning, match="falls back to the 'reference' backend") as caught:
        assert _backends.backend_for(torch.ones(1)) == "reference"
    assert __main__.main(["build"]) == 1
    facts = dict(check._facts())
    messages = [caught[0].message, _backends.try_load("cuda", torch.device("cuda", 0))]
    for message in map(str, [*messages, "".join(capsys.readouterr()), facts["c++"], facts["nvcc"]]):
        assert "no native kernels for Windows" in message
        assert [advice for advice in ("g++", "CXX", "CUDA_HOME") if advice in message] == []
    assert not list(tmp_path.iterdir())
