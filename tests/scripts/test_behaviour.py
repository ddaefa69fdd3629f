"""What every script promises, checked on real processes. conftest.py says on which scripts."""

import json
import os
import signal
import subprocess

import numpy as np
import pytest
import torch

from tests.jobs import FOREVER, ROOT, Job, assert_same_bits, contents, finish, untimed


@pytest.mark.every_script
def test_a_run_keeps_its_cadence(finished):
    assert [row["it"] for row in finished.rows("train")] == list(range(1, 13))
    assert [row["it"] for row in finished.rows("val")] == [4, 8, 12]
    pictures = sorted(path.name for path in (finished.folder / "vis").glob("[tv]*"))
    assert pictures == [f"{split}_{it:07d}.png" for split in ("train", "val") for it in (8, 12)]
    checkpoint = finished.checkpoint()
    assert (checkpoint["format_version"], checkpoint["script"], checkpoint["it"]) == (2, finished.script.stem, 12)


@pytest.mark.every_script
def test_a_resumed_run_ends_on_the_same_bits(finished, job):
    job.run("--exit-after", 5)
    with open(job.folder / "metrics.jsonl", "a") as file:  # as a kill leaves it
        file.write('{"it": 6, "t": 1, "split": "train", "loss": 1}\n{"it": 7, "t"')
    Job(job.name, job.folder, config=job.folder / "config.yaml").run("training.num_workers=2")
    assert_same_bits(job.checkpoint(), finished.checkpoint())
    assert [row["loss"] for row in job.rows("train")] == [row["loss"] for row in finished.rows("train")]


@pytest.mark.every_script
def test_a_finished_run_does_nothing_and_its_evaluation_only_adds_to_eval(copy):
    before = contents(copy.folder)
    assert "has finished" in copy.run().stdout
    assert untimed(copy.scores()) == untimed(copy.rows("val")[-1])
    changed = {path for path, data in contents(copy.folder).items() if before.get(path) != data}
    assert {path.parents[1].name for path in changed} == {"eval"}
    assert set(before.values()) <= set(contents(copy.folder).values())


@pytest.mark.parametrize("name", [pytest.param("SIGTERM", marks=pytest.mark.every_script), "SIGINT", "SIGUSR1"])
def test_a_signal_to_the_whole_group_saves_the_current_step(job, name):
    process = job.start(*FOREVER, "training.num_workers=2", "training.checkpoint_every=0")
    job.wait_until_training(process)
    os.killpg(process.pid, signal.Signals[name])
    result = finish(process, timeout=30)
    assert (result.returncode, result.stderr) == (0, "")
    assert job.checkpoint()["it"] == job.rows()[-1]["it"] >= 3


@pytest.mark.every_script
@pytest.mark.slow
def test_two_ranks_train_like_one_and_stop_together(finished, job):
    process = job.start(*FOREVER, "training.num_workers=1", ranks=2)
    job.wait_until_training(process, steps=16)
    process.send_signal(signal.SIGTERM)
    finish(process, timeout=30)
    rows = job.rows("train")
    assert [row["it"] for row in rows] == list(range(1, job.checkpoint()["it"] + 1))
    assert rows[11]["loss"] == pytest.approx(finished.rows("train")[11]["loss"], rel=0.05)  # dropout differs
    job.run("--exit-after", len(rows) + 1)
    assert job.checkpoint()["it"] == len(rows) + 1


def test_a_second_job_is_refused_until_the_first_is_dead(job):
    process = job.start(*FOREVER)
    job.wait_until_training(process, steps=5)
    try:
        assert "in use by another job" in job.refusal()
    finally:
        process.kill()
    finish(process)
    assert "resuming" in job.run("--exit-after", 1).stdout


