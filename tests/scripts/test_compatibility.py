"""Files of format version 1, which every later release must open. A new version gets a new folder beside them."""

import json
import shutil

import pytest

from common.data.primitive_sets import fit_folder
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


def test_a_stored_fit_is_found_and_used(tmp_path):
    cache = shutil.copytree(FORMAT_1 / "cache", tmp_path / "cache")
    before = contents(cache)
    (fit,) = fit_folder(FORMAT_1 / "meshes", cache, 4).values()
    assert {path: path.read_bytes() for path in cache.glob("*.pt")} == before and fit.size == 4
