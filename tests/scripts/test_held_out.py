"""A held-out score is held out, whatever happens to the files and wherever the weights come from."""

import json
import shutil

import numpy as np
import pytest
import torch
import trimesh
from PIL import Image

from common import compare
from common.evaluation.scorecard import read_csv
from tests.jobs import Job, finish
from tests.scene_files import write_clevr_tr, write_msn, write_nmr, write_re10k
from tests.scripts.test_compatibility import stored_job
from tests.wall_captures import wall_cameras, write_capture

BRIEF = ("--exit-after", 1)
FEW_VIEWS = ("data.num_input_views=2", "data.num_target_views=2")
FILES = {"cascade": (), "nerf": ("data.format=auto",), "vae": ("data.dataset=meshes", "data.num_prims=4")}
FILES |= {"prior": ("data.dataset=shapes",)}
slow = pytest.mark.slow


def scored(job, *words):
    """The names of the items that an evaluation scores, and how many it leaves out."""
    shutil.rmtree(job.folder / "eval", ignore_errors=True)
    job.run("--eval-only", *words)
    (place,) = job.folder.glob("eval/*")
    rows = read_csv(place / "items.csv")
    column = next(name for name in ("shape", "scene", "view") if name in rows[0])
    names = {row[column] for row in rows}
    names = {row["view"] for row in rows} if names == {"wall"} else names
    return sorted(names), json.loads((place / "scores.json").read_text())["left_out"]


def photos(*numbers):
    return [f"images/{number:02d}.png" for number in numbers]


def wall(folder, count=12, seed=0, **lists):
    write_capture(folder, wall_cameras(count, (24, 32)), seed)
    top = json.loads((folder / "transforms.json").read_text())
    (folder / "transforms.json").write_text(json.dumps(top | lists))
    return folder


def mesh(number):
    return trimesh.convex.convex_hull(np.random.default_rng(number).normal(size=(9, 3)))


def write_item(script, place, number):
    """A capture, a mesh or a cloud, named by its number. Returns that name."""
    place.mkdir(parents=True, exist_ok=True)
    if script == "cascade":
        return wall(place / f"item{number}", 3, number).name
    if script == "vae":
        mesh(number).export(place / f"item{number}.obj")
        return f"{place.name}/item{number}.obj"
    np.save(place / f"item{number}.npy", np.random.default_rng(number).normal(size=(20, 3)))
    return f"{place.name}/item{number}.npy"


def write_set(script, root, **splits):
    return {name: [write_item(script, root / name, number) for number in numbers] for name, numbers in splits.items()}


@pytest.mark.parametrize("script", ["cascade", pytest.param("vae", marks=slow), pytest.param("prior", marks=slow)])
def test_folders_are_obeyed_and_weights_remember_through_a_second_run(tmp_path, script):
    first, second = Job(script, tmp_path / "first"), Job(script, tmp_path / "second")
    names = write_set(script, tmp_path / "A", train=[0, 1, 2], eval=[3], test_set=[4, 5])
    first.run(tmp_path / "A", *FILES[script], *BRIEF)
    assert scored(first, tmp_path / "A", *FILES[script], "--test") == (names["test_set"], 0)

    names = write_set(script, tmp_path / "B", train=[6, 7, 8], valid=[0, 6, 9, 10], test=[1, 2])
    result = second.run(tmp_path / "B", *FILES[script], *BRIEF, "--checkpoint", first.folder / "model.pt")
    assert "2 held-out" in result.stdout
    assert compare.read_entries([second.folder], None, None)[0].results[0].left_out == 2
    assert scored(second, tmp_path / "B", *FILES[script]) == (sorted(names["valid"][2:]), 2)
    entries = compare.read_entries([second.folder], None, None)
    assert (
        "2 held-out items are left out" in compare.make_table(entries, compare.choose_columns(entries, None)).markdown()
    )
    assert "none can be scored" in second.refusal(tmp_path / "B", *FILES[script], "--eval-only", "--test")


