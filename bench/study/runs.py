"""Carries out a study's runs, and keeps their results in a CSV file from which it can go on."""

import csv
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

Row = dict[str, Any]


def carry_out(runs: list[Row], function: Callable[[Row], Row], path: Path, jobs: int) -> list[Row]:
    """Append to the file each of the runs that it lacks, and return all its rows."""

    def rows() -> list[Row]:
        return list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []

    done = [row.items() for row in rows()]
    left = [run for run in runs if not any({(k, str(v)) for k, v in run.items()} <= row for row in done)]
    path.parent.mkdir(parents=True, exist_ok=True)
    os.environ.update(OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
    with ProcessPoolExecutor(jobs, get_context("spawn")) as pool:
        for count, row in enumerate(pool.map(function, left), 1):
            with path.open("a", newline="") as file:
                writer = csv.DictWriter(file, row, lineterminator="\n")
                if file.tell() == 0:
                    writer.writeheader()
                writer.writerow(row)
            print(f"{count} of {len(left)}:", *row.values(), flush=True)
    return rows()
