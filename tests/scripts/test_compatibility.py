"""Files of format version 1, which every later release must open. A new version gets a new folder beside them."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from common.data.shapes import fit_folder
from common.formats.primx import read_primitives
from tests.jobs import FIXTURES, Job, contents, untimed

FORMAT_1 = FIXTURES / "format_1"
FULL = FIXTURES / "format_1_full"  # with the keys that were added to that version


@pytest.mark.parametrize("name", ["srt", "nerf", "vae", "prior"])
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


STORED = {  # each run's script, and how many items of its caches are to be found
    "cascade": ("cascade", ""),
    "tsrt": ("srt", ""),
    "sweep": ("srt", ""),
    "field": ("nerf", ""),
    "vae": ("vae", "0 prepared, 5 ready"),
    "primitives": ("prior", "latents: 0 encoded, 5 ready"),
    "text": ("prior", "prompts: 0 encoded, 3 ready"),
}


def stored_job(tmp_path, name, script=None):
    """The stored configs name their data by relative paths."""
    shutil.copytree(FULL, tmp_path, dirs_exist_ok=True)
    folder = (tmp_path / "stored" / name).rename(tmp_path / name)
    return Job(script or STORED[name][0], folder, config=folder / "config.yaml")


@pytest.mark.parametrize("name", [*list(STORED)[:-1], pytest.param("text", marks=pytest.mark.slow)])
def test_a_run_with_all_keys_gives_the_same_evaluation_from_the_same_cache_and_resumes(tmp_path, name):
    job = stored_job(tmp_path, name)
    (kept,) = job.folder.glob("eval/*/scores.json")
    before, cache = json.loads(kept.read_text()), contents(tmp_path / "cache")
    evaluation = job.run("--eval-only")
    scores = json.loads(evaluation.stdout.splitlines()[-1])
    expected = {key: x for key, x in untimed(before["scores"]).items() if "pca" not in key}  # 12 cubes fix few axes
    assert {key: scores[key] for key in expected} == pytest.approx(expected, rel=1e-3)
    fingerprints = {json.loads(path.read_text())["data"]["fingerprint"] for path in job.folder.glob("eval/*/*.json")}
    assert fingerprints == {before["data"]["fingerprint"]}
    assert STORED[name][1] in evaluation.stdout
    assert {path: data for path, data in contents(tmp_path / "cache").items() if path.suffix != ".json"} == cache

    bests = sorted(job.folder.glob("model_best*.pt"))
    resumed = job.run()
    assert "has changed" not in resumed.stderr and "trained on" not in resumed.stderr + evaluation.stderr
    assert "a setting changes" not in resumed.stdout and sorted(job.folder.glob("model_best*.pt")) == bests
    assert [row["it"] for row in job.rows("train")] == list(range(1, 13))
    losses = json.loads((FULL / "last_losses.json").read_text())
    assert job.rows("train")[-1]["loss"] == pytest.approx(losses[name], rel=1e-3)


def test_every_stored_best_can_be_scored(tmp_path):
    job = stored_job(tmp_path, "tsrt")
    paths = list(job.folder.glob("model_best*.pt"))
    assert len(paths) == 2
    for path in paths:
        best = job.checkpoint(path.name)["scores"]
        limit = min(best["max_eval"], 99)
        assert job.scores("--checkpoint", path, "--max-eval", limit)["psnr"] == pytest.approx(best["psnr"], 1e-3)


def test_a_stored_field_renders_without_its_photos(tmp_path):
    job = stored_job(tmp_path, "field")
    shutil.rmtree(tmp_path / "scene")
    job.run("--render", "data.film_frames=2")
    assert [path.name for path in (job.folder / "render").iterdir()] == ["film_2_frames_16x12.mp4"]


def test_the_cascade_in_train_srt_names_its_script(tmp_path):
    job = stored_job(tmp_path, "cascade", script="srt")
    assert "train_cascade.py" in job.refusal()
    transformer = Job("srt", tmp_path / "new")
    assert "train_cascade.py" in transformer.refusal("model.model_type=cascade")
    assert "train_cascade.py" in transformer.refusal("--checkpoint", job.folder / "model.pt", "--eval-only")