def test_a_damaged_checkpoint_is_named_with_the_newest_backup(job):
    job.run("training.backup_every=3", "training.keep_backups=2")
    assert sorted(path.name for path in job.folder.glob("model_[0-9]*.pt")) == ["model_12.pt", "model_9.pt"]
    content = (job.folder / "model.pt").read_bytes()
    (job.folder / "model.pt").write_bytes(content[: len(content) // 2])
    before = contents(job.folder)
    message = job.refusal()
    assert "model.pt: damaged" in message and "model_12.pt" in message
    assert contents(job.folder) == before


@pytest.mark.parametrize("change, message", [({"script": "other"}, "--outdir"), ({"format_version": 99}, "update")])
def test_another_scripts_folder_or_a_newer_format_is_refused(copy, change, message):
    torch.save(copy.checkpoint() | change, copy.folder / "model.pt")
    assert message in copy.refusal()


@pytest.mark.every_script
def test_a_checkpoint_starts_a_new_run_and_test_scores_select_nothing(finished, job):
    job.run("--checkpoint", finished.folder / "model.pt", "--exit-after", 0, "--test")
    torch.testing.assert_close(job.checkpoint()["model"], finished.checkpoint()["model"], rtol=0, atol=0)
    assert [(row["it"], row["split"]) for row in job.rows()] == [(0, "test")]
    assert not (job.folder / "model_best.pt").exists()


PHASES = ["data", "forward", "loss", "backward", "update"]


def tree_of(lines):
    return [line.split()[1] for line in lines if line.startswith(("|-", "`-"))]


@pytest.mark.every_script
def test_speed_test_reports_and_trains_nothing(job):
    lines = job.run("--speed_test", "training.speed_test_steps=7", "--wandb").stdout.splitlines()
    figures, times = json.loads(lines[-1]), np.load(job.folder / "time.npy")
    assert tree_of(lines) == PHASES * {"nerf": 4, "prior": 2, "prior_voxels": 2}.get(job.name, 1)  # one for each stage
    assert figures.keys() >= {"ms_per_step", "p10", "p90", "items_per_s", "peak_memory_mb", "device"}
    assert len(times) == 7 and figures["ms_per_step"] == pytest.approx(np.median(times), abs=1e-3)
    assert [path.name for path in job.folder.iterdir()] == ["time.npy"]
    assert figures["gflop_per_step"] > 0


@pytest.mark.slow
def test_three_ranks_resume_on_the_same_bits(job, tmp_path):
    unbroken, quiet = Job(job.name, tmp_path / "unbroken"), ("training.validate_every=0", "training.visualize_every=0")
    unbroken.run(*quiet, ranks=3)
    job.run(*quiet, "--exit-after", 4, ranks=3)
    job.run(*quiet, ranks=3)
    assert_same_bits(job.checkpoint(), unbroken.checkpoint())


def test_a_score_on_few_items_does_not_bar_later_ones(job):
    job.run("--exit-after", 1, "--max-eval", 1)
    best = job.checkpoint("model_best.pt")
    torch.save(best | {"scores": best["scores"] | {"psnr": 99.0, "loss": 0.0}}, job.folder / "model_best.pt")
    job.run("--exit-after", 2)
    assert job.checkpoint("model_best.pt")["it"] == 2


def test_a_copy_with_a_broken_loss_stops_and_keeps_its_last_good_checkpoints(job, tmp_path):
    text, line = job.script.read_text(), '            end_phase("loss")\n'
    job.script = tmp_path / "train_mine.py"
    job.script.write_text(text.replace(line, '            losses["loss"] *= math.nan if it >= 4 else 1\n' + line))
    message = job.refusal(*FOREVER, "training.backup_every=2", "training.keep_backups=2")
    assert "25 non-finite steps in a row at it 29" in message
    assert sorted(path.name for path in job.folder.glob("model_[0-9]*.pt")) == ["model_2.pt", "model_4.pt"]
    assert (job.checkpoint()["it"], job.checkpoint()["script"]) == (4, "train_mine")


@pytest.mark.slow
def test_a_profile_names_the_costliest_operators_and_writes_a_trace(job):
    assert "aten::" in job.run("--profile", "training.speed_test_steps=2", ranks=2).stdout
    assert any(
        "Backward" in event["name"] for event in json.loads((job.folder / "trace.json").read_text())["traceEvents"]
    )


def test_a_run_keeps_each_version_of_its_script(finished, job):
    edited = job.altered("# an edit")
    for end, each in enumerate((job, job, edited, edited, job), 1):
        each.run("--exit-after", end)
    copies = [(job.folder / f"train_srt{number}.py").read_text() for number in ("", ".1", ".2")]
    assert (
        copies == [each.script.read_text() for each in (job, edited, job)] and len(list(job.folder.glob("*.py"))) == 3
    )
    head = subprocess.run(["git", "rev-parse", "HEAD"], cwd=ROOT, capture_output=True, text=True).stdout.strip()
    assert job.checkpoint()["commit"].removesuffix("-dirty") == head
