"""A run's folder and its checkpoints: the latest, the best and the backups.

Every rank calls; only rank 0 touches files.
"""

import errno
import fcntl
import math
import platform
import re
import shutil
import sys
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
import yaml

from common.core.checkpoint import (
    FORMAT_VERSION,
    check_format,
    load_state,
    read_on_first_rank,
    read_torch_file,
    write_torch_file,
)
from common.core.config import differences, plain
from common.core.errors import UserError, printable, require
from common.core.files import set_aside, write_atomically, writing_atomically
from common.core.ranks import on_first_rank, rank, say, warn
from common.training.best import MAIN, Contest, Result, read_results, scored_keys, side_name
from common.training.provenance import (
    Contents,
    count_changed,
    ever_trained_on,
    fingerprint,
    fingerprint_contents,
    fingerprint_held_out,
)

# ---- Which folder a run lives in, and whether it is this job's to write to -------------------------------------------

ELSEWHERE = "give this run a folder of its own with --outdir"


def run_folder(config_path: Path, outdir: Path | None, seed: int | None, needs_run: bool = False) -> Path:
    """`needs_run` is for a job that only reads the run's checkpoint. It may then be the one beside a config.yaml."""
    folder = outdir or _default_folder(config_path, seed)
    folder = folder if seed is None else folder / f"seed{seed}"
    home = config_path.parent
    has_run_beside = config_path.name == "config.yaml" and (home / "model.pt").exists()
    if outdir or seed is not None or not has_run_beside or home.resolve() == folder.resolve():
        return folder
    if needs_run and not (folder / "model.pt").exists():
        return home
    warn(f"the run folder is {folder}; for the run beside the config, add --outdir {home}")
    return folder


def _default_folder(config_path: Path, seed: int | None) -> Path:
    if config_path.name != "config.yaml":
        return Path("runs", config_path.stem)
    home = config_path.resolve().parent
    if re.fullmatch(r"seed\d+", home.name):
        return Path("runs", home.parent.name, home.name if seed is None else "")
    return Path("runs", home.name)


def lock(folder: Path) -> IO[str]:
    """Hold the folder while the returned file is open. The system lets go when the process dies."""
    folder.mkdir(parents=True, exist_ok=True)
    file = open(folder / ".lock", "a")  # noqa: SIM115
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # unlike flock, not inherited by loader workers
    except OSError as error:
        require(error.errno not in (errno.EAGAIN, errno.EACCES), f"{folder} is in use by another job; {ELSEWHERE}")
        warn(f"{folder} cannot be locked ({error.strerror}); make sure that no other job writes there")
    return file


def latest_checkpoint(folder: Path) -> dict[str, Any] | None:
    """The checkpoint to resume from, or None for a new run. A run that has lost it is never restarted."""
    path = folder / "model.pt"
    saved = {int(file.stem[6:]): file for file in folder.glob("model_*.pt") if file.stem[6:].isdecimal()}
    spare = saved[max(saved)] if saved else folder / "model_best.pt"
    if not path.exists() and not spare.exists():
        return None
    try:
        checkpoint = read_torch_file(path)
    except UserError as error:
        advice = f"to go on from the newest backup, copy {spare} over it" if spare.exists() else "there is no backup"
        raise UserError(f"{error}; {advice}, or start afresh with another --outdir") from error
    require(
        isinstance(checkpoint, dict) and "format_version" in checkpoint,
        f"{path} was written by another program; pass it as --checkpoint, and {ELSEWHERE}",
    )
    check_format(checkpoint, path)
    return checkpoint


def check_same_run(checkpoint: dict[str, Any], folder: Path, script: str, config: Any, files: torch.Tensor) -> None:
    owner = checkpoint["script"]
    require(owner == script, f"{folder} holds a run of {owner}, not {script}; {ELSEWHERE}")
    changed = list(differences(checkpoint["config"], config, ("data.", "model.")).values())
    require(not changed, f"{folder} holds another run: {'; '.join(changed[:3])}; {ELSEWHERE}")
    for text in differences(checkpoint["config"], config, ("seed", "training.batch_size")).values():
        warn(f"resuming {folder} at another place in the data's order: {text}")
    before = len(checkpoint["data_files"])
    kept = int(torch.isin(checkpoint["data_files"], files).sum())
    require(
        2 * kept >= before,  # deleting a damaged file must not cost the run
        f"{folder} was trained on another data set: {kept} of its {before} files are in this one; {ELSEWHERE}",
    )
    if kept != before or kept != len(files):
        warn(f"the training data has changed: {len(files) - kept} files added, {before - kept} removed; resuming")


# ---- Checkpoints -----------------------------------------------------------------------------------------------------