@slow
def test_a_mesh_is_known_in_any_format_and_a_prior_knows_what_its_vae_saw(tmp_path):
    vae, prior = Job("vae", tmp_path / "vae"), Job("prior_primitives", tmp_path / "prior")
    names = write_set("vae", tmp_path / "A", train=[0, 1, 2], val=[3, 4], test=[5])
    mesh(0).subdivide().export(tmp_path / "A/val/again.ply")
    vae.run(tmp_path / "A", *FILES["vae"], *BRIEF)
    assert scored(vae, tmp_path / "A", *FILES["vae"]) == (names["val"], 1)

    names = write_set("vae", tmp_path / "B", train=[6, 7, 8], val=[9, 10], test=[11])
    mesh(1).export(tmp_path / "B/val/seen.glb")
    words = tmp_path / "B", "data.dataset=shapes", f"model.vae_checkpoint={vae.folder}/model.pt"
    prior.run(*words, *BRIEF)
    assert scored(prior, *words) == (sorted(names["val"]), 1)
    stored = prior.checkpoint()
    torch.save({key: value for key, value in stored.items() if key != "data_trained"}, prior.folder / "model.pt")
    assert scored(prior, *words) == (sorted(names["val"]), 1)


@pytest.mark.parametrize("script", ["cascade", "nerf"])
def test_a_capture_keeps_its_split_when_a_photo_goes(tmp_path, script):
    job, data = Job(script, tmp_path / "run"), (wall(tmp_path / "wall"), *FILES[script])
    job.run(*data, *BRIEF)
    (tmp_path / "wall/images/01.png").unlink()
    assert scored(job, *data) == (photos(0, 8), 0)
    before = job.checkpoint()["data_trained"]
    job.run(*data, "--exit-after", 2)
    assert job.checkpoint()["data_trained"].equal(before)
    for path in tmp_path.glob("wall/images/*"):
        Image.open(path).save(path, compress_level=0)
    assert scored(job, *data) == (photos(0, 8), 0)


@slow
def test_a_second_capture_does_not_make_a_run_train_on_the_photos_that_it_held_out(tmp_path):
    job, root = Job("cascade", tmp_path / "run"), tmp_path / "flat"
    wall(root / "b")
    job.run(root, *BRIEF)
    wall(root / "a", seed=1)  # which its name puts in val
    assert "holds out a part" in job.refusal(root, "--exit-after", 2)


@slow
def test_a_capture_is_known_by_photos_outside_its_folder(tmp_path):
    for name, seed in {"train/a": 0, "val/again": 0, "val/b": 1}.items():
        folder = wall(tmp_path / "set" / name, 3, seed)
        outside = (folder / "images").rename(tmp_path / f"photos of {folder.name}")
        poses = folder / "transforms.json"
        poses.write_text(poses.read_text().replace("images/", f"{outside}/"))
    job = Job("cascade", tmp_path / "run")
    job.run(tmp_path / "set", *BRIEF)
    assert scored(job, tmp_path / "set") == (["b"], 1)


@slow
@pytest.mark.parametrize("script", ["cascade", "nerf"])
def test_a_part_of_a_captures_test_photos_is_scored_only_on_request(tmp_path, script):
    job, folder = Job(script, tmp_path / "run"), wall(tmp_path / "wall", test_filenames=photos(5, 6, 7))
    (folder / "images/06.png").unlink()
    words = folder, *FILES[script], "--test"
    job.run(*words, *BRIEF, "--max-eval", 2)
    assert "has only 2 of 3 test photos" in finish(job.start(*words, "--eval-only")).stderr


@pytest.mark.parametrize("script", ["cascade", pytest.param("nerf", marks=slow)])
def test_a_captures_own_lists_are_obeyed_but_a_copy_of_a_training_photo_is_not_scored(tmp_path, script):
    folder = wall(tmp_path / "wall", val_filenames=photos(3), test_filenames=photos(5, 6, 7))
    shutil.copy(folder / "images/01.png", folder / "images/07.png")
    job = Job(script, tmp_path / "run")
    job.run(folder, *FILES[script], *BRIEF)
    assert scored(job, folder, *FILES[script], "--test") == (photos(5, 6), 1)


