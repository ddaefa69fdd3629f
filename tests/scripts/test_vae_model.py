import random

import numpy as np
import pytest
import torch
import trimesh
from torch.distributions import Normal, kl_divergence

import train_vae as vae
from common.core.config import CONFIGS, load_config
from common.data.fitting import sample_nodes
from common.formats import primx
from common.geometry.primitives import Primitives, node_positions
from tests.jobs import ROOT, Job
from tests.mesh_files import write_boxes

CPU = torch.device("cpu")
MLP = ("model.model_type=mlp", "model.mlp_width=32", "model.frequencies=10")


def tiny(*overrides):
    config = load_config(vae.Config, ROOT / "tests/configs/vae.yaml", overrides)
    return config, vae.VAE(config), vae.open_shapes(config.data)


def test_kl_matches_torch_distributions():
    mean, log_variance = torch.randn(2, 50)
    expected = kl_divergence(Normal(mean, (log_variance / 2).exp()), Normal(0, 1))
    torch.testing.assert_close(vae.kl_from_standard_normal(mean, log_variance), expected)


def test_normalised_channels_are_the_published_ones():
    values = torch.tensor([0.1, 0, 0.25, 0.5, 0.75, 1]).view(1, 6, 1, 1, 1).expand(1, 6, 8, 8, 8)
    patches = vae.normalise(Primitives(torch.tensor([[0.07, 0.1, 0.2, 0.3]]), values), incl_srt=True)
    assert patches[0, :, 1, 2, 3].tolist() == pytest.approx([0.2, 0.1, 0.2, 0.3, 0.5, -1, -0.5, 0, 0.5, 1])


@pytest.mark.parametrize("incl_srt", [False, True])
def test_denormalise_is_the_inverse(incl_srt):
    primitives = Primitives(torch.rand(5, 4), torch.rand(5, 6, 8, 8, 8))
    given = torch.zeros(5, 4) if incl_srt else primitives.srt
    torch.testing.assert_close(vae.denormalise(vae.normalise(primitives, incl_srt), given), primitives)


@pytest.mark.parametrize("error, expected", [("l1", (1, 2, 3)), ("mse", (1, 4, 9))])
def test_each_part_of_the_loss_has_its_channels_and_weight(error, expected):
    training = vae.TrainingConfig(error=error, colour_weight=10, material_weight=100, kl_weight=1000)
    patches, zeros = torch.tensor([1.0, 2, 2, -2, 3, 3]).view(1, 6, 1, 1, 1), torch.zeros(1, 1, 4, 4, 4)
    losses = vae.compute_loss(vae.Output(patches, zeros + 2, zeros), vae.Batch(0 * patches, zeros), training)
    assert [losses[name] for name in ("distance", "colour", "material", "kl")] == [*expected, 2]
    assert losses["loss"] == np.dot([*expected, 2], [1, 10, 100, 1000])


@pytest.mark.parametrize("seed", range(6))
def test_augmenting_moves_centres_and_nodes_together(seed):
    cubes = sample_nodes(torch.rand(3, 4), lambda points: np.linalg.norm(points, axis=1)[:, None].repeat(6, 1))
    moved = vae.augment(cubes, np.random.default_rng(seed), 3, range(3))
    assert not torch.equal(moved.srt, cubes.srt)
    torch.testing.assert_close(moved.values[:, 0].flatten(), node_positions(moved.srt).norm(dim=-1).flatten())


def test_varied_materials_cover_their_range_and_leave_the_rest():
    values = torch.rand(400, 6, 8, 8, 8) * torch.tensor([1, 1, 1, 1, 0, 0]).view(6, 1, 1, 1)
    vae.vary_materials(varied := values.clone(), torch.rand(400, 5))
    levels = varied[:, 4:].mean((2, 3, 4))
    assert torch.equal(varied[:, :4], values[:, :4]) and 70 < levels.any(1).sum() < 130
    assert all(column.histc(5, 0, 1).all() for column in levels.T) and 0 <= varied.min() <= varied.max() <= 1


def test_the_published_config_has_the_published_size():
    with torch.device("meta"):
        model = vae.VAE(load_config(vae.Config, CONFIGS / "vae.yaml"))
    assert sum(weight.numel() for weight in model.parameters()) == 28_317_744


def original_names():
    """The layers of the original with one block at each resolution, in the order in which a patch passes them."""

    def block(name, shortcut=False):
        return [f"{name}.{layer}" for layer in ["norm1", "conv1", "norm2", "conv2"] + ["shortcut"] * shortcut]

    attention = [f"mid_block.attns.0.{layer}" for layer in ("norm", "attn.qkv", "attn.proj")]
    middle = [*block("mid_block.nets.0"), *attention, *block("mid_block.nets.1")]
    down = [*block("down_blocks.0.nets.0"), "down_blocks.0.downsample", *block("down_blocks.1.nets.0", True)]
    up = [*block("up_blocks.0.nets.0"), "up_blocks.0.upsample", *block("up_blocks.1.nets.0", True)]
    layers = [f"encoder.{layer}" for layer in ("conv_in", *down, *middle, "norm_out", "conv_out")]
    layers += ["quant_conv", "post_quant_conv"]
    layers += [f"decoder.{layer}" for layer in ("conv_in", *middle, *up, "norm_out", "conv_out")]
    return [f"{layer}.{kind}" for layer in layers for kind in ("weight", "bias")[: 1 if "qkv" in layer else 2]]


@pytest.mark.parametrize("prefix", ["", "module."])
def test_the_originals_weights_find_their_layers_in_any_order(prefix):
    state = tiny()[1].state_dict()
    theirs = [(prefix + name, weight) for name, weight in zip(original_names(), state.values(), strict=True)]
    random.Random(0).shuffle(theirs)
    torch.testing.assert_close(primx.translate_checkpoint({"model_state_dict": dict(theirs)}, list(state)), state)


