"""Imports run one way."""

import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name

from tests.support.processes import ROOT


def test_no_modules_of_attach_import_each_other():
    files = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts): path
        for path in ROOT.glob("structdrop/_attach/**/*.py")
    }
    imports = {name.removesuffix(".__init__"): set() for name in files}
    for name, path in files.items():
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                source = resolve_name("." * node.level + (node.module or ""), name.rpartition(".")[0])
                parts = {f"{source}.{each.name}" for each in node.names} & imports.keys()
                imports[name.removesuffix(".__init__")] |= parts or {source} & imports.keys()
    assert len(list(TopologicalSorter(imports).static_order())) == len(files)  # a cycle raises
