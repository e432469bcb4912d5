"""Everything that needs a GPU, from a bare checkout, with no network and no install.

    python bench/run_on_gpu.py RESULTS_FOLDER [RUN ...]
    python -m bench.draw RESULTS_FOLDER

Each run ends within 10 minutes. The default one checks the commonest kernels, prints the headline table, and
names the other runs. A step that fails or runs out of time is noted, and the next one starts. Where torch
sees no GPU, this is a rehearsal: the same steps run on the CPU, at small sizes.
"""

import argparse
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TextIO

import torch

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from tools.gpu_faults import POISONED  # noqa: E402

PYTEST = (sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "-p", "tools.gpu_faults")
LACKS_INPUTS = 77  # the study's exit status where the machine has not got its weights or its data

# Each tensor is then an allocation: an overrun lands outside all of them, and workers hoard no memory.
UNCACHED = ("env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1")

# compute-sanitizer is slow, so it gets the cases of `check` in this dtype alone.
SANITIZED = "bfloat16"

Command = tuple[str, ...]


class Step(NamedTuple):
    seconds: int  # after which it is stopped
    commands: dict[str, Command]  # by name; they run side by side


def runs(out: Path, gpu: bool) -> dict[str, list[Step]]:
    workers = ("-n", str(min(os.cpu_count() or 1, 14)), "--dist=worksteal", "--max-worker-restart=50")

    def bench(file: str, *choice: str, rehearsed: str) -> Command:
        chosen = choice if gpu else (*choice, "--batch=2", "-k", rehearsed)
        return (*PYTEST, f"bench/test_{file}.py", "--benchmark-columns=median,iqr", *chosen)

    def timed(name: str, command: Command, seconds: int) -> Step:
        return Step(seconds, {name: (*command, f"--csv={out / name}.csv", f"--done={out / name}.done")})

    def compiled_then_timed(name: str, command: Command, seconds: tuple[int, int], *how: str) -> list[Step]:
        """Compiling takes longer than timing, so several processes first fill the caches."""
        warm = (*command, *(how or (*workers, "--batch=2")), "--benchmark-disable")
        return [Step(seconds[0], {f"{name}, compiling": warm}), timed(name, command, seconds[1])]

    def tests(name: str, seconds: int, *choice: str) -> Step:
        rehearsed = ("tests/backends/test_agreement.py", "-k", "test_each_path and 7x7")
        return Step(
            seconds, {name: (*PYTEST, *workers, "-v", *(("-m", "gpu", *choice) if gpu else rehearsed))}
        )

    one_case = "7x7 and channels_last and bfloat16"
    eager = f"{one_case} and not compiled"
    large = "bfloat16 and (tokens or attention or 512x512 or 80x80 or 160x160 or NCDHW) and not compiled"
    show = (sys.executable, "-m", "bench.draw.gpu", str(out / "headline.csv"))
    study = ("env", "HF_HUB_OFFLINE=1", sys.executable, "-m", "bench.study.pretrained", str(out))
    long_runs = (*study, "--length=long") if gpu else (*PYTEST, "tests/bench/test_study.py")
    attention = bench("attention", "-k", "speed or peak or keeps", rehearsed="test_speed and 128")
    compiled = bench("models", "-k", "test_compiled", rehearsed="test_compiled and Prob")
    return {
        "headline": [
            tests("correctness", 90, "tests/backends/test_verification.py", "-k", "triton and not large"),
            *compiled_then_timed(
                "headline", bench("layers", "-m", "headline", rehearsed=one_case), (150, 120)
            ),
            Step(30, {"table": show}),
            timed("resnet", bench("models", "-m", "headline", rehearsed="fuse"), 120),
        ],
        "transformers": [
            *compiled_then_timed("attention", attention, (90, 60)),
            *compiled_then_timed("large", bench("layers", "-k", large, rehearsed=eager), (120, 120)),
            timed("roberta", bench("models", "-k", "RoBERTa", rehearsed="ResNet and F.dropout"), 150),
        ],
        # Inductor keeps each batch size apart, so the steps are compiled at their own.
        "compiled": compiled_then_timed("compiled", compiled, (330, 210), "-n", "3"),
        "kernels": [
            tests("kernels", 400, "tests/backends", "tests/commands"),
            Step(140, {"check": (sys.executable, "-m", "structdrop", "check")}),
        ],
        "tests": [tests("tests", 540, "--ignore=tests/backends", "--ignore=tests/commands")],
        "sanitizers": [
            tests("sanitizers, compiling", 150, *_SANITIZED_FILES, "-k", f"test_case and {SANITIZED}"),
            Step(390, _sanitizers(gpu)),
        ],
        "settings": compiled_then_timed(
            "settings", bench("settings", rehearsed=f"{one_case} and triton"), (300, 240)
        ),
        "layers": compiled_then_timed(
            "layers",
            bench("layers", "-m", "not headline", "-k", f"not ({large})", rehearsed=eager),
            (240, 300),
        ),
        "study": [Step(540, {"study": long_runs})],
    }


