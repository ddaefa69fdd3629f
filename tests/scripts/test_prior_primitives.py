import shutil

import numpy as np
import pytest
import torch
import trimesh

import train_prior as prior
import train_vae
from common.core.config import load_config
from common.core.errors import UserError
from common.core.loader import random_subset
from common.data import demo_shapes
from common.data.fitting import place_cubes, sample_nodes
from common.data.shapes import Shape, built_in_meshes, measure_tokens
from common.evaluation import meshing
from common.evaluation.meshing import extract_surface, is_one_piece, surface_points, write_meshes
from tests.jobs import FIXTURES, ROOT, Job

VAE = FIXTURES / "format_1/vae/model.pt"


def tiny(tmp_path, *overrides, vae=VAE):
    words = [f"model.vae_checkpoint={vae}", f"data.cache_dir={tmp_path / 'cache'}", *overrides]
    config = load_config(prior.Config, ROOT / "tests/configs/prior_primitives.yaml", words)
    model, config, _ = prior.build(config, {}, torch.device("cpu"), history=None, trains=True)
    return config, model.vae


def ball(count, radius=0.6):
    surface = torch.nn.functional.normalize(torch.randn(2000, 3), dim=1).numpy() * radius
    paint = np.array([1, 0.5, 0, 1, 0])
    return sample_nodes(
        place_cubes(surface, count),
        lambda x: np.column_stack([radius - np.linalg.norm(x, axis=1), np.tile(paint, (len(x), 1))]),
    )


def test_tokens_decode_to_what_train_vae_reconstructs(tmp_path):
    config, vae = tiny(tmp_path)
    shape = built_in_meshes(1, config.model.primitives.count)["train"][0]
    theirs = load_config(train_vae.Config, VAE.with_name("config.yaml"))
    network = train_vae.VAE(theirs)
    network.load_state_dict(torch.load(VAE, weights_only=True)["model"])
    expected = train_vae.rebuild(network, shape, theirs, torch.device("cpu"))
    tokens = vae.encode(shape.fit()[0])
    assert torch.equal(tokens[:, :4], expected["fitted"].srt[:, [1, 2, 3, 0]].float())
    assert torch.equal(vae.decode(tokens).srt, expected["fitted"].srt.float())
    torch.testing.assert_close(vae.decode(tokens).values, expected["reconstructed"].values)


def test_latents_are_encoded_once_for_each_vae_and_standardised(tmp_path, capsys):
    config, vae = tiny(tmp_path)
    clouds = prior.open_meshes(config.data, vae, side=0)["train"]
    cut = next((tmp_path / "cache").rglob("*.npy"))
    whole = cut.read_bytes()
    cut.write_bytes(whole[:-4])
    prior.open_meshes(config.data, vae, side=0)
    assert cut.read_bytes() == whole
    next(vae.parameters()).data += 1
    prior.open_meshes(config.data, vae, side=0)
    assert [line.split()[1] for line in capsys.readouterr().out.splitlines()] == ["15", "1", "15"]
    model = prior.GridDiffusion(config, vae)
    model.shift[:], model.scale[:] = measure_tokens(clouds)
    tokens = torch.cat([model.normalise(torch.from_numpy(cloud.tokens())) for cloud in clouds])
    assert tokens.mean(0).abs().max() < 1e-3 and (tokens.std(0, correction=0) - 1).abs().max() < 1e-3


def test_surface_points_and_meshes_lie_on_a_ball(tmp_path, capsys):
    primitives = ball(64)
    points = surface_points(primitives, 2000)
    assert np.abs(np.linalg.norm(points, axis=1) - 0.6).max() < 0.01 and np.abs(points.mean(0)).max() < 0.03
    empty = primitives._replace(values=-primitives.values.abs() - 1)
    write_meshes(tmp_path, [empty, primitives])
    assert [path.name for path in tmp_path.iterdir()] == ["sample_0001.glb"]
    assert "sample 0 has no surface" in capsys.readouterr().err
    mesh = trimesh.load(tmp_path / "sample_0001.glb", force="mesh")
    assert mesh.volume == pytest.approx(4 / 3 * np.pi * 0.6**3, rel=0.03)
    assert b"COLOR_0" in (tmp_path / "sample_0001.glb").read_bytes()