def test_the_waves_start_as_an_orthonormal_basis():
    waves, fields = vae.Waves(2, 512), torch.randn(3, 2, 512)
    torch.testing.assert_close(waves.synthesise(waves.analyse(fields)), fields, atol=1e-4, rtol=0)
    torch.testing.assert_close(waves.analyse(fields)[..., 0], fields.sum(2) / 512**0.5)


def test_pca_is_as_good_as_an_exact_one():
    config, _, shapes = tiny("data.num_prims=64")
    mean, axes = vae.fit_pca(shapes["train"], config)
    centred = vae.normalise(shapes["train"].read_cubes(np.arange(320)), False).flatten(1) - mean
    least = torch.linalg.svdvals(centred)[64:].square().sum().item()
    assert axes.shape == (3072, 64)
    assert (centred @ axes @ axes.T - centred).square().sum().item() == pytest.approx(least, rel=1e-3)


def test_scores_are_those_of_the_posterior_mean():
    config, model, shapes = tiny()
    scores = vae.evaluate(model, shapes["val"], vae.fit_pca(shapes["train"], config), config, CPU, None, True)
    patches = vae.normalise(shapes["val"].read_cubes(np.arange(shapes["val"].cubes)), False)
    errors = (model(vae.Batch(patches, torch.zeros(1))).patches - patches).square().detach()
    assert scores["psnr"] == pytest.approx(10 * np.log10(4 / errors.mean().item()), abs=1e-3)
    assert scores["mse_colour"] == pytest.approx(errors[:, 1:4].mean().item(), rel=1e-4)


def test_an_epoch_holds_every_patch_once_on_any_number_of_ranks():
    config, _, shapes = tiny("data.augment=false", "training.batch_size=10", "data.incl_srt=true")
    batches = [vae.make_batch(shapes["train"], config, range(10), it) for it in range(8)]
    everything = vae.normalise(shapes["train"].read_cubes(np.arange(80)), True)
    assert torch.equal(torch.cat([batch.patches for batch in batches]).unique(dim=0), everything.unique(dim=0))
    config.data.augment = True
    whole, *parts = (vae.make_batch(shapes["train"], config, x, 3) for x in (range(10), range(5), range(5, 10)))
    torch.testing.assert_close([torch.cat(pair) for pair in zip(*parts, strict=True)], list(whole))


@pytest.mark.parametrize("overrides", [(), MLP, (*MLP, "data.incl_srt=true", "model.latent_channels=2")])
def test_training_lowers_the_loss_and_micro_batches_change_nothing(overrides):
    ends = []
    for micro in ("null", 5):
        torch.manual_seed(0)
        config, model, shapes = tiny(*overrides, f"training.micro_batch_size={micro}")
        optimizer, scaler = vae.make_optimizer(model, config.training), torch.amp.GradScaler("cpu", enabled=False)
        batch = vae.make_batch(shapes["train"], config, range(12), 0)
        losses = [vae.train_step(model, optimizer, scaler, config, batch, it, lambda _: None) for it in range(8)]
        assert losses[-1]["loss"] < 0.95 * losses[0]["loss"]
        ends.append(losses[-1])
    assert ends[0] == pytest.approx(ends[1], rel=1e-2)


@pytest.mark.slow
def test_a_folder_is_prepared_trained_on_and_exported_in_place(tmp_path):
    job, data = Job("vae", tmp_path / "run"), (tmp_path / "data", "data.dataset=meshes", "data.num_prims=64")
    write_boxes(tmp_path / "data", [0])
    assert "too few meshes to split" in job.run(*data, "--prepare").stderr and not job.folder.exists()
    assert "too few meshes to split" in job.refusal(*data)
    write_boxes(tmp_path / "data", range(1, 12))
    assert "11 prepared, 1 ready" in job.run(*data, "--exit-after", 2).stdout
    job.run(*data, "--export", "--max-eval", 1)
    (file,) = job.folder.glob("export/*_fitted.glb")
    source = trimesh.load(tmp_path / "data" / file.name.split("_")[1] / "model.off")
    np.testing.assert_allclose(trimesh.load(file).bounds, source.bounds, atol=0.05)


@pytest.mark.cuda
@pytest.mark.parametrize("overrides", [(), MLP])
def test_a_gpu_scores_and_draws_what_the_cpu_does(overrides):
    config, model, shapes = tiny(*overrides, "training.mixed_prec=false")
    pca, results = vae.fit_pca(shapes["train"], config), []
    for device in (CPU, torch.device("cuda")):
        scores = vae.evaluate(model.to(device), shapes["val"], pca, config, device, None, False)
        results.append((scores, np.asarray(vae.visualize(model, shapes["val"], config, device, 1), float)))
    assert results[1][0] == pytest.approx(results[0][0], rel=1e-2)
    assert np.abs(results[1][1] - results[0][1]).mean() < 2


def test_each_patch_has_an_augmentation_of_its_own_that_keeps_its_nodes_in_place():
    cube = sample_nodes(
        torch.tensor([[0.1, 0.2, 0.4, 0.8]]), lambda points: np.c_[np.abs(points).prod(1), [[1, 2, 3, 4, 5]] * 512]
    )
    moved = vae.augment(
        Primitives(*(part.repeat_interleave(999, 0) for part in cube)), np.random.default_rng(0), 999, range(999)
    )
    assert len(moved.srt.unique(dim=0)) == 48 and len(moved.values[:, 1:, 0, 0, 0].unique(dim=0)) == 6
    torch.testing.assert_close(moved.values[:, 0], node_positions(moved.srt).abs().prod(-1))
