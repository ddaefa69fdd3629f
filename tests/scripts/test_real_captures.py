"""Captures and meshes as phones, drones and web sites make them give their expected.json, through the commands."""

import json
import shutil

import av
import numpy as np
import pytest
import torch
import trimesh
from PIL import Image
from scipy import spatial

import train_nerf
from common import poses
from common.data.demo_scenes import demo_capture
from common.data.fitting import fit_mesh
from common.data.posed_capture import PosedCapture
from common.formats.gltf import split
from common.formats.meshes import read_mesh
from common.formats.posed_photos import read_capture
from common.geometry import camera_paths
from common.geometry.cameras import Camera, poses_of
from tests.jobs import FIXTURES, ROOT, Job
from tests.wall_captures import wall_cameras, write_capture

REPORTS = FIXTURES / "reports"
SMALL_FIELD = [
    *("model.resolution=64", "model.first_resolution=16", "model.levels=3", "model.features=4", "model.hidden=16"),
    *("training.batch_size=1024", "training.max_it=300", "training.decay_it=300", "training.refine_at=[70,140,220]"),
    *("training.survey_rays=40000", "data.texture_size=0"),
]
WEIGHTS = "--checkpoint", ROOT / "configs/cascade.pt"
UP = np.array([0, 0, 1.0])


def cases(check):
    found = []
    for file in sorted(REPORTS.glob("*/expected.json")):
        for name, expected in json.loads(file.read_text()).items():
            if expected.get("check") == check:
                found.append(pytest.param(file.parent / name, expected, id=f"{file.parent.name}/{name}"))
    assert found
    return pytest.mark.parametrize("path, expected", found)


def field(folder):
    return Job("nerf", folder, config=ROOT / "configs/nerf_quick.yaml")


def cascade(folder):
    return Job("cascade", folder, config=ROOT / "configs/cascade_cpu.yaml")


def tilt_of(folder):
    """Of the world's z axis in a run's mesh, in degrees."""
    tree, _ = split(next(folder.glob("export/**/mesh.glb")).read_bytes(), ".glb")
    (matrix,) = (np.reshape(node["matrix"], (4, 4)).T for node in tree["nodes"] if "matrix" in node)
    return np.degrees(np.arccos(matrix[1, 2] / np.linalg.norm(matrix[:3, 2])))


def video_sizes(folder):
    """Of the depths and of the colours."""
    streams = [av.open(path).streams.video[0] for path in sorted(folder.glob("render/**/*.mp4"))]
    return [[stream.codec_context.width, stream.codec_context.height] for stream in streams]


@cases("poses")
def test_poses(path, expected, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["poses", str(path), str(tmp_path / "out")])
    poses.main()
    photos = read_capture(tmp_path / "out").photos
    found = poses_of([photo.camera for photo in photos])
    focals = np.array([photo.camera.pinhole[0] for photo in photos])
    numbers = [int(photo.source.stem.removeprefix("frame_")) for photo in photos]
    assert len(photos) >= expected["registered"]
    assert sum(bool(photo.mask) for photo in photos) == expected.get("masks", 0)
    if "centres" in expected:
        assert spatial.procrustes(np.array(expected["centres"])[numbers], found[:, :, 3])[2] < 0.05**2
    if "focals" in expected:
        ratios = focals / np.array(expected["focals"])[numbers]
        assert ratios.max() < 1.1 * ratios.min()
    if "focal" in expected:
        assert focals == pytest.approx(expected["focal"], rel=0.1)
    if "span" in expected:
        least, most = expected["span"]
        assert least < np.degrees(np.arccos((found[:, :, 2] @ found[:, :, 2].T).min())) < most


@cases("score")
def test_changing_exposure_costs_little(path, expected, tmp_path):
    scores = []
    for scene in (path, path.with_name(expected["same_as"])):
        job = field(tmp_path / scene.name)
        job.run(scene, *SMALL_FIELD)
        scores.append(job.rows("val")[-1]["psnr"])
    assert scores[0] > scores[1] - expected["within"] and scores[1] > 25


@cases("surface")
def test_a_plain_background_is_no_surface(path, expected, tmp_path):
    job = field(tmp_path / "run")
    job.run(path, *SMALL_FIELD)
    job.run(path, *SMALL_FIELD, "--export")
    points = trimesh.load(job.folder / "export/points.ply").vertices
    centres, radii = np.split(np.array(expected["balls"]), [3], 1)
    gaps = np.abs(spatial.distance.cdist(centres, points) - radii)
    assert (gaps.min(0) > 0.1).mean() <= expected["stray_share"] and (gaps < 0.1).sum(1).min() > 20


@cases("trained")
def test_a_list_of_all_photos_is_obeyed(path, expected, tmp_path):
    assert f"{expected['photos']} train" in field(tmp_path / "run").run(path, *SMALL_FIELD, "--exit-after", 1).stdout


