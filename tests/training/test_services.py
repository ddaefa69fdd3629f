"""The real wandb, offline, and the real rtpt. conftest.py says on which scripts."""

import os
import subprocess

import pytest

from tests.jobs import FOREVER, finish


def output_of(*command):
    return subprocess.run([*map(str, command)], capture_output=True, text=True, check=True).stdout


def test_wandb_gets_config_scalars_and_pictures_under_one_id(job):
    job.run("--wandb", "--exit-after", 2)
    job.run("--wandb", "--exit-after", 3)
    runs = list(job.folder.glob("wandb/offline-run-*"))
    assert len(runs) == 2 and {run.name.split("-")[-1] for run in runs} == {job.checkpoint()["run_id"]}
    for run in runs:
        records = next(run.glob("*.wandb")).read_bytes()
        assert all(word in records for word in (b"checkpoint_every", b"train/loss", b"val/t", b"vis/val"))
        assert list(run.glob("files/media/images/**/*.png"))


@pytest.mark.slow
def test_training_outlives_wandb_with_one_warning(job):
    process = job.start(*FOREVER, "--wandb", "training.num_workers=0")
    job.wait_until_training(process)
    os.kill(int(output_of("pgrep", "-P", process.pid, "wandb")), 9)
    job.wait_until_training(process, steps=30)
    process.terminate()
    result = finish(process, timeout=30)
    assert result.returncode == 0 and job.checkpoint()["it"] == job.rows()[-1]["it"]
    assert result.stderr.count("warning: wandb failed") == 1 and "Traceback" not in result.stderr


@pytest.mark.slow
def test_rtpt_sets_every_ranks_title_on_a_resume(copy):
    process = copy.start("training.max_it=1e5", "--rtpt", "AB", ranks=2)
    copy.wait_until_training(process)
    try:
        ranks = output_of("pgrep", "-P", process.pid).split()
        titles = [output_of("ps", "-ww", "-o", "args=", "-p", pid) for pid in ranks]
    finally:
        process.terminate()
    metric = copy.checkpoint()["config"]["training"]["model_selection_metric"]
    assert [title.startswith("@AB_run") and metric in title for title in titles] == [True, True]
    assert "FutureWarning" not in finish(process).stderr


FAIL_ONCE_REGISTERED = """
import wandb
def init(real=wandb.init, **options):
    run = real(**options)
    if "mode" not in options:  # the helper process now knows the id, and this one forgets the run
        run._wl.remove_active_run(run)
        wandb.run = None
        raise wandb.errors.CommError("timed out")
    return run
wandb.init = init
"""


@pytest.mark.slow
def test_without_a_connection_wandb_logs_offline(job):
    result = job.altered(FAIL_ONCE_REGISTERED).run("--wandb", "--exit-after", 2)
    assert "could not connect (timed out)" in result.stderr and "wandb failed" not in result.stderr
    assert any(b"train/loss" in path.read_bytes() for path in job.folder.glob("wandb/offline-run-*/*.wandb"))
