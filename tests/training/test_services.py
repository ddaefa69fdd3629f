"""The real wandb, offline, and the real rtpt. test_behaviour.py says which scripts run when."""

import os
import subprocess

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


def test_training_outlives_wandb_with_one_warning(job):
    process = job.start(*FOREVER, "--wandb", "training.num_workers=0")
    job.wait_until_training(process)
    os.kill(int(output_of("pgrep", "-P", process.pid, "wandb")), 9)
    job.wait_until_training(process, steps=30)
    process.terminate()
    result = finish(process, timeout=30)
    assert result.returncode == 0 and job.checkpoint()["it"] == job.rows()[-1]["it"]
    assert result.stderr.count("warning: wandb failed") == 1 and "Traceback" not in result.stderr


def test_rtpt_sets_the_title_on_a_resume(copy):
    process = copy.start("training.max_it=1e5", "--rtpt", "AB")
    copy.wait_until_training(process)
    try:
        title = output_of("ps", "-ww", "-o", "args=", "-p", process.pid)
    finally:
        process.terminate()
    assert title.startswith("@AB_run") and copy.checkpoint()["config"]["training"]["model_selection_metric"] in title
    assert finish(process).returncode == 0
