"""The docs' Python samples run."""

import re

import pytest

from bench import tables

from .processes import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SAMPLES = [
    pytest.param(code, id=f"{page.name}-{index}")
    for page in PAGES
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
]


@pytest.mark.parametrize("code", SAMPLES)
def test_sample(code):
    exec(code, {})


def test_the_benchmark_tables_are_those_of_the_results():
    assert tables.PAGE.read_text() == tables.redrawn()
