"""Redraws every table and chart from bench/results."""

import argparse
import shutil
from pathlib import Path

from . import charts, gpu, headline, pages, probe, results


def take_in(folder: Path) -> None:
    """Copy the GPU script's results in. Files of stages that it did not run stay as they are."""
    files = sorted(folder.glob("*.csv"))
    if not files:
        raise SystemExit(f"{folder} has no CSV file; pass the folder that bench/run_on_gpu.py wrote")
    for file in files:
        if any(row.get("device") != "cuda" for row in results.read(file.absolute())):
            raise SystemExit(f"{file} was not measured on a GPU; a rehearsal has nothing to draw")
    (results.FOLDER / gpu.FOLDER).mkdir(exist_ok=True)
    for file in files:
        shutil.copyfile(file, results.FOLDER / gpu.FOLDER / file.name)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.draw", description=__doc__)
    parser.add_argument(
        "folder", nargs="?", type=Path, help="what bench/run_on_gpu.py wrote, to take in first"
    )
    if folder := parser.parse_args(argv).folder:
        take_in(folder)
        parts = {"the layers": headline.layers_lacking(), "attention": headline.attention_lacking()}
        for part, lacking in parts.items():
            if lacking:
                print(f"The README keeps a CPU's figures for {part}. The GPU's lack {'; '.join(lacking)}.")
    for page, text in pages.redrawn().items():
        page.write_text(text, encoding="utf-8")
    charts.draw(pages.DOCS / "images")
    probe.draw(pages.DOCS / "images")


if __name__ == "__main__":
    main()
