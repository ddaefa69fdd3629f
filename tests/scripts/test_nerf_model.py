import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import train_nerf as nerf
from common.core.loader import random_for, spread_items, take
from common.data.demo_scenes import demo_capture
from common.data.posed_capture import PosedCapture
from common.evaluation import metrics
from common.evaluation.scorecard import mean_scores
from common.formats.capture import Capture, Photo
from common.geometry import cameras
from common.geometry.camera_paths import outliers
from common.geometry.cameras import Camera
from common.training.settings import read_config
from tests.capture_files import moved, opened
from tests.jobs import ROOT, Job

KINDS = ["box", "ndc", "contracted"]


def capture(kind):
    """Photos, with any colours, whose cameras and transparency call for a space of this kind."""
    photos = demo_capture(12, 16).photos
    if kind == "box":
        alpha = np.pad(np.full((8, 8, 1), 255, np.uint8), ((4, 4), (4, 4), (0, 0)))
        return [photo._replace(source=np.concatenate([photo.source, alpha], -1)) for photo in photos]
    if kind == "ndc":
        shifts = random_for(0).uniform(-1, 1, (12, 3)) * [1, 1, 0.1]
        return [moved(photo, np.c_[np.eye(3), shift]) for photo, shift in zip(photos, shifts, strict=True)]
    return photos


def tiny(kind, *overrides, photos=None):
    config = read_config(nerf.Config, ROOT / "tests/configs/nerf.yaml", *overrides)
    photos = opened(photos or capture(kind))
    torch.manual_seed(0)
    model = nerf.Field(config.model, nerf.fit_space(photos))
    assert model.space.kind == kind
    return config, model, photos


def train(config, model, photos, steps=12):
    optimizer, scaler = nerf.make_optimizer(model, config.training), torch.amp.GradScaler("cpu", enabled=False)
    for it in range(steps):
        if it in config.training.refine_at:
            nerf.refine(model, optimizer, photos.pixels, config, it)
        size = config.training.batch_size
        batch = nerf.make_batch(photos.pixels, config, range(it * size, (it + 1) * size))
        losses = nerf.train_step(model, optimizer, scaler, config, batch, it)
    return losses


def scores_of(model, photos, config, views):
    run = SimpleNamespace(args=SimpleNamespace(full_scale=True), max_eval=views)
    return mean_scores(list(nerf.evaluate(model, photos, photos, config, run, None)))


def packed(rays=6, samples=40):
    return torch.rand(samples), torch.randint(rays - 1, (samples,)).sort().values, rays  # the last ray has none


def test_uniform_fog_follows_beer_lambert():
    weights = nerf.blending_weights(torch.full((80,), 0.02), torch.tensor([0] * 50 + [2] * 30), rays=3)
    assert [weights[:50].sum().item(), weights[50:].sum().item()] == pytest.approx(
        [1 - math.exp(-1), 1 - math.exp(-0.6)]
    )


def test_packed_weights_and_distortion_against_a_loop_over_rays():
    optical_depth, ray, rays = packed()
    depth, weights, pairs = torch.rand(40).cumsum(0), [], 0
    for mine in (ray == r for r in range(rays)):
        alpha = 1 - torch.exp(-optical_depth[mine])
        weights.append(alpha * torch.cat([torch.ones(1), 1 - alpha]).cumprod(0)[:-1])
        pairs += (weights[-1].outer(weights[-1]) * (depth[mine] - depth[mine, None]).abs()).sum()
    torch.testing.assert_close(nerf.blending_weights(optical_depth, ray, rays), torch.cat(weights))
    points = torch.tensor([0.6, 0, 0.8]).outer(depth)
    torch.testing.assert_close(nerf.distortion(torch.cat(weights), points, ray, rays), pairs)