@pytest.mark.parametrize(
    "vae, overrides, message",
    [
        ("nowhere.pt", (), "is no file"),
        (FIXTURES / "format_1/prior/model.pt", (), "train_vae.py did not write"),
        (VAE, ("training.vae_steps=5",), "training.vae_steps must be 0"),
        (VAE, ("model.prior.condition=voxels",), "point clouds only"),
    ],
)
def test_mistakes_are_named(tmp_path, vae, overrides, message):
    with pytest.raises(UserError, match=message):
        tiny(tmp_path, *overrides, vae=vae)


@pytest.mark.slow
def test_a_run_keeps_its_vae(tmp_path):
    job, file = Job("prior_primitives", tmp_path / "run"), shutil.copy(VAE, tmp_path / "vae.pt")
    words = (f"model.vae_checkpoint={file}", "model.prior.condition=class", "training.validate_every=0")
    job.run(*words, "--exit-after", 2, "--max-eval", 1)

    def sample():
        report = job.run(*words, "--sample", 2, "--condition", "lamp").stdout.rpartition('"global_mean"')[2]
        return report, {path.name: path.read_bytes() for path in (job.folder / "samples").iterdir()}

    before, retrained = sample(), torch.load(VAE, weights_only=True)
    torch.save(retrained | {"model": {name: x + 1 for name, x in retrained["model"].items()}}, file)
    assert sample() == before and "samples.png" in before[1]
    assert "now holds other weights" in job.run(*words, "--exit-after", 2, "--max-eval", 1).stdout
    file.unlink()
    assert " 0 encoded" in job.run(*words, "--exit-after", 3, "--max-eval", 1).stdout


def test_a_subset_of_the_built_in_shapes_has_every_family():
    names = random_subset(demo_shapes.shape_names("train", 512), 64)
    assert len(set(names)) == 64 and {name.split("/")[0] for name in names} == set(demo_shapes.FAMILIES)


def test_only_the_samples_asked_for_are_meshed_and_none_after_a_stop_signal(tmp_path, monkeypatch):
    (config, vae), meshed = tiny(tmp_path, "model.sampler.batch_size=3"), []
    monkeypatch.setattr(meshing, "extract_surface", lambda *given: meshed.append(1) or extract_surface(*given))
    model = prior.GridDiffusion(config, vae)
    four, six = (prior.generate(model, config, count)[0].clouds for count in (4, 6))
    assert len(meshed) == 10 and torch.equal(four, six[:4])
    monkeypatch.setattr(prior.ranks, "signals_received", {15})
    prior.sample_batch(model, config, 0, 3, None)
    assert len(meshed) == 10


def fitted(parts, count=128):
    surface = demo_shapes.shape_surface(parts, 16 * count, np.random.default_rng(0))
    return sample_nodes(place_cubes(surface, count), lambda x: demo_shapes.shape_field(parts, x))


def test_a_chair_is_broken_if_a_leg_is_loose_and_also_if_it_is_gone():
    _, (leg, *rest) = demo_shapes.demo_shape("train", 0)
    whole = fitted([leg, *rest])
    assert is_one_piece(whole)
    assert not is_one_piece(fitted([leg._replace(centre=leg.centre - [0, 0.25, 0]), *rest]))
    assert not is_one_piece(sample_nodes(whole.srt, lambda x: demo_shapes.shape_field(rest, x)))
    assert not is_one_piece(whole._replace(values=-whole.values.abs() - 1))


