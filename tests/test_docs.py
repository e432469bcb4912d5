"""The docs' samples run, and their tables, links and quoted messages are current."""

import ast
import doctest
import inspect
import re

import pytest
import torch

import structdrop as sd
from bench.draw import pages
from tests.support.processes import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "bench/README.md"])
DOWNLOADS_OR_NEEDS_AN_EXTRA = re.compile("AutoModel|diffusers")
SAMPLES = [
    pytest.param(
        code,
        id=f"{page.name}-{index}",
        marks=[pytest.mark.slow] * bool(DOWNLOADS_OR_NEEDS_AN_EXTRA.search(code)),
    )
    for page in PAGES
    for index, code in enumerate(
        re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    )
]


@pytest.mark.parametrize("code", SAMPLES)
def test_sample(code):
    exec(code, {})


NAMESPACES = [sd, sd.functional, sd.fused, *(getattr(sd.compat, name) for name in sd.compat.__all__)]
PUBLIC = [getattr(namespace, name) for namespace in NAMESPACES for name in namespace.__all__]


@pytest.mark.parametrize("member", list(filter(callable, PUBLIC)), ids=lambda each: each.__qualname__)
def test_help_names_each_argument_and_has_an_example_that_runs(member):
    text = inspect.getdoc(member)
    arguments = [each for each in inspect.signature(member).parameters if each != "kwargs"]
    assert [name for name in arguments if not re.search(rf"\b{name}\b", text)] == []
    example = doctest.DocTestParser().get_doctest(text, {"torch": torch, "sd": sd}, member.__name__, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert (failed, attempted > 0) == (0, True)


def test_the_tables_are_those_of_the_results():
    for page, text in pages.redrawn().items():
        assert page.read_text(encoding="utf-8") == text


def test_the_troubleshooting_page_quotes_real_messages():
    """Each starts a row of a table. An ellipsis stands for a part that varies."""
    strings = [
        "…".join(part.value for part in ast.walk(node) if isinstance(getattr(part, "value", None), str))
        for file in (ROOT / "structdrop").rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8")))
        if isinstance(node, ast.JoinedStr | ast.Constant)
    ]
    page = (ROOT / "docs/troubleshooting.md").read_text(encoding="utf-8")
    quotes = re.findall(r"(?m)^\| `([^`]+)` \|", page)
    assert quotes
    assert [quote for quote in quotes if not any(quote in each for each in strings)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.is_file()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