_SANITIZED_FILES = ("tests/backends/triton/test_branches.py", "tests/commands/test_check_attention.py")


def kernel_names() -> set[str]:
    """Those of every Triton and CUDA kernel, which all end in `_kernel`."""
    files = [*ROOT.glob("structdrop/_backends/triton/**/*.py"), *ROOT.glob("csrc/cuda/*.cuh")]
    return {name for file in files for name in re.findall(r"\b(\w+_kernel)\(", file.read_text())}


def _sanitizers(gpu: bool) -> dict[str, Command]:
    program = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
    ours = f"regex={'|'.join(sorted(kernel_names()))}"
    commands = {}
    for backend in ("triton", "cuda"):
        for part, file in zip(("layers", "attention"), _SANITIZED_FILES, strict=True):
            tests = (*PYTEST, file, "-v", "-m", "gpu", "-k", f"test_case and {backend}-gpu and {SANITIZED}")
            for tool in ("memcheck", "racecheck") if gpu else ("found",):
                checked = (*UNCACHED, program, f"--tool={tool}", "--error-exitcode=1", "--kernel-name", ours)
                # With no GPU the tests skip, which shows at least that they are found.
                commands[f"{backend} {part}, {tool}"] = (*checked, *tests) if gpu else tests
    return commands


def run_command(command: Command, log: TextIO, deadline: float) -> str:
    """A command that lists the tests that it has done is started again after a fault on the GPU."""
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]),
        "PYTHONUNBUFFERED": "1",
    }
    faults = 0
    while True:
        process = subprocess.Popen(
            command, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True
        )
        try:
            status = process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            _stop(process)
            return "RAN OUT OF TIME"
        if status != POISONED or not any(word.startswith("--done=") for word in command):
            break
        faults += 1
    if faults:
        return f"FAILED, with {faults} faults on the GPU"
    return {0: "passed", LACKS_INPUTS: "skipped"}.get(status, f"FAILED with status {status}")


def run_step(step: Step, out: Path) -> dict[str, tuple[str, str]]:
    """The result and the output of each command."""
    deadline = time.monotonic() + step.seconds

    def run(name: str) -> tuple[str, str]:
        path, done = out / f"{name}.log", out / f"{name}.done"
        for earlier in (done, out / f"{name}.csv"):
            earlier.unlink(missing_ok=True)
        with path.open("w") as log:
            result = run_command(step.commands[name], log, deadline)
        text = path.read_text(errors="replace")
        path.unlink()
        done.unlink(missing_ok=True)
        return result, text

    with ThreadPoolExecutor(len(step.commands)) as threads:
        return dict(zip(step.commands, threads.map(run, step.commands), strict=True))


def _stop(process: subprocess.Popen[bytes]) -> None:
    """An interrupt first, on which pytest reports the failures so far."""
    os.killpg(process.pid, signal.SIGINT)
    try:
        process.wait(3)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("out", type=Path, help="the folder for log.txt and the CSV files")
    parser.add_argument("runs", nargs="*", default=["headline"], help="their names, or 'all'")
    arguments = parser.parse_args()
    out, start, gpu = arguments.out.resolve(), time.monotonic(), torch.cuda.is_available()
    every = runs(out, gpu)
    chosen = list(every) if arguments.runs == ["all"] else arguments.runs
    if unknown := set(chosen) - set(every):
        parser.error(f"there is no run {min(unknown)!r}; choose from {', '.join(every)}")
    out.mkdir(parents=True, exist_ok=True)
    summary = [torch.cuda.get_device_name() if gpu else "No GPU: a rehearsal on the CPU"]
    passed = True
    with open(out / "log.txt", "a") as log:
        for step in (step for run in chosen for step in every[run]):
            for name, (result, text) in run_step(step, out).items():
                print(f"===== {name} =====\n{text}", file=log, flush=True)
                summary.append(f"{name:<28}{result}, by {time.monotonic() - start:.0f} s")
                print(text if name == "table" else summary[-1], flush=True)
                passed &= result in ("passed", "skipped")
        print("===== summary =====", *summary, sep="\n", file=log)
    print(f"{summary[0]}. The results are in {out}")
    if further := [name for name in every if name not in chosen]:
        print(f"Further runs, to be named after the folder: {', '.join(further)}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
