"""Everything that needs a GPU, from a bare checkout, with no network and no install, in under 8 minutes.

    python bench/run_on_gpu.py RESULTS_FOLDER [STAGE ...]

A step that fails or runs out of time is noted, and the next one starts. Where torch sees no GPU, this is
a rehearsal: the same steps run on the CPU, at small sizes.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import torch

ROOT = Path(__file__).resolve().parents[1]
PYTEST = (sys.executable, "-m", "pytest", "-p", "no:cacheprovider")
GPU_BACKENDS = ("triton", "cuda")
SECONDS = 460

# Each tensor is then an allocation: an overrun lands outside all of them, and workers hoard no memory.
UNCACHED = ("env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1")


class Step(NamedTuple):
    name: str
    command: tuple[str, ...]


class Stage(NamedTuple):
    share: int  # of the time; what a stage does not use goes to the next
    steps: list[Step]  # they run side by side


def stages(out: Path, gpu: bool) -> dict[str, Stage]:
    # A worker holds a CUDA context. The tests that hold gigabytes are a group, and take turns.
    workers = ("-n", str(min(os.cpu_count() or 1, 12)))
    chosen = ("-m", "gpu") if gpu else ("tests/test_agreement.py", "-k", "test_each_path and (7x7 or volume)")
    tests = (*PYTEST, *workers, "--dist=loadgroup", *chosen, "-v")
    sanitizers = [_sanitizer(tool, name, gpu) for tool in ("memcheck", "racecheck") for name in GPU_BACKENDS]

    # Compiling takes longer than timing, so the caches are filled first, by several processes at once.
    slow_to_compile = "triton or compiled or test_setting" if gpu else "7x7 and cpu"
    warm = (*UNCACHED, *_bench(gpu, "bench"), *workers, "--benchmark-disable", "-k", slow_to_compile)

    def timed(name: str, rehearsed: str, *prefix: str) -> list[Step]:
        command = (*_bench(gpu, f"bench/test_{name}.py"), f"--csv={out / name}.csv")
        return [Step(name, command if gpu else (*prefix, *command, "-k", rehearsed))]

    one_case = "7x7 and channels_last and bfloat16"
    return {
        "tests": Stage(30, [Step("tests", tests)]),
        "check": Stage(5, [Step("check", (sys.executable, "-m", "structdrop", "check"))]),
        "sanitizers": Stage(8, sanitizers),
        "warm": Stage(17, [Step("warm", warm)]),
        "settings": Stage(7, timed("settings", f"{one_case} and not SD_", "env", "TRITON_INTERPRET=1")),
        "layers": Stage(23, timed("layers", one_case)),
        "models": Stage(10, timed("models", "ResNet and ProbDropBlock")),
    }


def _bench(gpu: bool, path: str) -> tuple[str, ...]:
    return (*PYTEST, path, "--benchmark-columns=median,iqr", *(() if gpu else ("--batch=2",)))


def _sanitizer(tool: str, backend: str, gpu: bool) -> Step:
    """compute-sanitizer is slow, so it gets one small test of each path through the kernels."""
    tests = (*PYTEST, "tests/test_agreement.py", "-v", "-k", f"test_each_path and {backend}-gpu")
    if not gpu:  # there the tests skip, which shows at least that they are found
        return Step(f"{tool}-{backend}", tests)
    program = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
    options = (
        f"--tool={tool}",
        "--error-exitcode=1",
        "--kernel-name",
        "regex=(fused|mean|share|seed|dilate|scale|apply|padding|tokens)_kernel",
    )
    return Step(f"{tool}-{backend}", (*UNCACHED, program, *options, *tests))


def run_stage(steps: list[Step], out: Path, deadline: float) -> dict[str, str]:
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]),
        "PYTHONUNBUFFERED": "1",
    }
    running = {}
    for step in steps:
        with open(out / f"{step.name}.log", "w") as log:
            running[step.name] = subprocess.Popen(
                step.command, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True
            )
    results = {}
    for name, process in running.items():
        try:
            status = process.wait(max(deadline - time.monotonic(), 0))
            results[name] = "passed" if status == 0 else f"FAILED with status {status}"
        except subprocess.TimeoutExpired:
            _stop(process)
            results[name] = "RAN OUT OF TIME"
    return results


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
    parser.add_argument("stages", nargs="*", help="give all the time to these stages")
    arguments = parser.parse_args()
    out, start, gpu = arguments.out.resolve(), time.monotonic(), torch.cuda.is_available()
    every = stages(out, gpu)
    if unknown := set(arguments.stages) - set(every):
        parser.error(f"there is no stage {min(unknown)!r}; choose from {', '.join(every)}")
    chosen = [stage for name, stage in every.items() if name in (arguments.stages or every)]
    out.mkdir(parents=True, exist_ok=True)
    summary = [torch.cuda.get_device_name() if gpu else "No GPU: a rehearsal on the CPU"]
    passed = True
    with open(out / "log.txt", "w") as log:
        deadline = start
        for stage in chosen:
            deadline += SECONDS * stage.share / sum(each.share for each in chosen)
            for name, result in run_stage(stage.steps, out, deadline).items():
                part = out / f"{name}.log"
                print(f"===== {name} =====\n{part.read_text(errors='replace')}", file=log, flush=True)
                part.unlink()
                summary.append(f"{name:<18}{result}, by {time.monotonic() - start:.0f} s")
                print(summary[-1], flush=True)
                passed &= result == "passed"
        print("===== summary =====", *summary, sep="\n", file=log)
    print(f"{summary[0]}. The results are in {out}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
