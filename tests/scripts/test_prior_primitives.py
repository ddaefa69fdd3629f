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
from common.data.shapes import built_in_meshes, measure_tokens
from common.evaluation import meshing
from common.evaluation.meshing import extract_surface, surface_points, write_meshes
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
    clouds = prior.open_meshes(config.data, vae)["train"]
    cut = next((tmp_path / "cache").rglob("*.npy"))
    whole = cut.read_bytes()
    cut.write_bytes(whole[:-4])
    prior.open_meshes(config.data, vae)
    assert cut.read_bytes() == whole
    next(vae.parameters()).data += 1
    prior.open_meshes(config.data, vae)
    assert [line.split()[1] for line in capsys.readouterr().out.splitlines()] == ["15", "1", "15"]
    model = prior.PrimitiveDiffusion(config, vae)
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
    file.unlink()
    assert " 0 encoded" in job.run(*words, "--exit-after", 3, "--max-eval", 1).stdout


def test_a_subset_of_the_built_in_shapes_has_every_family():
    names = random_subset(demo_shapes.shape_names("train", 512), 64)
    assert len(set(names)) == 64 and {name.split("/")[0] for name in names} == set(demo_shapes.FAMILIES)


def test_only_the_samples_asked_for_are_meshed_and_none_after_a_stop_signal(tmp_path, monkeypatch):
    (config, vae), meshed = tiny(tmp_path, "model.sampler.batch_size=3"), []
    monkeypatch.setattr(meshing, "extract_surface", lambda *given: meshed.append(1) or extract_surface(*given))
    model = prior.PrimitiveDiffusion(config, vae)
    four, six = (prior.generate(model, config, count)[0].clouds for count in (4, 6))
    assert len(meshed) == 10 and torch.equal(four, six[:4])
    monkeypatch.setattr(prior.ranks, "signals_received", {15})
    prior.sample_batch(model, config, 0, 3, None)
    assert len(meshed) == 10
