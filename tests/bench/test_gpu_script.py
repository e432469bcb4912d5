"""The GPU script's first stage, rehearsed, and the way from its files to the docs."""

import csv
import re
import shutil

import pytest

from bench.draw import __main__ as draw
from bench.draw import pages, results
from tests.support.processes import ROOT, python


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
def test_the_first_stage_is_rehearsed_and_its_figures_are_not_taken_for_a_gpus(checkout):
    # pytest-benchmark times nothing in a process that takes itself for one of xdist's workers.
    variables = {"CUDA_VISIBLE_DEVICES": "", "PYTEST_XDIST_WORKER": None}
    out, _ = python("bench/run_on_gpu.py", checkout / "out", "headline", **variables)
    for expected in (
        "ProbDropBlock (cpu)",
        "ProbDropBlock, fused (cpu)",
        "torchvision",
        "naive",
        "rehearsal",
    ):
        assert expected in out
    with pytest.raises(SystemExit, match="not measured on a GPU"):
        draw.main([str(checkout / "out")])
    assert not (results.FOLDER / "gpu").exists()
