"""train_srt.py on captures, its scores beside other models', and the examples of docs/your_model.md."""

import json
import re

import numpy as np
import pytest
import torch

import train_srt as srt
from common import compare
from common.core.config import load_config
from common.core.history import History
from common.core.loader import random_for
from common.data.capture_sets import Reading, find_captures
from common.data.posed_capture import PosedCapture
from common.evaluation.scorecard import Scorecard
from common.formats.msn import read_msn
from common.formats.posed_photos import read_capture
from common.geometry import cameras
from tests.jobs import ROOT, Job, contents
from tests.scripts.test_copies import documented_changes, edited
from tests.scripts.test_srt_model import tiny
from tests.wall_captures import photograph, wall_cameras, write_capture

PHOTOS = "data.dataset=captures", "data.image_size=[16,16]", "data.num_input_views=4"
FAST = "model.model_type=fast", "model.args.patch_size=4"
QUIET = "training.validate_every=0", "training.visualize_every=0"


@pytest.fixture(scope="module")
def captures(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    sizes = {"train/a": (40, 56), "train/b": (57, 35), "val/c": (48, 64), "val/d": (30, 30)}
    for seed, (name, size) in enumerate(sizes.items()):
        write_capture(root / name, wall_cameras(size=size, k1=0.1), seed)
    return root


def settings(path, *words):
    return load_config(srt.Config, ROOT / "tests/configs/srt.yaml", [*PHOTOS[::2], *words], str(path))


@pytest.mark.parametrize("k1", [-0.15, 0, 0.2])
@pytest.mark.parametrize("size", [(48, 48), (30, 90)])
def test_a_cropped_photo_is_what_its_pinhole_would_see(tmp_path, k1, size):
    files = read_capture(write_capture(tmp_path / "wall", wall_cameras(2, (96, 128), k1)))
    camera, image = PosedCapture("wall", files, size=size).view(0)
    assert image.shape == (*size, 4) and image[..., 3].all() and not camera.distortion.any()
    assert np.median(np.abs(image[..., :3] - photograph(camera).astype(float))) <= 1
    assert max(np.divide(size, (96, 128))) * 128 == pytest.approx(camera.pinhole[0], rel=0.07)


def test_views_are_drawn_anew_and_do_not_depend_on_the_unit_of_length(tmp_path):
    def views_in(scale, seed):
        folder = write_capture(tmp_path / f"{scale}_{seed}", move=lambda pose: pose * [1, 1, 1, scale])
        data = settings(folder, "data.image_size=[48,48]").data
        scenes = srt.open_splits(data, History(), "train")["train"]
        return srt.pick_views(scenes, data, 0, random_for(seed))

    first, larger, other = views_in(1, 0), views_in(1000, 0), views_in(1, 1)
    torch.testing.assert_close(larger.inputs, first.inputs, rtol=1e-3, atol=1e-4)
    assert not torch.equal(first.images, other.images)
    assert not {"images/00.png", "images/08.png"} & {*first.labels, *other.labels}
    assert cameras.positions(first.inputs).abs().max() == pytest.approx(0.3 / 4, rel=0.4)  # the walls are 3 and 5 away


@pytest.mark.parametrize("layout", ["1K/{}", "{}K/hash{}", "{}/nerfstudio", "train/1K/{}"])
def test_dl3dv_is_found_as_it_is_downloaded(tmp_path, layout):
    for number in range(3):
        write_capture(tmp_path / layout.format(number, number), wall_cameras(3, (12, 16)), number)
    if "nerfstudio" in layout:
        (tmp_path / "0/gaussian_splat/sparse").mkdir(parents=True)
    found = find_captures(str(tmp_path), Reading(512, 8), History(), "train")["train"]
    assert [found.name(index)[-1] for index in range(len(found))] == ["0", "1", "2"] and len(found.open(0)) == 3


def test_a_transformer_and_the_cascade_are_scored_on_the_same_pixels(captures, tmp_path):
    ours, cascade = Job("srt", tmp_path / "srt"), Job("cascade", tmp_path / "cascade")
    ours.run(captures, *PHOTOS, "--exit-after", 1)
    first = ours.scores(captures, *PHOTOS, "--save-images")
    second = cascade.scores(
        captures,
        "data.image_size=[16,16]",
        "--save-images",
        "--checkpoint",
        "configs/cascade.pt",
        "model.args.channels=16",
    )
    assert first["psnr_nearest"] == pytest.approx(second["psnr_nearest"])
    truths = [
        {path.name: data for path, data in contents(next(job.folder.glob("eval/*/truth"))).items()}
        for job in (ours, cascade)
    ]
    assert truths[0] == truths[1] and len(truths[0]) == 4
    entries = compare.read_entries([ours.folder, cascade.folder])
    assert (
        not compare.caveats(entries) and compare.make_table(entries, compare.choose_columns(entries, None)).differences
    )


def test_patch_models_and_pixel_models_are_scored_on_the_same_sample():
    rows = []
    for kind in ("tsrt", "sweep"):
        config, model, _ = tiny(kind)
        srt.evaluate(model, srt.open_scenes(config.data, "val"), config, srt.Scoring(2), card := Scorecard())
        rows.append([row["psnr_mean_colour"] for row in card.rows.values()])
    assert rows[0] == rows[1] and len(rows[0]) == 4


def test_what_a_mask_hides_gives_no_gradient():
    config, model, batch = tiny("sweep")
    usable = torch.rand(batch.colours.shape[:-1]) < 0.5
    predicted = model(batch).detach().requires_grad_()
    srt.compute_loss(predicted, batch._replace(extras={"usable": usable}), config.training)["loss"].backward()
    assert torch.equal(predicted.grad.any(-1), usable)


def test_depths_and_instances_are_those_that_tensorflow_decodes(real_data):
    expected = json.loads((real_data / "msn_tfds/expected.json").read_text())["data_dirs"]["msn_hard"]["val"][0]
    scenes = read_msn(real_data / "msn_tfds/msn_hard", "val", ("depth", "instances"))
    scene = next(scene for scene in map(scenes.read, range(len(scenes))) if scene.name == expected["scene_name"])
    for view, stated in expected["views"].items():
        extras = scene.extras(int(view))
        for pixel in stated["pixels"]:
            found = [extras[name][tuple(pixel["pixel"])] for name in ("depth", "has_depth", "instances")]
            is_there = pixel["depth"] < 1000
            assert found == [pixel["depth"] * is_there, is_there, pixel["instance"]]
    assert read_msn(real_data / "msn_tfds/msn_hard", "val").read(0).extras is None


def test_the_documented_lvsm_trains(captures, tmp_path):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/your_model.md").read_text(), re.DOTALL)
    added = "def perceptual_loss(", f"{code}\n\ndef perceptual_loss("
    job = Job("srt", tmp_path / "run", script=edited(tmp_path, "srt", added, *documented_changes("A model")))
    words = captures, *PHOTOS[::2], "data.image_size=[18,22]", *FAST, *QUIET, "training.muon=true"
    job.run(*words, "training.lr=1e-2", "training.max_it=30")
    losses = [row["loss"] for row in job.rows("train")]
    assert np.mean(losses[-5:]) < 0.7 * losses[0] and "psnr_nearest" in job.rows("val")[-1]
