"""A command does what it says, or stops, and an export replaces no other."""

import shutil

import numpy as np
import pytest
import torch

from common.core import device
from common.core.errors import UserError
from tests.jobs import FIXTURES, Job, contents
from tests.scripts.test_held_out import wall

EXPORTS = {
    "srt": ("render", "--render", "--max-eval", 1),
    "cascade": ("render", "--render", "--max-eval", 1),
    "nerf": ("render", "--render", "--max-eval", 1, "data.film_frames=2"),
    "vae": ("export", "--export", "--max-eval", 1, "data.grid=16", "data.texture_size=0"),
    "prior": ("samples", "--sample", 2),
}


def files_in(folder):
    return {path.relative_to(folder): data for path, data in contents(folder).items()}


@pytest.mark.every_script
def test_a_second_export_sets_the_first_aside_unless_it_is_the_same(copy):
    if copy.name not in EXPORTS:
        pytest.skip("it exports as the prior does")
    name, *words = EXPORTS[copy.name]
    other = copy.checkpoint()
    other["model"] = {
        key: x * 0.9 if x.is_floating_point() and "space" not in key else x for key, x in other["model"].items()
    }
    torch.save(other, copy.folder.parent / "other.pt")
    copy.run(*words)
    first = files_in(copy.folder / name)
    copy.run(*words)
    assert not list(copy.folder.glob(f"{name}.*"))
    copy.run(*words, "--checkpoint", "other.pt")
    assert files_in(copy.folder / f"{name}.1") == first != files_in(copy.folder / name)
    assert not list(copy.folder.glob(".*.partial"))


def test_a_finished_run_refuses_settings_that_it_would_not_use(copy):
    before = contents(copy.folder)
    shutil.copy(copy.folder / "model.pt", copy.folder.parent / "other.pt")
    for words in (["training.lr=0.5"], ["data.num_input_views=3"], ["seed=1"], ["--checkpoint", "other.pt"]):
        message = copy.refusal(*words)
        assert words[0].split("=")[0] in message and "--outdir" in message
    assert "seed is 0 there" in copy.refusal("seed=1", "training.max_it=99")
    assert "has finished" in copy.run("training.num_workers=3", "training.print_every=5").stdout
    assert contents(copy.folder) == before


@pytest.mark.slow
def test_a_run_resumes_with_the_checkpoint_that_it_began_with(finished, job):
    start = shutil.copy(finished.folder / "model.pt", job.folder.parent / "start.pt")
    job.run("--checkpoint", start, "--exit-after", 1)
    job.run("--checkpoint", start.rename(start.with_name("moved.pt")), "--exit-after", 2)
    assert "did not start from" in job.refusal("--checkpoint", finished.folder / "model_best.pt")


@pytest.mark.slow
def test_each_trial_of_a_sweep_is_a_run_of_its_own(job):
    for trial, lr in (("first", 0.01), ("second", 0.02)):
        agent = {"WANDB_SWEEP_ID": "sweep", "WANDB_RUN_ID": trial, "WANDB_NAME": f"name of {trial}"}
        job.run("--wandb", f"--training.lr={lr}", "--training.micro_batch_size=None", "--exit-after", 1, env=agent)
        stored = job.checkpoint(f"{trial}/model.pt")
        assert stored["it"] == 1 and stored["config"]["training"]["lr"] == lr
        (records,) = job.folder.glob(f"{trial}/wandb/offline-run-*-{trial}/*.wandb")
        assert all(word.encode() in records.read_bytes() for word in ("training.lr", f"name of {trial}"))


def test_a_field_is_refused_another_scene(tmp_path):
    job = Job("nerf", tmp_path / "run")
    job.run(wall(tmp_path / "fox"), "data.format=auto", "--exit-after", 1)
    other = wall(tmp_path / "beer", 11, seed=1), "data.format=auto"
    before = contents(job.folder)
    assert "another data set" in job.refusal(*other, "--render", "--export", "--eval-only")
    assert "another data set" in Job("nerf", tmp_path / "new").refusal(*other, "--checkpoint", job.folder / "model.pt")
    assert contents(job.folder) == before


@pytest.mark.slow
def test_priors_keep_their_vae_and_need_a_trained_one(tmp_path):
    job = Job("prior_primitives", tmp_path / "run")
    job.run("--exit-after", 0)
    assert "only a VAE" in job.refusal("--sample", 1)
    vae = torch.load(FIXTURES / "format_1/vae/model.pt")
    torch.save(vae, tmp_path / "same.pt")
    torch.save(vae | {"it": 0}, tmp_path / "untrained.pt")
    torch.save(vae | {"model": {name: x + 1 for name, x in vae["model"].items()}}, tmp_path / "other.pt")
    assert "another VAE" in job.refusal("model.vae_checkpoint=other.pt")
    assert "another VAE" in job.refusal("model.vae_checkpoint=mistyped.pt")
    job.run("model.vae_checkpoint=same.pt", "--exit-after", 1)
    assert "not trained yet" in Job("prior_primitives", tmp_path / "new").refusal("model.vae_checkpoint=untrained.pt")
    assert "would stay untrained" in Job("prior", tmp_path / "clouds").refusal("training.vae_steps=0")


@pytest.mark.parametrize("split, scale", [("val", 1000), pytest.param("train", 1e-3, marks=pytest.mark.slow)])
def test_a_cloud_in_other_units_is_named_at_start_up(tmp_path, split, scale):
    for number in range(12):
        (folder := tmp_path / "data" / ("val" if number < 3 else "train")).mkdir(parents=True, exist_ok=True)
        np.save(folder / f"{number}.npy", np.random.default_rng(number).normal(size=(20, 3)))
    np.save(tmp_path / "data" / split / "odd.npy", scale * np.random.default_rng(99).normal(size=(20, 3)))
    assert f"{split}/odd.npy" in Job("prior", tmp_path / "run").refusal(tmp_path / "data", "data.dataset=shapes")


def test_a_gpu_that_torch_cannot_use_is_an_error_unless_it_is_hidden(tmp_path, monkeypatch):
    monkeypatch.setattr(device, "DEVICES", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    device.check_gpu(torch.device("cpu"))
    (tmp_path / "nvidia0").touch()
    with pytest.raises(UserError, match=r"cannot use; install.*CUDA_VISIBLE_DEVICES="):
        device.check_gpu(torch.device("cpu"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    device.check_gpu(torch.device("cpu"))

    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90", "sm_100", "compute_120"])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 6))
    device.check_gpu(torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 0))
    with pytest.raises(UserError, match="sm_70, is too old"):
        device.check_gpu(torch.device("cuda"))
