"""Files of format version 1, which every later release must open. A new version gets a new folder beside them."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from common.data.primitive_sets import fit_folder
from common.formats.primx import read_primitives
from tests.jobs import FIXTURES, SCRIPTS, Job, contents, untimed

FORMAT_1 = FIXTURES / "format_1"


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_stored_run_scores_as_it_did_and_resumes(tmp_path, name):
    job = Job(name, shutil.copytree(FORMAT_1 / name, tmp_path / "run"), config=tmp_path / "run/config.yaml")
    stored = job.rows("val")[-1]
    job.run("--evalnow")
    again = [row for row in job.rows("val") if row["it"] == stored["it"]][-1]
    scores = {key: value for key, value in untimed(stored).items() if key != "split"}
    assert {key: again[key] for key in scores} == pytest.approx(scores, rel=1e-2, abs=1e-5)
    assert [row["it"] for row in job.rows("train")] == list(range(1, 13))
    losses = json.loads((FORMAT_1 / "last_losses.json").read_text())
    assert job.rows("train")[-1]["loss"] == pytest.approx(losses[name], rel=0.05)


def test_a_stored_fit_opens_and_stays_but_its_colours_may_be_wrong_so_the_mesh_is_fitted_again(tmp_path):
    cache = shutil.copytree(FORMAT_1 / "cache", tmp_path / "cache")
    before = contents(cache)
    (fit,) = fit_folder(FORMAT_1 / "meshes", cache, 4).values()
    (stored,) = before
    assert before.items() < contents(cache).items() and Path(fit.file) != stored
    torch.testing.assert_close(read_primitives(stored), read_primitives(Path(fit.file)), rtol=0, atol=2e-3)
