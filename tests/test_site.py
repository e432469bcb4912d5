"""The API page covers every public name, and the site's hook keeps links working."""

import importlib
import pkgutil
import re
import subprocess
import sys
from types import ModuleType

import pytest

import structdrop as sd
from tests.support.processes import ROOT


def public_names(module: ModuleType) -> set[str]:
    """The full names of the classes and functions that a module and its public submodules export."""
    exported = [name for name in getattr(module, "__all__", ()) if callable(getattr(module, name))]
    names = {f"{module.__name__}.{name}" for name in exported}
    for child in pkgutil.iter_modules(getattr(module, "__path__", ())):
        if not child.name.startswith("_"):
            names |= public_names(importlib.import_module(f"{module.__name__}.{child.name}"))
    return names


def test_the_api_page_has_each_public_name_once():
    listed = []
    for name in re.findall(r"(?m)^::: (\S+)$", (ROOT / "docs/api.md").read_text(encoding="utf-8")):
        entry = pkgutil.resolve_name(name)
        listed += [f"{name}.{each}" for each in entry.__all__] if isinstance(entry, ModuleType) else [name]
    assert sorted(listed) == sorted(public_names(sd))


def test_examples_are_under_the_heading_that_mkdocstrings_renders_as_code():
    docstrings = {name: pkgutil.resolve_name(name).__doc__ for name in public_names(sd)}
    assert [name for name, text in docstrings.items() if not re.search(r"Examples:\s+>>> ", text)] == []


@pytest.fixture
def build(tmp_path):
    """Builds a small repository of the given files, with the project's hook and its checks of links."""
    pytest.importorskip("mkdocs")
    settings = (ROOT / "mkdocs.yml").read_text(encoding="utf-8")
    validation = re.search(r"(?m)^validation:\n(  .*\n)+", settings)[0]
    config = (
        f"site_name: test\nuse_directory_urls: false\nhooks: ['{ROOT}/tools/site_links.py']\n{validation}"
    )

    def run(files):
        for name, text in {"mkdocs.yml": config, "CHANGELOG.md": "# Changes", **files}.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text, encoding="utf-8")
        command = [sys.executable, "-m", "mkdocs", "build", "--strict"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    return run


@pytest.mark.slow
def test_linked_files_outside_docs_become_pages(build, tmp_path):
    result = build(
        {
            "docs/index.md": "# Home\n[a](../bench/README.md#usage)",
            "bench/README.md": "# Usage\n[b](../docs/index.md#home) [c](run.py) ![d](plot.svg)",
            "bench/run.py": '"""\n```\n[e](missing.md)\n```\n"""',
            "bench/plot.svg": "<svg/>",
        }
    )
    assert result.returncode == 0, result.stderr
    site = tmp_path / "site"
    assert 'href="repository/bench/index.html#usage"' in (site / "index.html").read_text(encoding="utf-8")
    page = (site / "repository/bench/index.html").read_text(encoding="utf-8")
    assert 'href="../../index.html#home"' in page
    assert 'href="run.py.html"' in page
    assert "[e](missing.md)" in (site / "repository/bench/run.py.html").read_text(encoding="utf-8")
    assert (site / "repository/bench/plot.svg").read_text(encoding="utf-8") == "<svg/>"


@pytest.mark.slow
@pytest.mark.parametrize("link", ["missing.md", "#missing", "../missing.py", "../CHANGELOG.md#missing"])
def test_a_broken_link_fails_the_build(build, link):
    result = build({"docs/index.md": f"# Home\n[a]({link})"})
    assert result.returncode != 0
    assert "missing" in result.stderr
