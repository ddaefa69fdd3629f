"""train_cascade.py: its geometry, what its output may depend on, and its runs."""

import re
import shutil
from functools import partial

import av
import numpy as np
import pytest
import torch
from PIL import Image

import train_cascade as cascade
from common.core.config import load_config
from common.core.loader import take, with_stand_ins
from common.data.posed_capture import PosedCapture
from common.evaluation.metrics import load_lpips
from common.evaluation.scorecard import Scorecard
from common.formats.posed_photos import read_capture
from common.geometry.warping import normalised, warp
from tests.capture_files import moved
from tests.jobs import ROOT, Job, assert_same_bits, untimed
from tests.scripts.test_host_syncs import stalls
from tests.wall_captures import CARD, WALL, rotation, video_shots, wall_cameras, write_capture


def settings(path, *overrides):
    return load_config(cascade.Config, ROOT / "tests/configs/cascade.yaml", overrides, str(path))


@pytest.fixture
def model():
    """Every weight matters."""
    model = cascade.Cascade(settings("").model.args).eval()
    for weight in model.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    return model


@pytest.fixture(scope="module")
def wall(tmp_path_factory):
    return write_capture(tmp_path_factory.mktemp("captures") / "wall", wall_cameras(k1=-0.1))


def errors_at(crop, disparities):
    """How far each input is from the truth at some disparities, as [V, D, h, w]."""
    frustum, truth = take(crop, None)
    images = frustum.images.movedim(-1, 2).float()
    projections = normalised(frustum.projections, *images.shape[-2:])
    seen = warp(images, projections, frustum.rays[:, :, None], torch.tensor(disparities).float().view(1, -1, 1, 1))[
        0, :, :3
    ]
    return (seen - truth[0, ..., :3].movedim(-1, 0)[:, None]).abs().mean(1)


def crop_of_card(wall):
    capture = PosedCapture.read(wall)
    shot = capture.shot(capture.cameras[4], without=4)._replace(disparities=np.array([1 / WALL, 1 / CARD]))
    truth = torch.from_numpy(capture.view(4).image[16:32, 24:40])
    return cascade.Crops(cascade.cut_frustum(capture, shot, range(16, 32), range(24, 40)), truth)


@pytest.mark.parametrize("seed", range(8))
def test_inputs_show_the_truth_at_the_true_depth_however_they_are_mirrored(wall, seed):
    crop = cascade.augment(crop_of_card(wall), np.random.default_rng(seed))
    at_card, at_wall = errors_at(crop, [1, CARD / WALL]).mean((2, 3)).T
    assert at_card.max() < 2.5 and at_wall.min() > 10
    origins = crop.frustum.projections @ torch.nn.functional.pad(crop.frustum.positions, (0, 1), value=1)[..., None]
    assert origins.abs().max() < 1e-4


def test_an_occluder_stands_at_one_depth_in_all_views(wall):
    crop = crop_of_card(wall)
    photo = PosedCapture.read(wall).view(0).image
    hidden = cascade.Crops(*cascade.add_occluder(*crop, photo, 0.5, np.random.default_rng(4)))
    covered = (hidden.truth.int() - crop.truth).abs().amax(-1) > 30
    errors = errors_at(hidden, np.linspace(CARD / WALL, 1, 5)).mean(0)[:, covered].median(1).values
    assert covered.sum() > 20 and errors.argmin() == 2


def test_quantiles_share_a_distribution_evenly():
    places = cascade.quantiles(torch.tensor([0, 0.5, 0, 0.5, 0]).view(1, 5, 1, 1), 4)
    assert places.flatten().tolist() == [0.75 / 4, 1.25 / 4, 2.75 / 4, 3.25 / 4]
    assert cascade.interpolate(10 * torch.arange(5.0).view(1, 5, 1, 1), places).flatten().tolist() == [
        7.5,
        12.5,
        27.5,
        32.5,
    ]


def test_a_step_hides_a_band_as_wide_as_its_parallax_from_one_side_only():
    surface = torch.where(torch.arange(32) < 16, 0.5, 1.0).expand(1, 1, 4, 32)  # nearer on the right
    positions = torch.tensor([[[0.2, 0, 0], [-0.2, 0, 0]]])
    motion = cascade.parallax(surface, torch.zeros(1, 2, 4, 32), positions, torch.tensor([100.0]))
    from_right, from_left = cascade.visibility(surface, surface, motion)[0][0, :, 0, 0] < 0.5
    assert from_right.nonzero().flatten().tolist() == [12, 13, 14, 15]  # 100 * 0.2 * 0.5 pixels are 5 cells
    assert not from_left.any()


def test_the_order_of_inputs_and_an_absent_one_change_nothing(wall, model):
    capture = PosedCapture.read(wall)
    shot = capture.shot(capture.cameras[4], without=4)
    longer = shot._replace(inputs=np.r_[8, shot.inputs[::-1]], presence=np.r_[0, shot.presence])
    image = cascade.render_shot(model, capture, shot)
    torch.testing.assert_close(cascade.render_shot(model, capture, longer), image, atol=1e-3, rtol=0)
    assert (cascade.render_shot(model, capture, longer._replace(presence=np.ones(5))) - image).abs().max() > 0.02


