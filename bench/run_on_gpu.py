"""Everything that needs a GPU, from a bare checkout, with no network and no install, in under 10 minutes.

    python bench/run_on_gpu.py RESULTS_FOLDER [STAGE ...]
    python -m bench.draw RESULTS_FOLDER

The headline table comes first, and is printed. A step that fails or runs out of time is noted, and the next
one starts. Where torch sees no GPU, this is a rehearsal: the same steps run on the CPU, at small sizes.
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
SECONDS = 560
LACKS_INPUTS = 77  # the study's exit status where the machine has not got its weights or its data

# Each tensor is then an allocation: an overrun lands outside all of them, and workers hoard no memory.
UNCACHED = ("env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1")

# Commands by name. They run side by side.
Step = dict[str, tuple[str, ...]]


class Stage(NamedTuple):
    seconds: int  # when all stages run; what one does not use goes to the next
    steps: list[Step]


def stages(out: Path, gpu: bool) -> dict[str, Stage]:
    """bench/README.md gives the compile times that these seconds rest on."""
    workers = ("-n", str(min(os.cpu_count() or 1, 14)), "--dist=worksteal")

    def bench(file: str, *choice: str, rehearsed: str) -> tuple[str, ...]:
        chosen = choice if gpu else (*choice, "--batch=2", "-k", rehearsed)
        return (*PYTEST, f"bench/test_{file}.py", "--benchmark-columns=median,iqr", *chosen)

    def timed(name: str, command: tuple[str, ...]) -> Step:
        return {name: (*command, f"--csv={out / name}.csv")}

    def compiled_then_timed(name: str, command: tuple[str, ...], *how: str) -> list[Step]:
        """Compiling takes longer than timing, so several processes first fill the caches."""
        warm = (*command, *(how or (*workers, "--batch=2")), "--benchmark-disable")
        return [{f"{name}, compiling": warm}, timed(name, command)]

    one_case = "7x7 and channels_last and bfloat16"
    headline = bench("layers", "-m", "headline", rehearsed=one_case)
    layers = bench("layers", "-m", "not headline", rehearsed=f"{one_case} and not compiled")
    settings = bench("settings", rehearsed=f"{one_case} and triton")
    resnet = bench("models", "-m", "headline", rehearsed="fuse")
    compiled = bench("models", "-k", "test_compiled", rehearsed="test_compiled and Prob")
    models = bench(
        "models", "-m", "not headline", "-k", "not test_compiled", rehearsed="ResNet and F.dropout"
    )
    attention = bench("attention", *("-k", "test_speed or peak or keeps"), rehearsed="test_speed and 128")
    tests = ("-m", "gpu") if gpu else ("tests/backends/test_agreement.py", "-k", "test_each_path and 7x7")
    show = (sys.executable, "-m", "bench.draw.gpu", str(out / "headline.csv"))
    study = ("env", "HF_HUB_OFFLINE=1", sys.executable, "-m", "bench.study.pretrained", str(out))
    long_runs = (*study, "--length=long") if gpu else (*PYTEST, "tests/bench/test_study.py")
    return {
        "headline": Stage(120, [*compiled_then_timed("headline", headline), {"table": show}]),
        "resnet": Stage(45, [timed("resnet", resnet)]),
        # Inductor keeps each batch size apart, so the steps are compiled at their own.
        "compiled": Stage(150, compiled_then_timed("compiled", compiled, "-n", "3")),
        "tests": Stage(150, [{"tests": (*PYTEST, *workers, *tests, "-v")}]),
        "check": Stage(20, [{"check": (sys.executable, "-m", "structdrop", "check")}]),
        "sanitizers": Stage(35, [_sanitizers(gpu)]),
        "attention": Stage(40, [timed("attention", attention)]),
        "settings": Stage(55, compiled_then_timed("settings", settings)),
        "layers": Stage(65, compiled_then_timed("layers", layers)),
        "models": Stage(30, [timed("models", models)]),
        "study": Stage(20, [{"study": long_runs}]),
    }


def _sanitizers(gpu: bool) -> Step:
    """compute-sanitizer is slow, so it gets the small cases of one dtype, which the tests have compiled."""
    program = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
    maps = "strip|planar|interleaved|whole_layer|mean|seed|dilate|scale|apply"
    ours = f"regex=({maps}|padding|tokens|attend|gradient)_kernel"
    parts = {each: ("test_branches.py", f"test_case and {each}-gpu and bfloat16") for each in GPU_BACKENDS}
    parts["attention"] = ("test_attention.py", "test_other_inputs")
    step = {}
    for part, (file, choice) in parts.items():
        tests = (*PYTEST, f"tests/backends/triton/{file}", "-v", "-m", "gpu", "-k", choice)
        for tool in ("memcheck", "racecheck") if gpu else ("found",):
            checked = (*UNCACHED, program, f"--tool={tool}", "--error-exitcode=1", "--kernel-name", ours)
            # With no GPU the tests skip, which shows at least that they are found.
            step[f"{part}, {tool}"] = (*checked, *tests) if gpu else tests
    return step


def run_step(step: Step, out: Path, deadline: float) -> dict[str, str]:
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]),
        "PYTHONUNBUFFERED": "1",
    }
    running = {}
    for name, command in step.items():
        with open(out / f"{name}.log", "w") as log:
            running[name] = subprocess.Popen(
                command, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True
            )
    results = {}
    for name, process in running.items():
        try:
            status = process.wait(max(deadline - time.monotonic(), 0))
            results[name] = {0: "passed", LACKS_INPUTS: "skipped"}.get(status, f"FAILED with status {status}")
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
    chosen = {name: stage for name, stage in every.items() if name in (arguments.stages or every)}
    out.mkdir(parents=True, exist_ok=True)
    summary = [torch.cuda.get_device_name() if gpu else "No GPU: a rehearsal on the CPU"]
    passed = True
    with open(out / "log.txt", "w") as log:
        deadline = start
        for stage_name, stage in chosen.items():
            deadline += SECONDS * stage.seconds / sum(each.seconds for each in chosen.values())
            for step in stage.steps:
                # The headline is what a run is for, so if it is slow, the later stages lose the time.
                limit = start + SECONDS if stage_name == "headline" else deadline
                for name, result in run_step(step, out, limit).items():
                    part = out / f"{name}.log"
                    text = part.read_text(errors="replace")
                    part.unlink()
                    print(f"===== {name} =====\n{text}", file=log, flush=True)
                    summary.append(f"{name:<22}{result}, by {time.monotonic() - start:.0f} s")
                    print(text if name == "table" else summary[-1], flush=True)
                    passed &= result in ("passed", "skipped")
        print("===== summary =====", *summary, sep="\n", file=log)
    print(f"{summary[0]}. The results are in {out}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