@cases("upright")
def test_the_cascades_exports_stand_upright(path, expected, tmp_path):
    job = cascade(tmp_path / "run")
    job.run(path, *WEIGHTS, "--export", "--render", "data.film_frames=2", "data.texture_size=0")
    assert expected["up"] == [0, 0, 1] and tilt_of(job.folder) < 10
    assert "film" not in expected or video_sizes(job.folder) == 2 * [expected["film"]]


@cases("upright")
def test_a_fields_exports_do_too_even_without_its_photos(path, expected, tmp_path):
    job = field(tmp_path / "run")
    job.run(shutil.copytree(path, tmp_path / "scene"), *SMALL_FIELD, "--exit-after", 150)
    shutil.rmtree(tmp_path / "scene")
    job.run(*SMALL_FIELD, "--export", "--render", "data.film_frames=2")
    assert tilt_of(job.folder) < 10
    assert "film" not in expected or video_sizes(job.folder) == 2 * [expected["film"]]


@cases("colour")
def test_photos_are_brought_to_srgb_unless_a_key_says_not(path, expected, tmp_path):
    for words, colour in (((), expected["colour"]), (("data.to_srgb=false",), [202, 59, 51])):
        job = cascade(tmp_path / f"run{len(words)}")
        job.scores(path, *WEIGHTS, "--save-images", *words)
        truth = np.asarray(Image.open(next(job.folder.glob("eval/*/truth/**/*.png"))))
        assert truth[:2].mean((0, 1)) == pytest.approx(colour, abs=4)


@cases("fit")
def test_a_mesh_is_fitted_with_its_colours(path, expected):
    (file,) = path.glob("*.gl*")
    primitives, (scale, *centre) = fit_mesh(read_mesh(file), 32)
    assert [1.8 * scale, *centre] == pytest.approx([expected["longest_side"], *expected["centre"]], abs=0.01)
    paint = 255 * primitives.values[:, 1:4].transpose(0, 1).flatten(1).median(1).values
    assert paint.tolist() == pytest.approx(expected["paint"], abs=3)


@pytest.mark.parametrize("quarters", [1, 2, 3])
def test_a_turned_camera_has_the_same_rays(quarters):
    pose = camera_paths.looking_at(np.array([1.0, 2, 3]), np.zeros(3), UP)
    camera = Camera(pose, (4, 6), np.array([7.0, 8, 2.5, 1.75]), np.array([0.1, 0.01, 0, 0, 0.02, -0.03]))
    pixels = np.arange(24)
    turned = np.rot90(pixels.reshape(4, 6), -quarters).flatten()
    np.testing.assert_allclose(camera.turned(quarters).world_rays(pixels), camera.world_rays(turned), atol=1e-9)


@pytest.mark.parametrize("headings", [(0, 180), (0, 180, 0), (0, 180, 90, 270)])
@pytest.mark.parametrize("pitch", [89.9, 70])
def test_a_drones_survey_is_level(headings, pitch):
    rng = np.random.default_rng(0)
    angles = np.radians(np.repeat(headings, 5))
    ahead = np.stack([np.cos(angles), np.sin(angles), 0 * angles], 1)
    positions = rng.normal(size=ahead.shape) * [5, 5, 0.1]
    forward = np.cos(np.radians(pitch)) * ahead - np.sin(np.radians(pitch)) * UP + rng.normal(0, 0.02, ahead.shape)
    found = camera_paths.looking_at(positions, positions + forward, ahead)
    assert camera_paths.up_direction(found) @ UP > np.cos(np.radians(3))
    assert np.isfinite(camera_paths.video_path(found, 10, 8, 1)).all()


def ring(degrees):
    angles = np.radians(degrees)
    positions = np.stack([np.cos(angles), np.sin(angles), 0.4 + 0.05 * np.sin(7 * angles)], 1) * 5
    aims = np.random.default_rng(0).normal(0, 0.2, positions.shape)
    return camera_paths.looking_at(positions, aims, UP)


@pytest.mark.parametrize("degrees", [np.r_[0:360:10], np.r_[0:295:10], np.r_[0:150:10, 215:290:10], np.r_[0:70:5]])
def test_the_default_path_loops_among_the_photos_and_faces_their_subject(degrees):
    found = ring(degrees)
    path = camera_paths.video_path(found, 5, 120, field_of_view=1)
    positions = path[:, :, 3]
    assert spatial.distance.cdist(positions, found[:, :, 3]).min(1).max() < 0.7
    steps = np.linalg.norm(positions - np.roll(positions, 1, 0), axis=1)
    assert steps[0] < 1.1 * steps[1:].max() and np.ptp(positions, axis=0).max() > 3
    assert np.linalg.norm(np.cross(positions, path[:, :, 2]), axis=1).max() < 0.2


def test_close_ups_neither_draw_an_orbit_in_nor_move_its_middle():
    found = ring(np.r_[0:100:5])
    close_ups = camera_paths.looking_at(0.5 * found[:6, :, 3], np.array([0, 0, 0.5]), UP)
    paths = (camera_paths.orbit(each, 20) for each in (found, np.r_[found, close_ups]))
    np.testing.assert_allclose(*paths, atol=0.05)