@pytest.mark.parametrize("size", [(25, 601), (601, 25)])
def test_a_view_is_the_same_whole_and_in_tiles(tmp_path, model, size):
    capture = PosedCapture.read(write_capture(tmp_path / "long", wall_cameras(5, size, k1=0.05)), max_side=999)
    shot = capture.shot(capture.cameras[1], without=1)
    assert len(cascade.spans(601, 400)) > 4 and len(cascade.spans(601, 608)) == 1
    whole, tiled = (cascade.render_with_depth(model, capture, shot, tile)[0] for tile in (608, 400))
    assert whole.shape == (*size, 3) and (whole - tiled).abs().max() < 1 / 255 and (whole - tiled).abs().mean() < 1e-5


@pytest.mark.parametrize("source", ["photos", "bounds", "points"])
@pytest.mark.parametrize("scale", [1e-4, 3e3])
def test_the_poses_unit_and_frame_change_no_score(wall, model, source, scale):
    def score(scale, turn, shift):
        read = read_capture(wall)
        bounds = (scale * CARD, scale * WALL) if source == "bounds" else None
        poses = [
            turn @ photo.camera.camera_to_world * [1, 1, 1, scale] + np.c_[np.zeros((3, 3)), shift]
            for photo in read.photos
        ]
        read.photos = [
            moved(photo, pose)._replace(bounds=bounds) for photo, pose in zip(read.photos, poses, strict=True)
        ]
        if source == "points":
            read.points = (
                scale * np.random.default_rng(0).uniform([-1, -1, CARD], [1, 1, WALL], (99, 3)) @ turn.T + shift
            )
        return cascade.score_photo(model, PosedCapture("wall", read, hold_out_every=4), 4, settings(wall))

    elsewhere = score(scale, rotation(np.random.default_rng(1), 1), scale * np.array([500, -20, 7]))
    assert elsewhere == pytest.approx(score(1, np.eye(3), np.zeros(3)), abs=1e-3)


def test_a_held_out_photo_never_reaches_the_model(tmp_path, wall, model):
    def everything_seen(folder):
        config = settings(folder)
        capture = cascade.open_captures(config.data)["val"].open(0)
        views = [cascade.predict_photo(model, capture, number, config)[0] for number in (0, 8)]
        frames = [cascade.render_shot(model, capture, shot) for shot in video_shots(capture, 3)]
        return views, frames, cascade.make_batch(cascade.open_captures(config.data)["train"], config, range(40), 0)

    spoilt = shutil.copytree(wall, tmp_path / "wall")
    for name in ("00.png", "08.png"):  # a whole header, but no pixels: decoding one would fail
        (spoilt / "images" / name).write_bytes((wall / "images" / name).read_bytes()[:100])
    torch.testing.assert_close(everything_seen(spoilt), everything_seen(wall), rtol=0, atol=0)


def test_a_damaged_photo_costs_only_the_views_that_need_it(tmp_path, wall, model, capsys):
    config = settings(shutil.copytree(wall, tmp_path / "wall"))
    (tmp_path / "wall/images/08.png").write_bytes((wall / "images/08.png").read_bytes()[:200])
    scores = cascade.evaluate(model, cascade.open_captures(config.data)["val"], config, max_eval=None)
    assert scores == cascade.evaluate(model, cascade.open_captures(settings(wall).data)["val"], config, max_eval=1)
    config.data.hold_out_every = 0
    make_batch = partial(cascade.make_batch, cascade.open_captures(config.data)["train"], config, range(20))
    batch, faults = with_stand_ins(make_batch, 0)
    assert len(batch.truth) == 20 and faults and all("08.png" in fault.cause for fault in faults)
    assert capsys.readouterr().err.count("08.png") == 1


def test_masked_pixels_are_neither_scored_nor_copied(tmp_path, wall):
    model, scores = cascade.Cascade(settings("").model.args), []
    for colour in ("red", "blue"):
        folder = shutil.copytree(wall, tmp_path / colour)
        (folder / "masks").mkdir()
        for name in ("00.png", "01.png"):  # a target, and one of its inputs
            photo, mask = Image.open(folder / "images" / name), Image.new("L", (64, 48), 255)
            photo.paste(colour, (20, 10, 44, 30))
            mask.paste(0, (20, 10, 44, 30))
            photo.save(folder / "images" / name)
            mask.save(folder / "masks" / name)
        scores.append(cascade.score_photo(model, PosedCapture.read(folder, hold_out_every=8), 0, settings(folder)))
    assert scores[0] == scores[1] and scores[0]["psnr"] > scores[0]["psnr_nearest"] + 3


def test_psnr_nearest_is_that_of_the_nearest_photo(wall, model):
    capture = PosedCapture.read(wall, hold_out_every=8)
    truth, *neighbours = (np.asarray(Image.open(wall / f"images/0{number}.png")) / 255 for number in (0, 1, 3))
    either = [pytest.approx(-10 * np.log10(np.mean((photo - truth) ** 2)), abs=1e-3) for photo in neighbours]
    assert cascade.score_photo(model, capture, 0, settings(wall))["psnr_nearest"] in either


