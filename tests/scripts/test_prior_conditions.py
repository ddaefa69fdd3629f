import math
import shutil
from dataclasses import asdict
from itertools import chain

import numpy as np
import pytest
import torch

import train_prior as prior
from common.core.config import load_config
from common.core.errors import UserError
from common.data import conditions
from common.data.shapes import Shape, built_in_clouds, folder_clouds, rescaled
from common.evaluation.cloud_metrics import SampleScorer
from tests.jobs import ROOT, Job

KINDS = ["class", "voxels", "embedding"]


def complete(section, earlier, shapes, is_new=False):
    vars(section).update(conditions.condition_keys(asdict(section), earlier, shapes, is_new))


def tiny(kind, *overrides):
    words = [f"model.prior.condition={kind}", "model.prior.voxels=4", *overrides]
    config = load_config(prior.Config, ROOT / "tests/configs/prior.yaml", words)
    clouds = prior.open_shapes(config.data)["train"]
    complete(config.model.prior, {}, clouds)
    model = prior.LION(config)
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    return config, model, clouds


@pytest.mark.parametrize("method", ["ancestral", "ddim", "ode"])
@pytest.mark.parametrize("kind", KINDS)
def test_every_sampler_follows_every_kind_and_guidance_0_ignores_it(kind, method):
    config, model, clouds = tiny(kind, f"model.sampler.method={method}")
    asked = prior.conditions_of(clouds[:2], config)
    free, first, both = (prior.sample_batch(model, config, 0, 3, x).points for x in (None, asked[:1], asked))
    assert torch.equal(first[::2], both[::2])
    assert (first[1] - both[1]).abs().max() > 1e-3 < (first - free).abs().max()
    config.model.sampler.guidance = 0
    assert torch.equal(prior.sample_batch(model, config, 0, 3, asked).points, free)


def test_guidance_extrapolates_the_velocity_and_costs_twice_as_much():
    config, model, clouds = tiny("class", "model.sampler.method=ddim", "model.sampler.steps=1")
    drawn = {}
    for config.model.sampler.guidance in (0, 1, 3):
        drawn[config.model.sampler.guidance] = prior.sample_batch(
            model, config, 0, 3, prior.conditions_of(clouds, config)
        )
    torch.testing.assert_close(
        drawn[3].global_latent, drawn[0].global_latent + 3 * (drawn[1].global_latent - drawn[0].global_latent)
    )
    assert [samples.evaluations[0] for samples in drawn.values()] == [2, 2, 4]

    config.model.sampler.global_guidance = 1
    apart = prior.sample_batch(model, config, 0, 3, prior.conditions_of(clouds, config))
    assert torch.equal(apart.global_latent, drawn[1].global_latent)
    assert not torch.allclose(apart.points, drawn[1].points)
    assert apart.evaluations[0] == 3


@pytest.mark.parametrize("kind", KINDS)
def test_conditions_are_dropped_as_often_as_asked_and_train_every_weight(kind):
    config, model, clouds = tiny(kind, "training.condition_drop=0.25", "training.batch_size=400")
    batch = prior.make_batch(clouds, model.layout, config, range(400), 0)
    dropped = batch.condition[:, -1] == 0
    assert 75 < dropped.sum() < 125 and not batch.condition[dropped].any()
    prior.compute_loss(model.run(batch, False, model.priors), batch, config.training)["loss"].backward()
    assert [name for name, weight in model.priors.named_parameters() if not weight.grad.any()] == []


def test_a_latent_point_reads_the_voxel_in_which_it_lies():
    config, model, _ = tiny("voxels", "model.prior.voxel_box=[10,20,30,2]")
    model.shift[:], model.scale[()] = torch.tensor([9, 21, 30]), 3
    points = torch.tensor([[8.5, 20.5, 31.5], [11.5, 20.5, 28.5]])  # the centres of cells (0, 2, 3) and (3, 2, 0)
    condition = prior.conditions_of([Shape("", "", "", lambda: points[:1].numpy())], config)
    assert condition[0, :-1].view(4, 4, 4).nonzero().tolist() == [[0, 2, 3]]
    conditioner = model.priors.conditioner
    conditioner.convs.register_forward_hook(lambda _, inputs, output: inputs[0].expand_as(output))
    features = conditioner(condition, points, model.denormalise).near(model.normalise(points)[None])
    torch.testing.assert_close(features[0, :, 0], torch.tensor([1.0, 0.0]))


def test_a_shape_and_its_grid_are_the_same_condition(tmp_path, capsys):
    kind, cloud = conditions.ByVoxels(8, (0, 0, 0, 0.9)), built_in_clouds(1)["train"][0]
    files = {
        "grid": kind.of(cloud).reshape(8, 8, 8) > 0,
        "cloud": cloud.points(),
        "millimetres": 500 * cloud.points() + 70,
    }
    for name, content in files.items():
        np.save(tmp_path / f"{name}.npy", content)
        assert np.abs(kind.read(str(tmp_path / f"{name}.npy")) - kind.of(cloud)).sum() <= 4 * (name == "millimetres")
        assert ("centred and scaled" in capsys.readouterr().err) == (name == "millimetres")