HEADER = b"# The resolved config of this run. It can be passed back as CONFIG.\n"
MAX_SKIPPED_IN_A_ROW = 25  # a loss scaler may need a dozen steps to find its scale


def _layout(groups: list[dict[str, Any]]) -> list:
    return [(group.get("name"), group["params"]) for group in groups]


class Run:
    """Claims `folder`, and restores `parts` (the model, the optimizer, ...) if a run has begun there.

    `data_files` describes the training files, one string each, so that a resume can tell other data.
    Where those strings leave room for doubt, `data_contents` says what the items hold.
    `also_save` gives more entries for each checkpoint, which a resume does not need.
    """

    def __init__(
        self,
        folder: Path,
        script: str,
        config: Any,
        data_files: list[str],
        also_save: Callable[[], dict[str, Any]] = dict,
        data_contents: Contents | None = None,
        **parts: Any,
    ) -> None:
        self.folder = folder
        self.script = script
        self.config = config
        self.parts = parts
        self.also_save = also_save
        also_save()  # a fault in it should show now, and not when there is work to lose
        self.data_files = fingerprint(data_files)
        self.data_contents = data_contents or {}
        stored = read_on_first_rank(self._claim)
        self._bests = on_first_rank(lambda: read_results(folder, config))
        self._scoring: dict[str, Any] = {}
        self.provenance = {key: value for key, value in stored.items() if key.startswith("data_")}
        self.resumed = bool(stored)
        self.config_before: dict[str, Any] = stored.get("config", plain(config))
        self.it: int = stored.get("it", 0)
        self.t: float = stored.get("t", 0.0)
        self.skipped: int = stored.get("skipped", 0)
        self.skipped_in_a_row: int = stored.get("skipped_in_a_row", 0)
        self.skipped_records: int = stored.get("skipped_records", 0)
        self.id: str = stored.get("run_id", uuid.uuid4().hex[:12])
        self.backups: list[int] = stored.get("backups", [])
        self.trained_on: torch.Tensor = ever_trained_on(stored) if stored else self.data_files
        self._saved_it = stored.get("it")
        self.metric = config.training.model_selection_metric
        self.mode = config.training.model_selection_mode
        self.lr_key = "lr"  # the key to lower if the run diverges
        if stored:
            self._restore(stored)

    @property
    def best(self) -> dict[str, float]:
        """The scores of model_best.pt."""
        return self._bests[MAIN].scores if MAIN in self._bests else {}

    def _restore(self, stored: dict[str, Any]) -> None:
        advice = "to start a run from what fits, pass it as --checkpoint, with --partial and another --outdir"
        load_state(self.parts["model"], stored["model"], self.folder / "model.pt", advice)
        for name, part in self.parts.items():
            if isinstance(part, torch.optim.Optimizer):  # its moments come from the file, its settings from the config
                groups = part.state_dict()["param_groups"]
                fits = _layout(groups) == _layout(stored[name]["param_groups"])
                require(fits, f"{self.folder} was trained with another optimizer; use --checkpoint and a new --outdir")
                part.load_state_dict(stored[name] | {"param_groups": groups})
            elif name != "model" and stored.get(name):  # a loss scaler that was switched off has no state
                part.load_state_dict(stored[name])
        say(f"resuming {self.folder} at it {self.it}, from its model.pt and no other checkpoint")
        for text in differences(stored["config"], self.config, ("training.",)).values():
            say(f"a setting changes: {printable(text)}")

    def count_step(self, seconds: float, skipped: bool) -> None:
        self.it += 1
        self.t += seconds
        self.skipped += skipped
        self.skipped_in_a_row = self.skipped_in_a_row + 1 if skipped else 0
        if self.skipped_in_a_row == 1:
            warn(f"step {self.it} was skipped: its loss or gradient is not finite")
        if self.skipped_in_a_row >= MAX_SKIPPED_IN_A_ROW:
            self.check_last_steps()

    def check_last_steps(self) -> None:
        """Fail if they were not finite. One alone may be a loss scaler's search for its scale."""
        is_scaled = "scaler" in self.parts and self.parts["scaler"].is_enabled()
        require(
            self.skipped_in_a_row <= int(is_scaled),
            f"{self.skipped_in_a_row} non-finite steps in a row at it {self.it}; lower training.{self.lr_key} and run "
            f"again. If that fails at once, copy a backup or model_best.pt over {self.folder / 'model.pt'}",
        )

    def _claim(self) -> dict[str, Any]:
        self._lock = lock(self.folder)
        stored = latest_checkpoint(self.folder) or {}
        if stored:
            check_same_run(stored, self.folder, self.script, self.config, self.data_files)
        changed, compared = count_changed(stored, self.data_contents)
        problem = f"{changed} of {compared} items with the same names have other pixels, textures, prompts or cameras"
        require(2 * changed <= compared, f"{self.folder} was trained on another data set: {problem}; {ELSEWHERE}")
        if changed:
            warn(f"the training data has changed: {problem}; resuming")
        for leftover in (*self.folder.glob(".model*.partial"), *self.folder.glob("vis/.*.partial")):
            leftover.unlink()
        return stored

    def write_config(self) -> None:
        if rank() > 0:
            return
        path = self.folder / "config.yaml"
        before, now = (_config_text(values) for values in (self.config_before, plain(self.config)))
        if path.exists() and path.read_bytes() not in (before, now):  # the user's own, or ours with their edits
            say(f"{path} is kept as {set_aside(path).name}")
        write_atomically(path, now)

    def _checkpoint(self, **extra: Any) -> dict[str, Any]:
        states = {name: part.state_dict() for name, part in self.parts.items()}
        for name, weight in states["model"].items():
            require(weight.isfinite().all(), f"{name} is not finite at it {self.it}, so nothing was saved")
        about = {"format_version": FORMAT_VERSION, "script": self.script, "config": plain(self.config)}
        progress = {"it": self.it, "t": self.t, "run_id": self.id, "backups": self.backups}
        skips = {key: getattr(self, key) for key in ("skipped", "skipped_in_a_row", "skipped_records")}
        versions = {"python": platform.python_version(), "torch": str(torch.__version__), "numpy": np.__version__}
        origin = {"command": sys.argv, "versions": versions}
        data = {"data_files": self.data_files, "data_contents": fingerprint_contents(self.data_contents)}
        data["data_earlier"] = self.trained_on[~torch.isin(self.trained_on, self.data_files)]
        return about | progress | skips | origin | data | states | self.also_save() | extra

    def save(self, backup: bool = False, final: bool = False) -> None:
        """Write model.pt, unless it is up to date, and with `backup` also model_<it>.pt.

        Weights whose last step was not finite may have diverged, so they replace nothing unless the job is ending.
        The other ranks wait: were one of them to fail meanwhile, the launcher would soon kill the rest.
        """
        if final or not self.skipped_in_a_row:
            on_first_rank(lambda: self._write(backup and not self.skipped_in_a_row))

    def _write(self, backup: bool) -> None:
        latest = self.folder / "model.pt"
        backup_path = self.folder / f"model_{self.it}.pt"
        if self._saved_it == self.it and (not backup or backup_path.exists()):
            return
        if backup:
            self.backups = [it for it in self.backups if it != self.it] + [self.it]
        write_torch_file(latest, self._checkpoint())
        self._saved_it = self.it
        if backup:
            with open(latest, "rb") as source, writing_atomically(backup_path) as copy:
                shutil.copyfileobj(source, copy)
            keep = self.config.training.keep_backups or len(self.backups)
            for it in self.backups[:-keep]:
                (self.folder / f"model_{it}.pt").unlink(missing_ok=True)
            self.backups = self.backups[-keep:]

    def score_on(self, files: Sequence[str], items: int, contents: Contents | None = None, **settings: Any) -> None:
        """Describe the held-out data, and what else scores depend on besides the config's Free keys."""
        self._scoring = {"held_out": fingerprint_held_out(files, contents), "items": items} | settings

    def save_if_best(self, scores: dict[str, float], max_eval: int | None) -> None:
        """Save the weights if these scores are the best that have been measured in this way."""
        if not math.isfinite(scores.get(self.metric, math.nan)):
            return
        settings = scored_keys(self.config, plain(self.config)) | self._scoring
        result = Result(scores | {"max_eval": max_eval or math.inf}, settings)
        name = self._place_for(Contest(result, self.metric, self.mode))
        if name:
            self._bests[name] = result
            if rank() == 0:
                write_torch_file(self.folder / name, self._checkpoint(scores=result.scores, scoring=self._scoring))

    def _place_for(self, contest: Contest) -> str | None:
        """The file that a new result should be saved in, if any. No best that it has not beaten is lost."""
        for name, old in self._bests.items():
            if not contest.differences(old):
                return name if contest.beats(old) else None
        if MAIN not in self._bests:
            return MAIN
        main = self._bests[MAIN]
        reason = f"{MAIN} was scored with another {', '.join(contest.differences(main))}"
        if not contest.outranks(main):
            say(f"{reason}, so it stays, and the best of this kind goes to {side_name(contest.new)}")
            return side_name(contest.new)
        say(f"{reason}, so it is kept as {side_name(main)}")
        self._bests[side_name(main)] = self._bests.pop(MAIN)
        if rank() == 0:
            (self.folder / MAIN).replace(self.folder / side_name(main))
        return MAIN


def _config_text(values: dict[str, Any]) -> bytes:
    return HEADER + yaml.safe_dump(values, sort_keys=False).encode()
