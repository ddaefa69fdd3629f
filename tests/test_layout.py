"""The packages of common/ stand in layers, and every released name still imports."""

import ast
import subprocess
import sys
from importlib import import_module

import pytest

import common
from tests.jobs import FIXTURES, ROOT

LAYERS = ["core", "geometry", "nn", "formats", "data", "evaluation", "training", "methods"]


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_every_package_has_a_layer():
    assert {path.parent.name for path in ROOT.glob("common/*/__init__.py")} == set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_package_imports_only_itself_and_earlier_ones(layer):
    allowed = LAYERS[: LAYERS.index(layer) + 1]
    for path in ROOT.glob(f"common/{layer}/*.py"):
        ours = [name for name in imported_names(path) if name.startswith(("common.", "train_"))]
        assert [name for name in ours if name.split(".")[1] not in allowed] == [], path


def test_a_released_path_gives_the_very_same_module():
    for old, new in common.MOVED.items():
        module = import_module(old)
        assert module is import_module(new) and module.__spec__.name == new


def test_every_released_name_imports():
    exec((FIXTURES / "released_imports.txt").read_text(), names := {})
    assert names["ranks"] is import_module("common.core.ranks")


def test_the_table_of_moves_imports_nothing_by_itself():
    code = "import sys, common; print([name for name in sys.modules if name.startswith(('common.', 'torch'))])"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).strip() == "[]"
