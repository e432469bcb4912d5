"""The GPU script's limits, its default run rehearsed, and the way from its files to the docs."""

import csv
import re
import shutil
from functools import partial

import pytest
import torch

from bench import run_on_gpu
from bench.draw import __main__ as draw
from bench.draw import pages, results
from structdrop._commands import attention_comparison, comparison
from structdrop._commands.attention_cases import ATTENTION_CASES
from structdrop._commands.cases import cases
from tests.support.processes import ROOT, python
from tools.offline import cuda_kernels
from tools.offline.triton_kernels import compiling_nothing


def write(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(name for row in rows for name in row)))
        writer.writeheader()
        writer.writerows(rows)


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """A copy of the pages and the results, to be drawn on."""
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    shutil.copy(ROOT / "README.md", tmp_path)
    (tmp_path / "bench").mkdir()
    shutil.copy(ROOT / "bench/README.md", tmp_path / "bench")
    shutil.copytree(results.FOLDER, tmp_path / "results", ignore=shutil.ignore_patterns("gpu"))
    monkeypatch.setattr(pages, "DOCS", tmp_path / "docs")
    monkeypatch.setattr(results, "FOLDER", tmp_path / "results")
    return tmp_path


def made_up_results(out, kept=lambda row: True):
    made_up = {
        "device": "cuda",
        "hardware": "Test GPU",
        "device_times_floor": 1.23,
        "share_of_bandwidth": 0.71,
    }
    rows = [
        row | made_up | {"contender": row["contender"].replace("(cpu)", "(triton)")}
        for row in results.read("cpu.csv") + results.read("attention_cpu.csv")
        if kept(row)
    ]
    out.mkdir()
    write(out / "headline.csv", [row for row in rows if row["group"] in ("ResNet-50", "Tails")])
    write(out / "resnet.csv", [row for row in rows if row["workload"].startswith("ResNet-50")])
    write(out / "attention.csv", [row for row in rows if row["group"] == "attention"])
    return str(out)


def test_a_gpus_files_become_the_tables_the_headline_and_the_chart(checkout, capsys):
    chart = (checkout / "docs/images/speed.png").read_bytes()
    draw.main([made_up_results(checkout / "out")])
    assert not capsys.readouterr().out
    benchmarks = (checkout / "docs/benchmarks.md").read_text()
    assert "Test GPU" in benchmarks
    assert re.search(r"\| +1\.23 / [\d.]+ / 71% \|", benchmarks)
    assert (checkout / "README.md").read_text().count("on Test GPU") == 2
    assert (checkout / "docs/images/speed.png").read_bytes() != chart


@pytest.mark.parametrize("lost", ["ProbDropBlock (cpu)", "none", "torch, no dropout"])
def test_a_run_that_lost_a_contender_gives_its_tables_but_no_headline(checkout, capsys, lost):
    draw.main([made_up_results(checkout / "out", lambda row: row["contender"] != lost)])
    assert f"lack {lost.replace('cpu', 'triton')} on " in capsys.readouterr().out
    assert " 1.23 / " in (checkout / "docs/benchmarks.md").read_text()
    assert (checkout / "README.md").read_text().count("on Test GPU") == 1


@pytest.mark.slow
def test_the_default_run_is_rehearsed_and_its_figures_are_not_taken_for_a_gpus(checkout):
    # pytest-benchmark times nothing in a process that takes itself for one of xdist's workers.
    variables = {"CUDA_VISIBLE_DEVICES": "", "PYTEST_XDIST_WORKER": None}
    out, _ = python("bench/run_on_gpu.py", checkout / "out", **variables)
    for expected in (
        "ProbDropBlock (cpu)",
        "ProbDropBlock, fused (cpu)",
        "torchvision",
        "naive",
        "rehearsal",
        "Further runs, to be named after the folder: transformers, compiled",
    ):
        assert expected in out
    with pytest.raises(SystemExit, match="not measured on a GPU"):
        draw.main([str(checkout / "out")])
    assert not (results.FOLDER / "gpu").exists()


def test_every_run_ends_within_ten_minutes_and_the_default_begins_with_correctness(tmp_path):
    runs = run_on_gpu.runs(tmp_path, gpu=True)
    assert max(sum(step.seconds for step in steps) for steps in runs.values()) <= 540
    assert list(runs["headline"][0].commands) == ["correctness"]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not on PATH")
def test_the_sanitizers_watch_every_kernel_and_their_cases_launch_each():
    every = [(comparison, case) for case in cases() if case.name != "64-bit offsets"]
    every += [(attention_comparison, case) for case in ATTENTION_CASES]
    calls = [partial(module.outcome, case) for module, case in every if run_on_gpu.SANITIZED in str(case)]
    cpu = torch.device("cpu")
    with compiling_nothing() as compiled:
        for call in calls:
            call("triton", cpu)
    on_cuda = {
        launch.name for call in calls for launch in cuda_kernels.compile_launches(partial(call, "cuda", cpu))
    }
    assert on_cuda == cuda_kernels.kernel_names()
    assert {name for name, _ in compiled} | on_cuda == run_on_gpu.kernel_names()


ONE_FAULT = """
import torch

def test_before(record):
    record("group", "first", "contender", value=1)

def test_fault():
    def fail():
        raise RuntimeError("CUDA error: an illegal memory access")
    torch.cuda.is_initialized, torch.cuda.synchronize = lambda: True, fail
    fail()

def test_after(record):
    assert not torch.cuda.is_initialized()
    record("group", "second", "contender", value=2)
"""


@pytest.mark.slow
def test_a_fault_on_the_gpu_loses_only_its_own_row(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    (tmp_path / "test_rows.py").write_text(ONE_FAULT)
    options = ("-p", "bench.conftest", "--device=cpu", "--batch=1", f"--rootdir={tmp_path}")
    files = (str(tmp_path / "test_rows.py"), f"--csv={tmp_path}/rows.csv", f"--done={tmp_path}/rows.done")
    step = run_on_gpu.Step(120, {"rows": (*run_on_gpu.PYTEST, *options, *files)})
    ((result, text),) = run_on_gpu.run_step(step, tmp_path).values()
    assert result == "FAILED, with 1 faults on the GPU"
    assert "test_fault broke the GPU's context" in text
    assert [row["workload"] for row in results.read(tmp_path / "rows.csv")] == ["first", "second"]
