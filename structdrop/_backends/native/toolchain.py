"""Runs the compilers."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sysconfig
from contextlib import suppress
from pathlib import Path

import ninja
import pybind11
from ninja.ninja_syntax import Writer, escape

from ..interface import Unavailable
from .recipes import BINDINGS, Command, Recipe

_PACKAGE = Path(__file__).resolve().parents[2]
# A wheel holds csrc/ inside the package; a checkout, beside it.
SOURCES = _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent / "csrc"


# Each family of compilers, with a macro that it defines. Clang also defines GCC's, so it comes first.
_FAMILIES = {"clang": "__clang__", "gcc": "__GNUC__"}


def check_platform() -> None:
    if platform.system() == "Windows":
        raise Unavailable(
            "structdrop has no native kernels for Windows. The slower 'reference' backend works here: set "
            "STRUCTDROP_BACKEND=reference to use it without a warning. For the native kernels, use Linux."
        )


def cxx() -> list[str]:
    command = os.environ.get("CXX") or "c++"
    words = [command] if shutil.which(command) else shlex.split(command)
    if not words or not (program := shutil.which(words[0])):
        install = "Run `xcode-select --install`" if platform.system() == "Darwin" else "Install g++"
        raise Unavailable(f"there is no C++ compiler named {command!r}. {install}, or set CXX to a compiler.")
    return [os.path.abspath(program), *words[1:]]


def compiler_family() -> str | None:
    """The C++ compiler's family, whatever its name. None if it is missing, fails, or is not recognised."""
    with suppress(Unavailable, OSError):
        macros = subprocess.run([*cxx(), "-dM", "-E", "-xc++", "-"], input=b"", capture_output=True).stdout
        return next((name for name, macro in _FAMILIES.items() if macro.encode() in macros.split()), None)
    return None


def find_nvcc() -> str | None:
    """A toolkit that the user names is the only one looked at."""
    if home := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        return shutil.which("nvcc", path=Path(home, "bin").absolute())
    found = shutil.which("nvcc") or shutil.which("nvcc", path="/usr/local/cuda/bin")
    return found and os.path.abspath(found)


def nvcc() -> list[str]:
    if not (program := find_nvcc()):
        raise Unavailable("nvcc was not found. Install the CUDA toolkit, or set CUDA_HOME to its folder.")
    # nvcc takes one program as its host compiler, so a launcher such as ccache, or flags, stay out.
    return [program, "-ccbin", next(word for word in reversed(cxx()) if shutil.which(word))]


TOOLS = {"c++": cxx, "nvcc": nvcc}


def version(tool: str) -> str:
    check_platform()
    command = TOOLS[tool]()
    printed = subprocess.run([*command, "--version"], capture_output=True, text=True, errors="replace").stdout
    return f"{command[0]}, {next(iter(re.findall(r'[0-9]+[.][0-9]+[.][0-9]+', printed)), 'unknown version')}"


def find_tools(recipe: Recipe) -> dict[str, list[str]]:
    if not Path(sysconfig.get_path("include"), "Python.h").is_file():
        raise Unavailable("Python's headers are missing. Install them (on Debian, python3-dev).")
    return {step.tool: TOOLS[step.tool]() for step in (*dict(recipe.sources).values(), recipe.link)}


def compile_module(recipe: Recipe, tools: dict[str, list[str]], name: str, folder: Path) -> Path:
    """Build the Python module `name` in an empty folder."""
    python = (f"-DSD_MODULE={name}", "-I", pybind11.get_include(), "-I", sysconfig.get_path("include"))
    with open(folder / "build.ninja", "w", encoding="utf-8") as file:
        writer = Writer(file, width=10**6)
        writer.rule("run", "$line")

        def add(output: str, inputs: list[str], step: Command, *arguments: str) -> None:
            line = shlex.join([*tools[step.tool], *arguments, *step.flags, "-o", output])
            writer.build(output, "run", inputs, variables={"line": escape(line)})

        objects = [f"{index}.o" for index in range(len(recipe.sources))]
        for output, (source, step) in zip(objects, recipe.sources, strict=True):
            add(output, [], step, "-c", str(SOURCES / source), *(python if source == BINDINGS else ()))
        add("module.so", objects, recipe.link, *objects)

    # By its path: a virtual environment that was not activated is not on PATH.
    program = shutil.which("ninja", path=ninja.BIN_DIR) or "ninja"
    in_english = os.environ | {"LC_ALL": "C"}
    result = subprocess.run(
        [program, "--quiet"], cwd=folder, env=in_english, capture_output=True, text=True, errors="replace"
    )
    if result.returncode != 0:
        log = result.stdout + result.stderr
        last_lines = "\n".join(log.splitlines()[-20:])
        raise Unavailable(f"{_explain_failure(log, 'nvcc' in tools, folder.parent)}.\n{last_lines}")
    return folder / "module.so"


def _explain_failure(log: str, for_gpu: bool, cache: Path) -> str:
    """The cause and the fix. Another compiler does not help if the machine ran out of disk or memory."""
    if re.search("No space left on device|quota exceeded", log):
        return (
            f"the disk filled up during compilation. Free some space in {cache} and in the temporary folder, "
            "or set STRUCTDROP_CACHE and TMPDIR to folders on another disk"
        )
    if re.search("Killed|out of memory|memory exhausted|Cannot allocate memory", log):
        return (
            "the compiler ran out of memory or was killed. Free some memory, and run "
            "`python -m structdrop build`"
        )
    advice = "Set CXX to Apple's clang++" if platform.system() == "Darwin" else "Set CXX to g++ 9 or later"
    if for_gpu:
        advice += ", and CUDA_HOME to a CUDA toolkit that supports this GPU"
    return f"compilation failed. {advice}"