@pytest.mark.parametrize(
    "kind, content, message",
    [
        (conditions.ByVoxels(8, (0, 0, 0, 1)), np.ones((4, 4, 4)), r"is \[4, 4, 4\].*is \[8, 8, 8\]"),
        (conditions.ByVoxels(2, (0, 0, 0, 1)), np.zeros((2, 2, 2)), "at least one 1"),
        (conditions.ByVoxels(2, (0, 0, 0, 1)), np.full((2, 2, 2), 0.3), "only 0 and 1"),
        (conditions.ByEmbedding(16, 1), np.ones((1, 512)), "has 512 numbers, and the model takes 16"),
        (conditions.ByEmbedding(16, 1), np.ones((4, 4)), "not one vector"),
        (conditions.ByEmbedding(2, 1), np.array([1, math.nan]), "not finite"),
        (conditions.ByEmbedding(2, 1), np.ones(70_000), "limit of 65,536"),
        (conditions.ByClass(("lamp", "sofa")), 0, "its classes are lamp, sofa"),
    ],
)
def test_a_wrong_condition_is_explained(tmp_path, kind, content, message):
    np.save(tmp_path / "x.npy", content)
    with pytest.raises(UserError, match=message):
        kind.read(str(tmp_path / "x.npy"))


def test_a_shapenet_class_answers_to_its_name():
    assert conditions.ByClass(("02691156", "03001627")).read("chair").tolist() == [0, 1]


@pytest.mark.parametrize("kind", KINDS)
def test_a_new_run_on_part_of_the_data_keeps_its_checkpoints_settings(kind):
    config, _, clouds = tiny(kind)
    new = prior.PriorConfig(condition=kind)
    complete(new, asdict(config.model.prior), clouds[1:3], is_new=True)
    assert prior.kind_of(new)[-2:] == prior.kind_of(config.model.prior)[-2:]


def test_a_new_class_starts_new_priors_but_stops_a_resume_at_once():
    clouds, new = tiny("class")[2], prior.PriorConfig(condition="class")
    earlier = asdict(prior.PriorConfig(condition="class", classes=("chair", "lamp", "sofa")))
    complete(new, earlier, clouds, is_new=True)
    assert new.classes == ("chair", "lamp", "sofa", "table")
    with pytest.raises(UserError, match=r"class table.*data\.categories"):
        complete(prior.PriorConfig(condition="class"), earlier, clouds)


def test_a_condition_is_read_as_the_model_was_trained(tmp_path):
    config, model, clouds = tiny("voxels", "data.rescale=true", "training.condition_drop=0")
    small = clouds[0]._replace(points=lambda: 0.6 * clouds[0].points() + 0.1)
    np.save(tmp_path / "small.npy", small.points())
    path = str(tmp_path / "small.npy")
    given, _ = prior.read_prompt(model, config, path)
    assert torch.equal(given, prior.conditions_of([rescaled(small)], config))
    for text, config.model.sampler.guidance in ((None, 1), (path, 2)):
        with pytest.raises(UserError, match="condition_drop=0"):
            prior.read_prompt(model, config, text)
    with pytest.raises(UserError, match=r"trained with model\.prior\.condition"):
        prior.read_prompt(tiny("none")[1], config, "chair")


def write_shapes(root):
    for cloud in built_in_clouds(40)["train"]:
        (root / cloud.category).mkdir(parents=True, exist_ok=True)
        np.save(root / f"{cloud.name}.npy", cloud.points()[:64])
        np.save(root / f"{cloud.name}.embedding.npy", cloud.embedding()[None].astype(np.float16))


def test_embeddings_are_not_shapes_and_a_missing_one_is_named(tmp_path):
    write_shapes(tmp_path / "data")
    (tmp_path / "data/lamp/train_2.embedding.npy").unlink()
    clouds = [*chain(*folder_clouds(str(tmp_path / "data"), str(tmp_path / "cache"), ()).values())]
    assert len(clouds) == 40
    with pytest.raises(UserError, match=r"lamp/train_2\.embedding\.npy"):
        complete(prior.PriorConfig(condition="embedding"), {}, clouds)


def test_obedience_is_perfect_for_the_sources_themselves():
    shapes = built_in_clouds(32)
    scorer = SampleScorer(shapes["train"][:4], shapes["val"], 64, (), torch.device("cpu"))
    same, shifted = (scorer.score(scorer.references.roll(step, 0), conditioned=True) for step in (0, 1))
    assert (same["same_class"], shifted["same_class"]) == (1, 0)
    assert same["chamfer_to_source"] < 1e-6 < 0.01 < shifted["chamfer_to_source"]


@pytest.mark.parametrize(
    "kind, given", [("class", "sofa"), pytest.param("embedding", "lr=1.npy", marks=pytest.mark.slow)]
)
def test_a_conditioned_run_samples_without_its_data(tmp_path, kind, given):
    write_shapes(tmp_path / "data")
    job, words = Job("prior", tmp_path / "run"), ("data.dataset=shapes", f"model.prior.condition={kind}")
    job.run(tmp_path / "data", *words, "training.validate_every=0", "training.visualize_every=0")
    assert 0 <= job.rows("val")[-1]["same_class"] <= 1
    shutil.copy(tmp_path / "data/sofa/train_3.embedding.npy", tmp_path / "lr=1.npy")
    shutil.rmtree(tmp_path / "data")
    samples = []
    for condition in ((), ("--condition", given)):
        job.run(*words, "--sample", 2, *condition)
        samples.append(np.load(job.folder / "samples/samples.npy"))
    assert samples[0].shape == (2, 16, 3) and not np.array_equal(*samples)


@pytest.mark.cuda
@pytest.mark.parametrize("kind", KINDS)
def test_a_gpu_samples_as_the_cpu_does(kind):
    config, model, clouds = tiny(kind, "model.sampler.method=ddim", "model.sampler.guidance=2")
    asked = prior.conditions_of(clouds, config)
    here, there = (prior.generate(model.to(device), config, 3, asked)[0].clouds for device in ("cpu", "cuda"))
    assert (here - there).abs().mean() < 0.05
