"""A run's folder: its best checkpoints, the user's own files in it, and what it knows of its data."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import train_nerf
import train_srt
from common.core import ranks
from common.core.errors import UserError
from common.core.history import History, Item
from common.data.shapes import folder_clouds, folder_meshes
from common.formats.nmr import read_nmr
from common.formats.posed_photos import read_capture
from common.training.log import Log
from common.training.provenance import fingerprint, shape_contents
from common.training.run import Run, run_folder
from tests.capture_files import opened, write_transforms
from tests.jobs import FIXTURES
from tests.mesh_files import quadrants, write_obj
from tests.scene_files import write_nmr
from tests.wall_captures import captures_in


def job(folder, files=("a",), num_points=2560, **options):
    config = train_srt.Config()
    config.data.num_points = num_points
    return Run(folder, "script", config, History(), list(files), model=torch.nn.Linear(1, 1), **options)


def evaluate(folder, score, max_eval=None, metric="psnr", full_scale=False, held_out="v", **options):
    """One more job, which makes a step and scores it."""
    run = job(folder, **options)
    run.metric = metric
    run.score_on(list(held_out), 10 * len(held_out), full_scale=full_scale)
    run.count_step(1, skipped=False)
    run.save()
    run.save_if_best({metric: score}, max_eval)


def bests(folder, metric="psnr"):
    """model_best.pt's score, and the renamed ones', in order."""
    *others, main = (torch.load(path)["scores"].get(metric) for path in sorted(folder.glob("model_best*.pt")))
    return main, others


@pytest.mark.parametrize(
    "other", [{"max_eval": 1}, {"num_points": 999}, {"full_scale": True}, {"held_out": "w"}, {"held_out": "vw"}]
)
def test_the_best_is_renamed_when_scoring_changes_and_is_never_lost(tmp_path, other):
    for score in (29, 30, 10):
        evaluate(tmp_path, score)
    evaluate(tmp_path, 20, max_eval=500)  # which is all of them
    assert bests(tmp_path) == (30, [])
    for score in (5, 6, 4):
        evaluate(tmp_path, score, **other)
    assert bests(tmp_path) == (6, [30]) and (tmp_path / "model_best.1.pt").exists()
    evaluate(tmp_path, 7)
    assert bests(tmp_path) == (7, [30, 6])


def test_the_best_1nna_is_the_nearest_to_a_half(tmp_path):
    for score in (0.9, 0.55, 0.2, 0.6):
        evaluate(tmp_path, score, metric="1nna")
    assert bests(tmp_path, "1nna") == (0.55, [])


def test_a_released_best_is_compared_with(tmp_path):
    evaluate(tmp_path, 30)
    stored = torch.load(tmp_path / "model_best.pt")
    del stored["scoring"], stored["config"]["data"]["every_input"]
    torch.save(stored, tmp_path / "model_best.pt")
    for score in (10, 31):
        evaluate(tmp_path, score)
        assert bests(tmp_path) == (max(score, 30), [])


def test_a_users_files_in_the_folder_are_kept(tmp_path):
    theirs = [b'{"step": 1}\n', b"seed: 1  # mine\n", b"seed: 2\n", b"my notes\n"]
    (tmp_path / "metrics.jsonl").write_bytes(theirs[0])
    for text in theirs[1:3]:
        (tmp_path / "config.yaml").write_bytes(text)
        Log(run := job(tmp_path), 0).begin(False, None)
    run.save()
    with open(tmp_path / "config.yaml", "ab") as config, open(tmp_path / "metrics.jsonl", "ab") as log:
        config.write(b"# an edit\n")
        log.write(theirs[3])
    theirs.append((tmp_path / "config.yaml").read_bytes())
    for _ in range(2):
        Log(job(tmp_path), 0).begin(False, None)
    kept = [path.read_bytes() for path in tmp_path.glob("*.*") if "original" in path.name or path.suffix == ".jsonl"]
    assert sorted(kept) == sorted(theirs)


def test_a_signal_that_lands_during_the_vote_waits_for_the_next(monkeypatch):
    monkeypatch.setattr(ranks, "signals_received", set())
    monkeypatch.setattr(ranks, "any_rank", lambda flag: ranks.signals_received.add(15) or flag)
    assert [ranks.stop_requested(), ranks.stop_requested()] == [False, True]


def test_a_checkpoint_holds_cpu_tensors(tmp_path, monkeypatch):
    run = job(tmp_path, also_save=lambda: {"elsewhere": [torch.ones(2, device="meta")]})
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: torch.zeros_like(tensor, device="cpu"))
    run.save()
    assert torch.load(tmp_path / "model.pt")["elsewhere"][0].is_cpu


def test_a_run_that_ends_on_non_finite_steps_has_not_finished(tmp_path, capsys):
    log = Log(run := job(tmp_path), 3)
    for skipped in (False, True, True):
        run.count_step(1, skipped)
    run.save(final=True)
    for end in (log.close, job(tmp_path).check_last_steps):
        with pytest.raises(UserError, match="2 non-finite steps in a row at it 3"):
            end()
    assert "finished" not in capsys.readouterr().out


def test_evaluation_takes_the_run_beside_its_config_unless_runs_has_one(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    config = shutil.copytree(FIXTURES / "format_1/srt", Path("some/run")) / "config.yaml"
    assert run_folder(config, None, None, needs_run=True) == config.parent and not capsys.readouterr().err
    shutil.copytree("some/run", "runs/run")
    assert run_folder(config, None, None, needs_run=True) == Path("runs/run")
    assert "the run folder is runs/run" in capsys.readouterr().err


def field_run(folder, root):
    photos = opened(read_capture(root).photos)
    model = torch.nn.Linear(1, 1)
    return Run(
        folder,
        "script",
        train_nerf.Config(),
        History(),
        photos.identities(),
        data_contents=photos.contents(),
        model=model,
    )


@pytest.mark.parametrize("change", [{"fl_x": 71}, {"k1": 0.01}, {"lens": lambda x, y: (9, 9)}])
def test_other_photos_or_lenses_on_the_same_poses_are_other_data(tmp_path, capsys, change):
    field_run(tmp_path / "run", write_transforms(tmp_path / "data")).save()
    for path in write_transforms(tmp_path / "saved again").glob("images/*"):
        Image.open(path).copy().save(path, compress_level=0)
    assert field_run(tmp_path / "run", tmp_path / "saved again").resumed and not capsys.readouterr().err
    with pytest.raises(UserError, match="another data set: 9 of 9"):
        field_run(tmp_path / "run", write_transforms(tmp_path / "other", **change))


def test_other_renders_of_the_same_objects_are_other_data(tmp_path):
    scenes = read_nmr(root := write_nmr(tmp_path / "data"), "train")
    job(tmp_path / "run", scenes.files, data_contents=scenes.contents()).save()
    for path in root.rglob("*.png"):
        Image.new("RGB", (32, 32), "red").save(path)
    with pytest.raises(UserError, match="another data set"):
        job(tmp_path / "run", scenes.files, data_contents=scenes.contents())


@pytest.mark.parametrize("has_marks", [True, False])
def test_shapes_that_were_saved_again_are_known_to_have_been_trained_on(tmp_path, has_marks):
    def save(dtype):
        for number in range(40):
            np.save(tmp_path / f"data/{number}.npy", np.random.default_rng(number).random((20, 3)).astype(dtype))
        return folder_clouds(str(tmp_path / "data"), str(tmp_path / "cache"), ())

    (tmp_path / "data").mkdir()
    shapes, history = save("f8"), History()
    history.record(shapes)
    trained = {cloud.name for cloud in shapes["train"]}
    names = {"data_files": fingerprint(["?"]), "data_names": fingerprint([Path(name).stem for name in trained])}
    history = History(history.state() if has_marks else names)
    again = [cloud for split in save("f4").values() for cloud in split]
    assert {cloud.name for cloud in again if history.has_trained(cloud)} == trained


def test_other_lenses_of_captures_and_other_textures_of_meshes_are_other_data(tmp_path):
    def contents_of(name, focal, turn):
        captures = captures_in([write_transforms(tmp_path / name, fl_x=focal)], "train")
        write_obj(tmp_path / name)
        quadrants().rotate(turn).save(tmp_path / name / "skin.png")
        splits = folder_meshes(str(tmp_path / name), str(tmp_path / "cache"), 4).values()
        return captures.contents(), shape_contents([shape for split in splits for shape in split])

    for number, (first, same, other) in enumerate(
        zip(contents_of("a", 70, 0), contents_of("b", 70, 0), contents_of("c", 35, 90), strict=True)
    ):
        job(tmp_path / f"run{number}", data_contents=first).save()
        assert job(tmp_path / f"run{number}", data_contents=same).resumed
        with pytest.raises(UserError, match="another data set"):
            job(tmp_path / f"run{number}", data_contents=other)


def test_a_run_remembers_files_that_have_left_and_never_trains_on_what_it_held_out():
    a, b, c = (Item(name, (number,), "train") for number, name in enumerate("abc"))
    history = History()
    for splits in ({"train": [a, b], "val": [c]}, {"train": [a]}):
        history.record(splits)
        history = History(history.state(), is_own=True)
    assert history.unseen([b, c], "files") == [c] and history.left_out == 1
    assert history.split_of(c) == "val" and History(history.state()).split_of(c) == "train"
