"""What is particular to two stages and to sampling, on real processes."""

import json
import shutil

import numpy as np
import pytest
import torch
import trimesh

from tests.jobs import Job, assert_same_bits


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    job = Job("prior", tmp_path_factory.mktemp("prior") / "run")
    job.run()
    return job


@pytest.fixture
def job(tmp_path):
    return Job("prior", tmp_path / "run")


def part(checkpoint, *names):
    return {key: weight for key, weight in checkpoint["model"].items() if key.startswith(names)}


@pytest.mark.slow
def test_a_run_resumes_at_the_join_and_after_it_and_the_best_starts_anew(unbroken, job):
    job.run("--exit-after", 8)
    assert "1nna" not in job.checkpoint("model_best.pt")["scores"]
    assert "hold only a VAE" in job.refusal("--sample", 1)
    job.run("--exit-after", 10)
    assert job.checkpoint("model_best.pt")["it"] == 10
    job.run()
    assert_same_bits(job.checkpoint(), unbroken.checkpoint())
    assert "another optimizer" in job.refusal("training.optimizer=adamax", "training.max_it=13")
    assert "training.vae_steps must stay 8" in job.refusal("training.vae_steps=16")


@pytest.mark.slow
def test_a_checkpoint_brings_its_vae_to_other_priors(unbroken, job):
    job.run("--checkpoint", unbroken.folder / "model.pt", "training.vae_steps=0", "model.prior.width=12")
    ours, theirs = (part(x.checkpoint(), "vae.", "shift", "scale") for x in (job, unbroken))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert "points_denoising" in job.rows()[0] and "1nna" in job.rows()[-1]


@pytest.mark.slow
def test_samples_are_in_the_datas_coordinates_and_need_no_data(job, tmp_path):
    (tmp_path / "data").mkdir()
    for i in range(12):
        np.savetxt(tmp_path / f"data/{i}.xyz", np.random.default_rng(i).normal([100, 0, -50], 5, (10 + 3 * i, 3)))
    job.run(tmp_path / "data", "data.dataset=shapes")
    shutil.rmtree(tmp_path / "data")
    report = json.loads(job.run("data.dataset=shapes", "--sample", 20).stdout.splitlines()[-1])
    assert {"evaluations", "sample_time", "global_mean", "points_variance"} < report.keys()
    samples = np.load(job.folder / "samples/samples.npy")
    assert samples.shape == (20, 16, 3) and samples.std((0, 1)) == pytest.approx([5] * 3, abs=1)
    assert samples.mean((0, 1)) == pytest.approx([100, 0, -50], abs=1.5)
    job.run("data.dataset=shapes", "--sample", 4, ranks=2)
    files = sorted((job.folder / "samples").glob("*.ply"))
    assert np.array_equal([trimesh.load(file).vertices for file in files], samples[:4])
    assert (job.folder / "samples/samples.png").exists()


@pytest.mark.slow
def test_two_ranks_cross_the_join_with_the_vae_still_training(job, tmp_path):
    options, alone = ("training.joint_vae_lr=1e-3", "training.penalty_weight=1e-3"), Job("prior", tmp_path / "alone")
    job.run(*options, ranks=2)
    alone.run(*options)
    assert [row["loss"] for row in job.rows()] == pytest.approx([row["loss"] for row in alone.rows()], rel=1e-3)


def test_priors_need_a_trained_vae(job):
    assert "would stay untrained" in job.refusal("training.vae_steps=0")


@pytest.mark.parametrize("split, scale", [("val", 1000), ("train", 1e-3)])
def test_a_cloud_in_other_units_is_named_at_start_up(job, tmp_path, split, scale):
    for number in range(12):
        (folder := tmp_path / "data" / ("val" if number < 3 else "train")).mkdir(parents=True, exist_ok=True)
        np.save(folder / f"{number}.npy", np.random.default_rng(number).normal(size=(20, 3)))
    np.save(tmp_path / "data" / split / "odd.npy", scale * np.random.default_rng(99).normal(size=(20, 3)))
    assert f"{split}/odd.npy" in job.refusal(tmp_path / "data", "data.dataset=shapes")


PRINT_LOSSES = """
def compute_loss(*arguments, honest=compute_loss):
    losses = honest(*arguments)
    print("terms:", *losses)
    return losses
"""


@pytest.mark.slow
@pytest.mark.parametrize("vae_steps, lengths", [(0, {"priors": 100}), (10, {"vae": 10, "priors": 90})])
def test_speed_test_adds_up_the_stages_that_are_not_empty(job, vae_steps, lengths):
    terms = {"vae": "l1 outline global_kl points_kl", "priors": "global_denoising points_denoising"}
    words = "--speed_test", f"training.vae_steps={vae_steps}", "training.max_it=100"
    lines = job.altered(PRINT_LOSSES).run(*words).stdout.splitlines()
    assert {line for line in lines if line.startswith("terms:")} == {f"terms: loss {terms[stage]}" for stage in lengths}
    *stages, whole = (json.loads(line) for line in lines if line.startswith("{"))
    seconds = [count * stage["ms_per_step"] / 1e3 for count, stage in zip(lengths.values(), stages, strict=True)]
    assert whole["run_time"] == pytest.approx(sum(seconds), abs=1e-3)