@slow
def test_a_flat_folder_keeps_its_splits_through_renaming_and_checkpoint(tmp_path):
    job, root = Job("cascade", tmp_path / "run"), tmp_path / "flat"
    names = write_set("cascade", tmp_path, flat=range(6))["flat"]
    job.run(root, *BRIEF)
    val, _ = scored(job, root)
    for name in names:
        (root / name).rename(root / f"new {name}")
    val, before = [f"new {name}" for name in val], job.checkpoint()["data_trained"]
    job.run(root, "--exit-after", 2)
    assert job.checkpoint()["data_trained"].equal(before) and scored(job, root) == (val, 0)
    assert scored(job, root, "--checkpoint", job.folder / "model.pt") == (val, len(before) // 3)
    job.run(root, "--checkpoint", job.folder / "model.pt", "--render", "data.film_frames=0")
    assert len(list(job.folder.glob("render/*"))) == len(names)
    trained = next(path for path in sorted(root.iterdir()) if path.name not in val)
    assert "none can be scored" in job.refusal(trained, "--eval-only")


@slow
def test_stored_weights_are_judged_by_what_they_recorded(tmp_path):
    field = stored_job(tmp_path, "field")
    held_out, _ = scored(field)
    sorted(tmp_path.glob("scene/images/*"))[1].unlink()
    assert scored(field) == (held_out, 0)

    vae = stored_job(tmp_path, "vae")
    shutil.copytree(tmp_path / "meshes", tmp_path / "sorted/test")
    write_set("vae", tmp_path / "sorted", train=[0], val=[1])
    words = tmp_path / "sorted", "--test", "--checkpoint", vae.folder / "model.pt"
    names, left_out = scored(vae, *words)
    assert left_out == len(vae.checkpoint()["data_files"]) == 5 - len(names)

    cascade = stored_job(tmp_path, "cascade")
    assert "none can be scored" in cascade.refusal(next(tmp_path.glob("captures/train/*")), "--eval-only")


@slow
def test_a_stored_run_on_one_capture_keeps_its_held_out_photo(tmp_path):
    job = stored_job(tmp_path, "one_capture", "cascade")
    second = tmp_path / "captures/train/a/images/01.png"
    aside = second.rename(tmp_path / "aside.png")
    assert "none can be scored" in job.refusal("--eval-only")
    aside.rename(second)
    for end in (3, 4, 5):
        job.run("--exit-after", end)
    assert scored(job) == (["a"], 0)


@slow
def test_a_stored_run_resumes_on_the_splits_that_it_began_with(tmp_path):
    job = stored_job(tmp_path, "vae")
    before = job.checkpoint()
    shutil.copytree(tmp_path / "meshes", tmp_path / "sorted/test")
    for more in (1, 2):
        job.run(tmp_path / "sorted", "--exit-after", before["it"] + more)
        assert job.checkpoint()["data_files"].equal(before["data_files"])


def test_a_shard_in_two_splits_is_not_scored(tmp_path):
    root = write_msn(tmp_path / "msn", val=(2, 2))
    shutil.copy(
        root / "kubric_frames-train.tfrecord-00001-of-00002", root / "kubric_frames-val.tfrecord-00000-of-00002"
    )
    job, words = Job("srt", tmp_path / "run"), (root, "data.dataset=msn", *FEW_VIEWS)
    job.run(*words, *BRIEF)
    assert scored(job, *words) == (["scene val 1 0", "scene val 1 1"], 2)


@slow
def test_more_scenes_do_not_move_clevrs_held_out_ones_into_training(tmp_path):
    job, words = Job("srt", tmp_path / "run"), ("data.dataset=clevrtr", "data.downsample=3", *FEW_VIEWS)
    job.run(write_clevr_tr(tmp_path / "first", 11), *words, *BRIEF)
    job.run(write_clevr_tr(tmp_path / "more", 14), *words, "--exit-after", 2)
    assert scored(job, tmp_path / "more", *words) == (["10", "12", "13", "9"], 0)


@pytest.mark.parametrize("dataset", ["msn", pytest.param("nmr", marks=slow), pytest.param("re10k", marks=slow)])
def test_a_part_of_a_test_set_is_scored_only_on_request(tmp_path, dataset):
    root = tmp_path / "data"
    if dataset == "msn":
        next(write_msn(root, test=(1, 1)).glob("*-test.*00001-of*")).unlink()
    elif dataset == "nmr":
        (write_nmr(root) / "02691156/softras_test.lst").write_text("object1 absent")
    else:
        (write_re10k(root) / "test/000001.torch").unlink()
    job, words = Job("srt", tmp_path / "run"), (root, f"data.dataset={dataset}", *FEW_VIEWS, "--test")
    job.run(*words, "--exit-after", 0, "--max-eval", 1)
    assert "has only 1 of 2" in job.refusal(*words, "--eval-only")
    assert "--max-eval" in job.refusal(*words, "--eval-only", "--max-eval", 3)


@slow
def test_a_transformer_keeps_its_test_captures_through_renaming(tmp_path):
    job, root = Job("srt", tmp_path / "run"), tmp_path / "flat"
    names = [wall(root / f"item{number}", 5, number).name for number in range(12)]
    words = root, "data.dataset=captures", "data.image_size=[16,16]", *FEW_VIEWS
    job.run(*words, *BRIEF)
    before = job.checkpoint()
    for name in names:
        (root / name).rename(root / f"new {name}")
    job.run(*words, "--exit-after", 2)
    assert len(before["data_test"]) and job.checkpoint()["data_trained"].equal(before["data_trained"])
