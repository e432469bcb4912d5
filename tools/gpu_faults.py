"""A pytest plugin that confines a CUDA error to the test that caused it.

After such an error, every later call in the process fails too. So the process ends, with status `POISONED`.
xdist then starts another worker by itself. Without xdist, run the same command again: the tests that are
listed in the file given as `--done` are left out.
"""

import os
import sys
from pathlib import Path

import pytest
import torch

POISONED = 75
RESUMED = pytest.StashKey[bool]()  # whether an earlier process has run some of the tests


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--done", type=Path, help="a file of the tests that have run, to which each is added")


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if (file := config.getoption("done")) and file.exists():
        config.stash[RESUMED] = True
        done = set(file.read_text().splitlines())
        items[:] = [item for item in items if item.nodeid not in done]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo) -> pytest.TestReport:
    report = yield
    if (file := item.config.getoption("done")) and call.when == "setup":
        with file.open("a") as done:
            print(item.nodeid, file=done)
    if error := _sticky_error():
        item.config.pluginmanager.getplugin("capturemanager").suspend(in_=True)
        print(
            f"\n{item.nodeid} broke the GPU's context: {error}\n{report.longreprtext}",
            file=sys.stderr,
            flush=True,
        )
        os._exit(POISONED)
    return report


def _sticky_error() -> RuntimeError | None:
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError as error:
        return error
    return None
