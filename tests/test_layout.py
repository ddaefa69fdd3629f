"""The packages of common/ stand in layers."""

import ast

import pytest

from tests.jobs import ROOT

LAYERS = ["core", "geometry", "nn", "formats", "data", "evaluation", "training"]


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