def test_a_video_of_few_frames_is_made_from_each_frames_own_nearest_photos():
    files = demo_capture(60, 16)
    files.points = np.random.default_rng(0).normal(size=(200, 3))
    capture = PosedCapture("demo", files)
    cameras = [capture.cameras[0]._replace(camera_to_world=pose) for pose in camera_paths.orbit(capture.poses, 12)]
    for shot in capture.shots_along(cameras):
        assert set(shot.inputs) == set(capture.shot(shot.camera).inputs)


def test_one_key_chooses_the_path():
    found = ring(np.r_[0:50:5])
    paths = {kind: camera_paths.video_path(found, 5, 40, 1, kind)[:, :, 3] for kind in ("orbit", "spiral", "tour")}
    ends_apart = {kind: np.linalg.norm(path[-1] - path[0]) for kind, path in paths.items()}
    assert ends_apart["tour"] > 3 > 6 * max(ends_apart["orbit"], ends_apart["spiral"])
    np.testing.assert_allclose(paths["orbit"][1:], paths["orbit"][:0:-1], atol=1e-9)  # to and fro
    assert not np.allclose(paths["spiral"][1:], paths["spiral"][:0:-1], atol=0.01)


def test_silhouettes_are_transparency_in_every_script(tmp_path):
    inside = np.zeros((24, 32), np.uint8)
    inside[6:18, 9:23] = 255
    masked, cut_out = (write_capture(tmp_path / name, wall_cameras(5, (24, 32))) for name in ("masked", "cut_out"))
    for path in cut_out.glob("images/*"):
        Image.fromarray(np.dstack([np.asarray(Image.open(path))[..., :3], inside])).save(path)
        Image.fromarray(inside).save(masked / f"images/{path.stem}_mask.png")
    assert np.array_equal(*(PosedCapture.read(root).view(1).image for root in (masked, cut_out)))

    job = cascade(tmp_path / "run")
    scores = [job.scores(root, *WEIGHTS)["psnr"] for root in (masked, cut_out)]
    assert scores[0] == scores[1] != job.scores(masked, *WEIGHTS, "data.masks=ignore")["psnr"]
    words = "data.dataset=captures", "data.image_size=[24,32]", "--exit-after", 1
    jobs = {root: Job("lvsm", tmp_path / f"lvsm_{root.name}") for root in (masked, cut_out)}
    for root, each in jobs.items():
        each.run(root, *words)
    first, second = (each.rows("val")[-1]["psnr_mean_colour"] for each in jobs.values())
    assert first == pytest.approx(second, abs=0.1)  # a mask and an alpha are resized by different filters


def test_a_new_view_takes_its_neighbours_exposure_only_where_exposure_follows_the_pose():
    found = torch.from_numpy(ring(np.r_[0:360:3]))
    exposures = train_nerf.Exposures(found[1:].numpy())
    exposures.log_gains.data[:] = 0.1 * found[1:, :1, 3]
    assert exposures.expected_at(found[0]).log().tolist() == pytest.approx([0.5] * 3, abs=0.02)
    guesses = []
    for seed in range(20):
        exposures.log_gains.data[:] = 0.5 * torch.randn(119, 1, generator=torch.Generator().manual_seed(seed))
        guesses.append(exposures.expected_at(found[0]).log())
    assert torch.stack(guesses).square().mean().sqrt() < 0.08  # two neighbours' mean would give 0.35


def test_a_photos_gains_stay_with_it_when_another_goes(tmp_path):
    scene = shutil.copytree(REPORTS / "field-exposure/varied", tmp_path / "scene")
    job = field(tmp_path / "run")
    job.run(scene, *SMALL_FIELD, "--exit-after", 30)
    before = job.checkpoint()["model"]["exposures.log_gains"]
    capture = PosedCapture.read(scene, hold_out_every=8)
    capture.photos[capture.pool[0]].source.write_bytes(b"")
    job.run(scene, *SMALL_FIELD, "--exit-after", 31, "training.exposure_lr_factor=0")
    assert before.abs().mean() > 0.01 and torch.equal(job.checkpoint()["model"]["exposures.log_gains"], before[1:])


def test_large_photos_are_reduced_to_what_the_grid_shows_and_a_run_keeps_that(tmp_path):
    scene = write_capture(tmp_path / "scene", wall_cameras(3, (60, 1100)))
    job = field(tmp_path / "run")
    assert "data.downscale=3" in job.run(scene, *SMALL_FIELD, "--exit-after", 1).stdout
    assert "size 367x20" in job.run(scene, *SMALL_FIELD, "--eval-only").stdout
    whole = field(tmp_path / "whole")
    whole.run(scene, *SMALL_FIELD, "--exit-after", 1, "data.downscale=1")
    assert "size 1100x60" in whole.run(scene, *SMALL_FIELD, "--eval-only").stdout
