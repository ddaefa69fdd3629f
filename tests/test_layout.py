"""The packages of common/ stand in layers, and every released name still imports."""

import ast
import inspect
import pickle
import pkgutil
import subprocess
import sys
from importlib import import_module

import numpy as np
import pytest
import torch

import common
import train_prior
from common.core.order import random_for
from common.data.cloud_sets import Cloud, draw_points
from tests.jobs import FIXTURES, MODES, ROOT, SCRIPTS, Job, assert_same_bits

RELEASE = "7c9bb04"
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


def test_every_released_call_still_fits_its_function():
    for line in (FIXTURES / "released_signatures.txt").read_text().splitlines():
        name, arguments = line.rstrip(")").split("(")
        released = arguments.replace(",", "").split()
        signature = inspect.signature(pkgutil.resolve_name(name))
        assert list(signature.parameters)[: len(released)] == released, line
        signature.bind(*released)


def test_renamed_arguments_and_fields_answer_to_both_names():
    latents = train_prior.Latents(whole=1, points=2)
    assert latents == train_prior.Latents(global_latent=1, points=2) and latents.whole == latents.global_latent == 1
    assert latents._replace(whole=3) == (3, 2) and pickle.loads(pickle.dumps(latents)) == latents
    cloud = Cloud("a", mark="b", category="", load=lambda: np.ones((5, 3)))
    pieces = [len(draw_points(cloud, 2, random_for(0), **{name: True})) for name in ("whole", "all_points")]
    assert cloud.mark == cloud.identity == "b" and pieces == [3, 3]


@pytest.mark.slow
@pytest.mark.parametrize("name", SCRIPTS + MODES)
def test_a_released_script_trains_to_the_same_weights(tmp_path, name):
    (tmp_path / "released").mkdir()
    for script in SCRIPTS:
        shown = subprocess.run(["git", "show", f"{RELEASE}:train_{script}.py"], cwd=ROOT, capture_output=True)
        if shown.returncode:
            pytest.skip("this copy lacks the release's commit")
        (tmp_path / f"released/train_{script}.py").write_bytes(shown.stdout)
    ours = Job(name, tmp_path / "ours")
    released = Job(name, tmp_path / "theirs", script=tmp_path / "released" / ours.script.name)
    words = ["data.augment=false"] * (name == "vae")  # the release turns all of a batch's patches alike
    ours.run(*words)
    released.run(*words)
    if name == "srt":  # it adds up a block's gradients in another order
        torch.testing.assert_close(ours.checkpoint()["model"], released.checkpoint()["model"], rtol=0, atol=1e-5)
    else:
        assert_same_bits(ours.checkpoint(), released.checkpoint())