@pytest.mark.parametrize("index", range(4))
def test_cubes_placed_on_a_coarse_grid_lie_on_the_shape_and_cover_it(index):
    _, parts = demo_shapes.demo_shape("val", index)
    parts = [part._replace(centre=np.add(part.centre, [0.05, -0.03, 0.01])) for part in parts]  # unsymmetric
    grid = prior.coarse_grid(fitted(parts), 32)
    places = prior.places_on(grid, 128)
    assert np.abs(demo_shapes.shape_field(parts, places[:, :3].numpy())[:, 0]).mean() < 0.008
    surface = torch.from_numpy(demo_shapes.shape_surface(parts, 2000, np.random.default_rng(1)))
    assert ((surface[:, None] - places[:, :3]).abs().amax(2) < places[:, 3]).any(1).all()

    points = places[:, None, :3] + places[:, None, 3:] * prior.lattice(prior.PROBES)
    distances = torch.from_numpy(demo_shapes.shape_field(parts, points.view(-1, 3).numpy())[:, 0])
    expected = 1 + (distances * 16 / prior.BAND).clamp(-1, 1)
    assert (prior.probe(grid[None], places[None]).flatten() - expected).abs().mean() < 0.06


def code_of(grids, patch, components):
    code = prior.GridCode(prior.PrimitivesConfig(grid=len(grids[0]), patch=patch, components=components))
    code.fit([Shape("", "", "", grid=grid.numpy) for grid in grids])
    return code


def test_a_token_holds_the_cells_around_its_centre():
    coordinates = prior.lattice(16).T.reshape(3, 16, 16, 16)
    torch.testing.assert_close(code_of(coordinates, 8, 4).patches(coordinates).mean(2).T, prior.lattice(2))


@pytest.mark.parametrize("patch", [0, 4])
def test_the_code_keeps_blends_of_its_grids_and_gives_tokens_a_variance_of_one(patch):
    generator = torch.Generator().manual_seed(0)
    grids = torch.randn(40, 3, generator=generator) * torch.tensor([3, 1, 0.3])
    grids = 1 + (grids @ torch.randn(3, 8**3, generator=generator)).view(-1, 8, 8, 8)
    code = code_of(grids, patch, components=30)
    blend = grids[:1].lerp(grids[1:2], 0.3)
    torch.testing.assert_close(code.decode(code.encode(blend)), blend, atol=1e-3, rtol=0)
    assert code.encode(grids).square().mean() == pytest.approx(1, abs=0.01)
    torch.manual_seed(1)
    assert torch.equal(code_of(grids, patch, components=30).axes, code.axes)


def test_a_new_grid_has_small_tokens_in_a_code_of_few_shapes():
    grids = torch.randn(7, 8, 8, 8, generator=torch.Generator().manual_seed(0))
    code = code_of(grids[[0, 1, 2, 3, 4, 5, 5, 5]], patch=0, components=30)
    assert code.encode(grids[6:]).abs().max() < 1
    torch.testing.assert_close(code.decode(code.encode(grids[:6])), grids[:6], atol=1e-3, rtol=0)


def test_a_grid_of_several_tokens_trains_and_samples(tmp_path):
    config, vae = tiny(tmp_path, "model.primitives.patch=8")
    model = prior.GridDiffusion(config, vae)
    shapes = prior.open_meshes(config.data, vae, side=16)["train"]
    model.fit_code(shapes)
    errors = model.run(prior.make_batch(shapes, model.layout, config, range(2), 0), False, model.priors).errors
    assert errors.global_latent.shape == (2, 8, 5) and errors.global_latent.isfinite().all()
    assert prior.generate(model, config, 2)[0].clouds.isfinite().all()


@pytest.mark.parametrize("value", [-1, 0, 2, np.nan])
def test_a_grid_without_a_surface_still_gives_cubes(value):
    assert prior.places_on(torch.full((8, 8, 8), float(value)), 16).isfinite().all()


def test_a_new_run_gets_a_grid_and_a_stored_one_keeps_its_design():
    assert [prior.grid_side(count, {}) for count in (128, 2048)] == [32, 64]
    assert prior.grid_side(128, {"model": {"primitives": {"count": 128}}}) == 0
    assert prior.grid_side(128, {"model": {"primitives": {"grid": 16}}}) == 16