@pytest.mark.slow
def test_a_step_neither_stalls_a_gpu_nor_breaks_the_graph(wall, model):
    config = settings(wall)
    batch = cascade.make_batch(cascade.open_captures(config.data)["train"], config, range(2), 0)
    assert stalls(cascade, config, model, batch) == []
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(model, backend="eager", fullgraph=True)(batch), model(batch))


def test_it_learns_and_every_weight_takes_part(wall):
    config = settings(wall, "data.occluders=0")
    model = cascade.Cascade(config.model.args)
    batch = cascade.make_batch(cascade.open_captures(config.data)["train"], config, range(4), 0)
    optimizer, errors = torch.optim.Adam(model.parameters(), 3e-3), []
    for _ in range(25):
        losses = cascade.compute_loss(model(batch), batch, config.training)
        optimizer.zero_grad()
        losses["loss"].backward()
        optimizer.step()
        errors.append(losses["mse"].item())
    assert errors[-1] < 0.8 * errors[0]
    assert all(weight.grad is not None and weight.grad.isfinite().all() for weight in model.parameters())


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """An unbroken run on captures of mixed sizes, one of few photos, one with a cut photo and one without poses."""
    root = tmp_path_factory.mktemp("cascade")
    mixed = [*wall_cameras(size=(40, 56))[:4], *wall_cameras(size=(57, 35), k1=0.1)[4:]]
    captures = {
        "train/a": mixed,
        "train/b": wall_cameras(3),
        "train/cut": None,
        "val/c": mixed,
        "val/d": wall_cameras(5),
    }
    for seed, (name, cameras) in enumerate(captures.items()):
        write_capture(root / "data" / name, cameras, seed)
    for photo in root.glob("data/train/cut/images/*"):
        photo.write_bytes(photo.read_bytes()[:200])
    (root / "data/val/empty/images").mkdir(parents=True)
    job = Job("cascade", root / "run")
    return job, root / "data", job.run(root / "data").stderr


def test_a_run_names_faulty_captures_and_resumes_on_the_same_bits(trained, tmp_path):
    unbroken, data, warnings = trained
    assert re.search("skipping .*/cut/", warnings) and re.search("skipping .*/empty", warnings)
    job = Job("cascade", tmp_path / "run")
    job.run(data, "--exit-after", 2)
    job.run(data, "training.num_workers=2")
    assert_same_bits(job.checkpoint(), unbroken.checkpoint())


@pytest.mark.slow
def test_two_ranks_score_as_one_and_film_every_capture(trained, tmp_path):
    unbroken, data, _ = trained
    job = Job("cascade", tmp_path / "run")
    scores = job.scores(data / "val", "--checkpoint", unbroken.folder / "model.pt", "--render", ranks=2)
    assert untimed(scores) == untimed(unbroken.rows("val")[-1])
    first, second = sorted((job.folder / "render").iterdir())
    assert sorted(path.name for path in first.iterdir()) == [
        *(name + end for name in ("0000_00", "0008_08") for end in (".png", "_depth.npy")),
        "film_6_frames.mp4",
    ]
    with av.open(second / "film_6_frames.mp4") as film:
        frames = [frame.to_ndarray(format="rgb24") for frame in film.decode(video=0)]
    assert len({frame.tobytes() for frame in frames}) == 6 and frames[0].shape == (48, 64, 3)


def test_a_card_gets_each_photo_without_its_border(wall, model, tmp_path, vgg):
    card = Scorecard(load_lpips(vgg, torch.device("cpu")), pictures_in=tmp_path)
    config = settings(wall, "data.eval_border=0.1")
    means = cascade.evaluate(model, cascade.open_captures(config.data)["val"], config, None, card=card)
    assert [(row["scene"], row["view"][-6:]) for row in card.rows.values()] == [("wall", "00.png"), ("wall", "08.png")]
    assert means["lpips"] == pytest.approx(np.mean([row["lpips"] for row in card.rows.values()]))
    predicted, *_ = cascade.predict_photo(model, PosedCapture.read(wall, hold_out_every=8), 0, config)
    error = predicted.numpy() - np.array(Image.open(wall / "images/00.png")) / 255
    assert card.rows[0, 0]["mse"] == pytest.approx(np.square(error[4:-4, 6:-6]).mean(), rel=1e-4)
    assert {Image.open(path).size for path in tmp_path.rglob("*.png")} == {(52, 40)}


def test_the_perceptual_term_is_the_crops_lpips(wall, model, vgg):
    config = settings(wall, "training.perceptual_weight=0.5", f"training.vgg={vgg}")
    crops = cascade.make_batch(cascade.open_captures(config.data)["train"], config, range(2), 0)
    rendering = model(crops)
    losses = cascade.compute_loss(rendering, crops, config.training)
    lpips = load_lpips(vgg, torch.device("cpu"))(rendering.image.movedim(1, -1), crops.truth[..., :3] / 255).mean()
    torch.testing.assert_close(
        losses["loss"], cascade.compute_loss(rendering, crops, settings(wall).training)["loss"] + 0.5 * lpips
    )
