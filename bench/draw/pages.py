"""Fills each `<!-- name -->` ... `<!-- end -->` of a page with the table of that name."""

import re
from pathlib import Path

from . import attention, gpu, headline, instructions, probe, speed, study, targets

DOCS = Path(__file__).resolve().parents[2] / "docs"


def redrawn() -> dict[Path, str]:
    pages = {DOCS / "benchmarks.md": speed.tables() | attention.tables() | gpu.tables()}
    pages[DOCS / "study.md"] = study.tables()
    pages[DOCS.parent / "bench/README.md"] = instructions.tables() | {"targets": targets.table()}
    pages[DOCS / "choosing.md"] = probe.tables()
    pages[DOCS.parent / "README.md"] = {"gains": headline.gains(), "headline": headline.text()}
    return {page: _filled(page.read_text(encoding="utf-8"), tables) for page, tables in pages.items()}


def _filled(text: str, tables: dict[str, str]) -> str:
    return re.sub(
        r"(?s)(<!-- ([\w -]+) -->\n).*?(<!-- end -->)",
        lambda found: f"{found[1]}\n{tables[found[2]]}\n\n{found[3]}",
        text,
    )
