"""The cache of native binaries: find a whole one, or else build it once.

A binary is named for what it was built from and for its own checksum, and gets that name by a rename.
So no lock is needed to read the cache, and a file that was cut short is never loaded.
"""

import hashlib
import importlib.util
import platform
import shutil
import sys
import sysconfig
import tempfile
import warnings
from pathlib import Path
from types import ModuleType

import filelock

from ..folders import cache_folder
from ..interface import Unavailable
from . import toolchain
from .recipes import Recipe

_PATIENCE = 600  # seconds to wait for another process's build

_ANY_FAMILY = "*"  # a glob pattern


def module_name(recipe: Recipe, family: str) -> str:
    """The compiler's family is left out of the hash, so that `_ANY_FAMILY` can match every family."""
    key = hashlib.sha256(repr((recipe, sysconfig.get_config_var("EXT_SUFFIX"), platform.libc_ver())).encode())
    for path in sorted(toolchain.SOURCES.rglob("*")):
        if path.suffix in (".h", ".cpp", ".cuh", ".cu"):
            key.update(path.name.encode() + path.read_bytes())
    return f"{recipe.backend}_{recipe.target}_{key.hexdigest()[:16]}_{family}"


def load(recipe: Recipe) -> ModuleType:
    try:
        path = ensure_built(recipe)
    except Unavailable as error:
        if not (prebuilt := _find(cache_folder(), module_name(recipe, _ANY_FAMILY))):
            raise
        path = prebuilt
        warnings.warn(
            f"structdrop uses {path}, which a different compiler built. With the current compiler, {error}",
            stacklevel=2,
        )
    spec = importlib.util.spec_from_file_location(path.name.split("-")[0], path)
    assert spec is not None
    assert spec.loader is not None
    try:
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except ImportError as error:
        raise Unavailable(
            f"its compiled library could not be loaded ({error}). Delete that file to rebuild it, or set "
            "STRUCTDROP_CACHE to a folder that allows executable files."
        ) from error
    return module


def is_built(recipe: Recipe) -> bool:
    return _find(cache_folder(), module_name(recipe, _ANY_FAMILY)) is not None


def built_architectures() -> set[int]:
    return {int(path.name.split("_")[1].removeprefix("sm")) for path in cache_folder().glob("cuda_sm*.so")}


def ensure_built(recipe: Recipe) -> Path:
    """The binary for the current compiler's family. Without a working compiler, any family's will do."""
    cache, family = cache_folder(), toolchain.compiler_family()
    try:
        if binary := _find(cache, module_name(recipe, family or _ANY_FAMILY)):
            return binary
        name = module_name(recipe, family or "unknown")
        tools = toolchain.find_tools(recipe)
        cache.mkdir(parents=True, exist_ok=True)
        # The kernel drops this lock when its holder dies, so a killed build blocks nobody.
        with filelock.FileLock(cache / f"{name}.lock", timeout=_PATIENCE):
            return _find(cache, name) or _build(recipe, tools, cache, name)
    except filelock.Timeout as error:
        raise Unavailable(
            f"another process has been building it in {cache} for {_PATIENCE} seconds. Stop that process, or "
            "set STRUCTDROP_CACHE to another folder."
        ) from error
    except OSError as error:
        raise Unavailable(
            f"it cannot be built in {cache} ({error}). Set STRUCTDROP_CACHE to a writable folder."
        ) from error


def _checksum(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16]


def _find(cache: Path, name: str) -> Path | None:
    binaries = sorted(cache.glob(f"{name}-*.so"))
    return next((path for path in binaries if path.stem.endswith(f"-{_checksum(path)}")), None)


def _build(recipe: Recipe, tools: dict[str, list[str]], cache: Path, name: str) -> Path:
    print(
        f"structdrop: building the {recipe.backend} backend for {recipe.target}, to be cached in {cache}",
        file=sys.stderr,
    )
    for left_by_a_killed_build in cache.glob(f"{name}.build*"):
        shutil.rmtree(left_by_a_killed_build, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=f"{name}.build", dir=cache, ignore_cleanup_errors=True) as folder:
        binary = toolchain.compile_module(recipe, tools, name, Path(folder))
        return binary.replace(cache / f"{name}-{_checksum(binary)}.so")