def test_the_last_of_many_dense_rays_is_as_exact_as_the_first():
    weights = nerf.blending_weights(torch.tensor([0.013, 50.0]).repeat(100_000), torch.arange(200_000) // 2, 100_000)
    torch.testing.assert_close(weights[-2:], weights[:2])


@pytest.mark.parametrize("samples", [0, 50])
def test_the_hand_written_backward_agrees_with_autograd(samples):
    table, vertices = torch.randn(30, 5, requires_grad=True), torch.randint(20, (samples, 8), dtype=torch.int32)
    shares, upstream = torch.randn(samples, 8), torch.randn(samples, 5)
    ours, plain = nerf.Interpolate.apply(table, vertices, shares), (table[vertices] * shares[..., None]).sum(1)
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(*(torch.autograd.grad(values, table, upstream) for values in (ours, plain)))


def test_the_cauchy_penalties_are_per_ray():
    values = {"density": (0.3, 5), "specular": (0.7, 11)}
    keys = [
        f"training.{k}_regularization_{name}={x}"
        for k, xs in values.items()
        for name, x in zip(("weight", "scale"), xs, strict=True)
    ]
    config, model, photos = tiny("contracted", *keys)
    batch = nerf.make_batch(photos.pixels, config, range(192))
    out = model(batch)
    out = out._replace(
        optical_depth=torch.full_like(out.optical_depth, 2), specular=torch.full_like(out.specular, -0.5)
    )
    losses = nerf.compute_loss(out, batch, config.training)
    assert losses["density_penalty"].item() == pytest.approx(
        0.3 * math.log(1 + 5 * 4 / 2) * len(out.optical_depth) / 192
    )
    assert losses["specular_penalty"].item() == pytest.approx(0.7 * math.log(1 + 11 * 0.25 / 2))
    assert losses.pop("loss").item() == pytest.approx(sum(losses.values()).item())


@pytest.mark.parametrize("kind", KINDS)
def test_knots_lie_on_their_rays_and_at_most_a_step_apart(kind):
    _, model, photos = tiny(kind)
    space, rays = model.space, nerf.make_rays(*photos.pixels.rays(np.arange(0, len(photos.pixels), 7)))
    origins, directions = space.localise(rays)
    knots = space.trace(origins, directions, 0.05, space.bounds)
    assert 0.045 < knots.diff(dim=-1).norm(dim=0).max() < 0.0505
    offsets = space.unwarp(knots[..., : knots.shape[-1] // 3]) - origins[..., None]
    assert (torch.nn.functional.normalize(offsets, dim=0) - directions[..., None]).abs().max() < 1e-3
    torch.testing.assert_close(space.warp(space.unwarp(knots[..., :3])), knots[..., :3], atol=1e-4, rtol=0)


def test_a_box_of_fog_is_as_opaque_as_the_way_through_it_is_long():
    _, model, _ = tiny("box", "model.min_weight=0", "model.samples_per_cell=50")
    low, high = model.grid.box
    ends = torch.stack([low - (high - low), high]).double()  # along the diagonal
    origin, far = ((model.space.frame.inverse() @ torch.cat([end, torch.ones(1)]))[:3] for end in ends)
    rays = nerf.Rays(origin[None], (far - origin)[None], torch.tensor([0.5]))
    assert model.render(rays).opacity.item() == pytest.approx(
        1 - math.exp(-nerf.FIRST_DENSITY * (high - low).norm()), rel=0.01
    )


@pytest.mark.parametrize("kind", KINDS)
def test_skipping_space_changes_nothing_and_dropping_samples_little(kind):
    config, model, photos = tiny(
        kind, "training.batch_size=1024", "model.resolution=48", "training.refine_at=[10,20,30]"
    )
    train(config, model, photos, steps=40)
    model.grid.table.data[:, 0] += 0.5  # dense enough to hide something
    usual = nerf.render_view(model, photos.cameras[0], photos.pixels.has_alpha, config).colour
    assert (model.grid.cells.lookup == nerf.FAR).any()
    model.grid.cells.lookup.clamp_(min=nerf.NEAR)
    torch.testing.assert_close(
        nerf.render_view(model, photos.cameras[0], photos.pixels.has_alpha, config).colour, usual, atol=1e-6, rtol=0
    )
    config.model.min_weight = 0
    assert (
        0
        < (nerf.render_view(model, photos.cameras[0], photos.pixels.has_alpha, config).colour - usual).abs().mean()
        < 0.01
    )


def test_what_no_photo_saw_takes_the_colour_around_it_whichever_pixels_are_asked_for(monkeypatch):
    config, model, photos = tiny("ndc")
    grid = model.grid
    grid.table.data[:, 0] = 5
    grid.table.data[:, 1:4] = torch.tensor([0.9, 0.2, 0.1]).logit()
    grid.cells.lookup[: len(grid.cells.lookup) // 2] = nerf.FAR
    assert (
        nerf.render_view(model, photos.cameras[0], photos.pixels.has_alpha, config).colour == 0.5
    ).float().mean() > 0.2
    config.data.fill_unseen = True
    filled = nerf.render_view(model, photos.cameras[0], photos.pixels.has_alpha, config).colour
    torch.testing.assert_close(filled, torch.tensor([0.9, 0.2, 0.1]).expand_as(filled), atol=1e-4, rtol=0)

    grid.table.data[:, 1:4].normal_()
    whole = nerf.render_view(model, photos.cameras[1], False, config).colour.flatten(0, 1)
    pixels = random_for(0).permutation(len(whole))[:100]
    monkeypatch.setattr(nerf, "CHUNK", 7)
    some = nerf.render_pixels(model, photos.cameras[1], pixels, False, config)
    torch.testing.assert_close(some.colour, whole[pixels])


@pytest.mark.parametrize("factor", [1, 1.5, 2])
def test_a_finer_grid_holds_the_same_linear_field(factor):
    grid = tiny("box")[1].grid

    def vertex_positions():
        positions = torch.zeros(int(grid.cells.corners.max()) + 1, 3)
        positions[grid.cells.corners] = grid.placement[:3] + grid.width * (grid.coordinates[:, None] + nerf.CORNERS)
        return positions

    before, width = vertex_positions(), grid.width
    inner = torch.cartesian_prod(*[torch.arange(math.ceil(4 * factor), int(7 * factor), dtype=torch.int32)] * 3)
    grid.table.data = before
    grid.rebuild(inner, factor)
    assert len(grid.coordinates) == len(inner) and grid.width == pytest.approx(width / factor)
    torch.testing.assert_close(grid.table.data, vertex_positions())


def test_a_survey_keeps_a_faint_haze_where_the_photos_are_opaque_and_only_there():
    config, model, photos = tiny("box", "training.keep_weight=0.05", "training.survey_rays=100000")
    model.grid.table.data[:, 0] = -1
    _, weights = model.visible_samples(nerf.make_rays(*photos.pixels.rays(np.arange(len(photos.pixels)))))
    assert weights.max() < config.training.keep_weight
    assert nerf.survey(model, photos.pixels, config.training, 1, 0).sum() > len(model.grid.coordinates) / 2
    photos.pixels.bytes[:, 3] = 0
    assert not nerf.survey(model, photos.pixels, config.training, 1, 0).any()


def test_a_finer_grid_learns_at_the_full_rate_at_once():
    config, model, photos = tiny("contracted", "training.refine_at=[]", "training.lr_warmup=0")
    optimizer, scaler = nerf.make_optimizer(model, config.training), torch.amp.GradScaler("cpu", enabled=False)
    batch = nerf.make_batch(photos.pixels, config, range(config.training.batch_size))
    for it in range(5):
        nerf.train_step(model, optimizer, scaler, config, batch, it)
    nerf.refine(model, optimizer, photos.pixels, config, 5)
    before = model.grid.table.detach().clone()
    nerf.train_step(model, optimizer, scaler, config, batch, 0)
    moves = (model.grid.table - before)[:, 1].abs()
    assert moves[moves > 0].median().item() == pytest.approx(config.training.lr, rel=0.01)


def test_an_epoch_has_all_of_an_object_and_its_edge_and_a_little_of_the_background():
    source = np.zeros((64, 64, 4), np.uint8)
    source[30, 20:40] = 1  # a faint wire
    table = opened([photo._replace(source=source) for photo in demo_capture(12, 64).photos]).pixels
    pixels = nerf.draw_pixels(table, 0, nerf.epoch_size(table), seed=0)
    counts = np.bincount(pixels, minlength=len(table)).reshape(12, 64, 64)
    assert counts.max() == 1 and counts[:, 26:35, 16:44].all()
    assert counts[:, :26].mean() == pytest.approx(1 / nerf.BACKGROUND_STRIDE, rel=0.02) and counts.any(0).all()


def test_refining_keeps_to_the_budget_by_staying_coarser():
    widths, overrides = [], ("model.resolution=48", "training.survey_rays=20000")
    for budget in (10**6, 4000):
        config, model, photos = tiny("contracted", *overrides, f"model.max_cells={budget}")
        train(config, model, photos)
        widths.append(model.coarseness())
    assert len(model.grid.coordinates) < 1.2 * 4000 and widths[0] == pytest.approx(1) and widths[1] > 1.1 * widths[0]


@pytest.mark.parametrize("kind", KINDS)
def test_a_huge_far_and_turned_scene_trains_the_same(kind):
    turn = torch.linalg.matrix_exp(torch.tensor([[0, 1, 2], [-1, 0, 3], [-2, -3, 0.0]]).double()).numpy()
    far = [moved(p, turn @ (p.camera.camera_to_world * [1, 1, 1, 1000] + [0, 0, 0, 5e8])) for p in capture(kind)]
    assert train(*tiny(kind, photos=far)) == pytest.approx(train(*tiny(kind)), rel=1e-2)


def test_depths_from_the_files_set_the_near_plane():
    photos, wall = capture("ndc"), np.c_[random_for(0).uniform(-9, 9, (500, 2)), np.full(500, 20)]
    for space in (
        nerf.fit_space(PosedCapture("", Capture(photos, points=wall))),
        nerf.fit_space(opened([p._replace(bounds=(20, 30)) for p in photos])),
    ):
        assert space.near * space.unit().item() == pytest.approx(16, rel=0.01)


def photos_of_a_wall(depth, focal=64):
    """Cameras side by side, one unit apart, before a wall of random blotches."""
    blotches = Image.fromarray(random_for(0).integers(256, size=(32, 64, 3), dtype=np.uint8))
    wall = np.asarray(blotches.resize((128, 64), Image.Resampling.BICUBIC))
    pinhole = np.array([focal, focal, 32, 32.0])
    cameras = [Camera(np.c_[np.eye(3), [x, 0, 0]], (64, 64), pinhole) for x in range(5)]
    return [Photo(str(x), wall[:, x * focal // depth :][:, :64], camera) for x, camera in enumerate(cameras)]


@pytest.mark.parametrize("depth", [16, 32])
def test_without_depths_in_the_files_the_photos_set_the_near_plane(depth):
    photos = opened(photos_of_a_wall(depth))
    space = nerf.fit_space(photos)
    assert space.near * space.unit().item() == pytest.approx(0.8 * depth, rel=0.1)


def test_photos_that_share_nothing_leave_the_near_plane_to_the_cameras():
    noise = random_for(1).integers(256, size=(5, 64, 64, 3), dtype=np.uint8)
    plain = [photo._replace(source=0 * photo.source) for photo in photos_of_a_wall(16)]
    photos = opened([photo._replace(source=image) for photo, image in zip(photos_of_a_wall(16), noise, strict=True)])
    assert nerf.fit_space(photos).near == nerf.fit_space(opened(plain)).near


def test_the_first_updates_have_a_robust_error_and_no_specular_colour():
    config, model, photos = tiny("contracted", "training.diffuse_steps=2", "training.robust_steps=3")
    for steps, has_specular in ((2, False), (3, True)):
        assert "robust" in train(config, model, photos, steps)
        assert model.specular[-1].weight.any() == has_specular
    losses = train(config, model, photos, 4)
    assert "robust" not in losses and sum(losses.values()) - losses["grad_norm"] == pytest.approx(2 * losses["loss"])


def test_the_robust_error_is_steeper_than_the_squared_one_only_for_small_errors():
    errors = torch.tensor([[0.015], [nerf.USUAL_ERROR], [0.5]], requires_grad=True)
    nerf.robust(errors.expand(3, 3) ** 2).sum().backward()
    assert (errors.grad / (2 * errors)).flatten().tolist() == pytest.approx([1.9, 1, 1], rel=0.02)


@pytest.mark.parametrize("share", [0.1, 0.3])
def test_a_cell_that_a_thin_part_crosses_keeps_its_share_of_opacity(share):
    opacities = torch.linspace(0, 1, 101)[:, None].expand(-1, 3)
    losses = share * nerf.robust((1 - opacities) ** 2) + (1 - share) * nerf.robust(opacities**2)
    assert losses.argmin() / 100 == pytest.approx(share)


@pytest.mark.parametrize("kind", ["ndc", "contracted"])
def test_a_new_scenes_horizon_stops_light(kind):
    """It adds nearly 2 HORIZON, by the integral of 1 / (x + 1/2)^2, to the optical depth. Cells past it add more."""
    keys = "model.first_resolution=24", "model.resolution=24", "model.samples_per_cell=8", "model.min_weight=0"
    config, model, photos = tiny(kind, *keys)
    batch = nerf.make_batch(photos.pixels, config, range(192))
    new = model(batch)
    model.grid.table.data.zero_()
    even = model(batch)
    assert ((1 - even.opacity) / (1 - new.opacity)).log().median() > 1.8 * nerf.HORIZON
    assert new.nearness.mean() < even.nearness.mean()


def test_a_new_scenes_fog_thickens_at_a_wall_of_known_points():
    """It adds about sqrt(pi), the integral of exp(-x^2), to the optical depth, and the mean of that is on the wall."""
    keys = "model.first_resolution=24", "model.resolution=24", "model.samples_per_cell=8", "model.min_weight=0"
    _, model, _ = tiny("ndc", *keys, photos=photos_of_a_wall(16))
    wall = random_for(0).uniform([1, -1, 32], [3, 1, 32], (2000, 3))
    rays = nerf.make_rays(np.array([[2.0, 0, 0]]), np.array([[0, 0, 1.0]]))
    before = model.render(rays)
    model.start_around(wall)
    after = model.render(rays)
    added = after.optical_depth - before.optical_depth
    middle = (added * model.grid.warped(after.samples)).sum(1, keepdim=True) / added.sum()
    assert added.sum().item() == pytest.approx(math.sqrt(math.pi), rel=0.15)
    truth = model.space.warp(model.space.to_local(torch.tensor([[2, 0, 32.0]]).double()))
    assert (middle - truth).norm() < model.grid.width / 4


def test_a_lone_known_point_leaves_the_first_fog_alone():
    _, model, _ = tiny("ndc", photos=photos_of_a_wall(16))
    before = model.grid.table.clone()
    model.start_around(np.array([[2, 0, 20.0], [900, 0, 20], [-900, 0, 20], [2, 0, 0]]))
    assert torch.equal(model.grid.table, before)


@pytest.mark.parametrize("channels", [3, 4])
def test_opaque_photos_give_the_points_on_which_they_agree(channels):
    alpha = np.full((64, 64, channels - 3), 255, np.uint8)
    photos = [photo._replace(source=np.concatenate([photo.source, alpha], -1)) for photo in photos_of_a_wall(16)]
    assert np.median(nerf.known_points(opened(photos))[:, 2]) == pytest.approx(16, rel=0.03)


def test_recession_moves_a_fog_away_from_the_cameras():
    nearness = []
    for weight in (0, 1):
        config, model, photos = tiny("contracted", f"training.recession_weight={weight}")
        train(config, model, photos, 3)
        nearness.append(model(nerf.make_batch(photos.pixels, config, range(192))).nearness.mean())
    assert nearness[1] < 0.95 * nearness[0]


def test_cameras_that_look_outwards_get_a_ball_around_them():
    position = torch.nn.functional.normalize(torch.randn(9, 3) * torch.tensor([1, 1, 0.1])).double() + 7
    poses = cameras.invert(cameras.look_at(position, 2 * position - 7, torch.tensor([0, 0, 1.0]).double())).numpy()
    photos = [moved(p, pose[:3]) for p, pose in zip(capture("contracted"), poses, strict=False)]
    space = nerf.fit_space(opened(photos))
    assert space.kind == "contracted" and (space.frame @ torch.tensor([7, 7, 7, 1.0]).double())[:3].norm() < 0.5


def test_masked_pixels_are_neither_trained_on_nor_scored(tmp_path):
    Image.fromarray(np.tile(np.arange(16) >= 6, (16, 1))).save(tmp_path / "mask.png")
    results = []
    for hidden in (0, 255):
        photos = [photo._replace(mask=tmp_path / "mask.png") for photo in capture("contracted")]
        for photo in photos:
            photo.source[:, :6] = hidden
        config, model, photos = tiny("contracted", photos=photos)
        results.append(train(config, model, photos) | scores_of(model, photos, config, 2))
    assert results[0] == results[1]
    image, truth = (
        nerf.render_view(model, photos.cameras[0], photos.pixels.has_alpha, config).colour,
        torch.from_numpy(photos.photos[0].source) / 255,
    )
    expected = metrics.psnr((image - truth)[:, 6:].square().mean()).item()
    assert scores_of(model, photos, config, 1)["psnr"] == pytest.approx(expected, rel=1e-5)


def test_micro_batches_and_ranks_see_the_same_rays_and_give_the_same_step():
    config, _, photos = tiny("contracted")
    whole, part = (
        nerf.make_batch(photos.pixels, config, positions) for positions in (range(192, 384), range(256, 320))
    )
    torch.testing.assert_close(take(whole, slice(64, 128)), part, atol=0, rtol=0)
    assert train(*tiny("contracted", "training.micro_batch_size=50"), 3) == pytest.approx(
        train(*tiny("contracted"), 3), rel=1e-3
    )


def test_rays_that_all_miss_still_give_a_step():
    config, model, photos = tiny("box")
    batch = nerf.make_batch(photos.pixels, config, range(192))
    batch = batch._replace(rays=batch.rays._replace(directions=-batch.rays.directions))
    optimizer, scaler = nerf.make_optimizer(model, config.training), torch.amp.GradScaler("cpu", enabled=False)
    assert nerf.train_step(model, optimizer, scaler, config, batch, 1)["grad_norm"] == 0


@pytest.mark.parametrize("total", [1, 2, 30, 1024, 9973])
def test_each_epoch_holds_every_pixel_once(total):
    stream = spread_items(10**12 * total, 2 * total, 0, total)
    assert sorted(stream[:total]) == sorted(stream[total:]) == list(range(total))
    assert spread_items(10**12 * total + total // 2, total, 0, total).tolist() == stream[total // 2 :][:total].tolist()


@pytest.mark.slow
def test_the_demo_scene_is_learnt_and_rendered(tmp_path):
    job = Job("nerf", tmp_path / "run")
    job.run(
        "training.max_it=150",
        "training.decay_it=300",
        "training.batch_size=1024",
        "training.refine_at=[40,80]",
        "training.validate_every=0",
        "training.visualize_every=0",
    )
    scores = job.scores("--full-scale", "--render", "data.film_frames=5")
    assert scores["psnr"] > scores["psnr_mean_colour"] + 5 and scores["ssim"] > 0.7
    names = sorted(path.name for path in (job.folder / "render").iterdir())
    views = [f"{i:03d}_{8 * i:04d}{ending}" for i in range(5) for ending in (".png", "_depth.npy")]
    assert names == [*views, "depth_film_5_frames_16x16.mp4", "film_5_frames_16x16.mp4"]


def test_an_empty_field_is_exactly_right_on_clear_photos_in_any_space():
    clear = [photo._replace(source=np.zeros((16, 16, 4), np.uint8)) for photo in capture("ndc")]
    config, model, photos = tiny("ndc", photos=clear)
    model.grid.table.data[:, 0] = -10
    assert scores_of(model, photos, config, 1)["mse"] == 0


@pytest.mark.cuda
@pytest.mark.parametrize("kind", KINDS)
def test_a_gpu_renders_what_the_cpu_does(kind):
    config, model, photos = tiny(kind, "training.mixed_prec=false")
    train(config, model, photos)
    on_gpu = nerf.Field(config.model, nerf.fit_space(photos).cuda())
    on_gpu.load_state_dict(model.state_dict())
    images = [nerf.render_view(field, photos.cameras[0], False, config).colour.cpu() for field in (model, on_gpu)]
    torch.testing.assert_close(*images, atol=5e-3, rtol=0)


@pytest.mark.parametrize("kind, columns", [*((kind, [1, 1, 1, 30]) for kind in KINDS), ("ndc", [-1, 1, -1, 1])])
def test_an_outlier_is_named_and_neither_trained_on_nor_scored(capsys, kind, columns):
    photos = capture(kind)
    odd = moved(photos[3], photos[3].camera.camera_to_world * columns)._replace(name="odd", source=~photos[3].source)
    items = PosedCapture("scene", Capture([*photos, odd]), hold_out_every=8).items
    assert {item.name for item in items} == {photo.name for photo in photos}
    assert "odd" in capsys.readouterr().err


def test_two_outliers_do_not_hide_each_other():
    photos = capture("contracted")
    far = [moved(photo, photo.camera.camera_to_world * [1, 1, 1, 50]) for photo in photos[:2]]
    assert outliers(cameras.poses_of([photo.camera for photo in photos + far])).tolist() == [False] * 12 + [True] * 2


@pytest.mark.parametrize("size", [(8, 8), (5, 13), (1, 1)])
def test_opaque_pixels_stay_and_gaps_take_a_blend_of_them(size):
    torch.manual_seed(0)
    colour = 0.2 + 0.1 * torch.rand(1, 3, *size)
    opacity = (torch.rand(1, 1, *size) < 0.3).float()
    opacity[..., 0, 0] = 1
    filled = nerf.fill_gaps(torch.cat([colour * opacity, opacity], 1))
    assert torch.equal(filled * opacity, colour * opacity)
    assert filled.min() >= 0.2 and filled.max() <= 0.3
    torch.testing.assert_close(nerf.fill_gaps(torch.zeros(1, 4, *size)), torch.full_like(colour, 0.5))


def test_a_gap_takes_after_its_nearer_side():
    image = torch.zeros(1, 4, 16, 16)
    image[:, 3, :, :2] = 1
    image[..., -2:] = 1
    row = nerf.fill_gaps(image)[0, 0, 8]
    assert (row.diff() >= 0).all() and row[2] < 0.2 and row[-3] > 0.8


def test_one_key_stretches_the_whole_schedule():
    plain, long = (
        read_config(nerf.Config, ROOT / "configs/nerf_cpu.yaml", f"training.stretch={x}").training for x in (1, 3)
    )
    for key in ("max_it", "diffuse_steps", "robust_steps", "refine_at"):
        assert np.array_equal(getattr(long, key), 3 * np.array(getattr(plain, key)))
    assert [nerf.get_lr(3 * it, long) for it in (5, 900)] == pytest.approx([nerf.get_lr(it, plain) for it in (5, 900)])
    assert replace(long) == long
