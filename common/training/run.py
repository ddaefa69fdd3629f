"""A run's folder and its checkpoints: the latest, the best and the backups.

Every rank calls; only rank 0 touches files.
"""

import errno
import fcntl
import math
import platform
import re
import sys
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
import yaml

from common.core.checkpoint import FORMAT_VERSION, check_format, load_state, read_torch_file, serialise
from common.core.config import differences, plain
from common.core.errors import UserError, printable, require
from common.core.files import write_atomically
from common.core.order import seed_from
from common.core.ranks import on_first_rank, rank, say, warn

# ---- Which folder a run lives in, and whether it is this job's to write to -------------------------------------------

ELSEWHERE = "give this run a folder of its own with --outdir"


def run_folder(config_path: Path, outdir: Path | None, seed: int | None) -> Path:
    folder = outdir or _default_folder(config_path, seed)
    return folder if seed is None else folder / f"seed{seed}"


def _default_folder(config_path: Path, seed: int | None) -> Path:
    if config_path.name != "config.yaml":
        return Path("runs", config_path.stem)
    home = config_path.resolve().parent
    folder = Path("runs", home.name)
    if re.fullmatch(r"seed\d+", home.name):
        folder = Path("runs", home.parent.name, home.name if seed is None else "")
    if (home / "model.pt").exists() and not home.is_relative_to(Path("runs").resolve()):
        warn(f"the run folder is {folder}; for the run beside the config, add --outdir {config_path.parent}")
    return folder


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


def fingerprint(files: list[str]) -> torch.Tensor:
    """A number for each training file, from a description that does not depend on where the data lies."""
    return torch.tensor(sorted({seed_from(file) >> 1 for file in files}), dtype=torch.int64)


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


def warn_of_other_data(trained_on: torch.Tensor, train_files: list[str], held_out_files: list[str]) -> None:
    """For weights that belong to one scene, and for splits that move when a file is added or removed."""
    if not torch.isin(fingerprint(train_files), trained_on).any():
        warn("these weights were trained on other data: none of their files is among this training set's")
    seen = int(torch.isin(fingerprint(held_out_files), trained_on).sum())
    if seen:
        warn(f"{seen} of the {len(held_out_files)} held-out files were trained on, so their scores flatter")


# ---- Checkpoints -----------------------------------------------------------------------------------------------------

HEADER = b"# The resolved config of this run. It can be passed back as CONFIG.\n"
MAX_SKIPPED_IN_A_ROW = 25  # a loss scaler may need a dozen steps to find its scale


def _layout(groups: list[dict[str, Any]]) -> list:
    return [(group.get("name"), group["params"]) for group in groups]


class Run:
    """Claims `folder`, and restores `parts` (the model, the optimizer, ...) if a run has begun there.

    `data_files` describes the training files, one string each, so that a resume can tell other data.
    `also_save` gives more entries for each checkpoint, which a resume does not need.
    """

    def __init__(
        self,
        folder: Path,
        script: str,
        config: Any,
        data_files: list[str],
        also_save: Callable[[], dict[str, Any]] = dict,
        **parts: Any,
    ) -> None:
        self.folder = folder
        self.script = script
        self.config = config
        self.parts = parts
        self.also_save = also_save
        also_save()  # a fault in it should show now, and not when there is work to lose
        self.data_files = fingerprint(data_files)
        stored, self.best = on_first_rank(self._claim)
        self.resumed = bool(stored)
        self.config_before: dict[str, Any] = stored.get("config", plain(config))
        self.it: int = stored.get("it", 0)
        self.t: float = stored.get("t", 0.0)
        self.skipped: int = stored.get("skipped", 0)
        self.id: str = stored.get("run_id", uuid.uuid4().hex[:12])
        self.backups: list[int] = stored.get("backups", [])
        self.trained_on: torch.Tensor = stored.get("data_files", self.data_files)
        self._saved_it = stored.get("it")
        self.skipped_in_a_row = 0
        self.metric = config.training.model_selection_metric
        self.mode = config.training.model_selection_mode
        self.lr_key = "lr"  # the key to lower if the run diverges
        if stored:
            self._restore(stored)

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
        require(
            self.skipped_in_a_row < MAX_SKIPPED_IN_A_ROW,
            f"{self.skipped_in_a_row} non-finite steps in a row at it {self.it}; lower training.{self.lr_key} and run "
            f"again. If that fails at once, copy a backup or model_best.pt over {self.folder / 'model.pt'}",
        )

    def _claim(self) -> tuple[dict[str, Any], dict[str, float]]:
        self._lock = lock(self.folder)
        stored = latest_checkpoint(self.folder) or {}
        if stored:
            check_same_run(stored, self.folder, self.script, self.config, self.data_files)
        for leftover in (*self.folder.glob(".model*.partial"), *self.folder.glob("vis/.*.partial")):
            leftover.unlink()
        best = self.folder / "model_best.pt"
        try:
            return stored, read_torch_file(best).get("scores", {}) if best.exists() else {}
        except UserError as error:
            raise UserError(f"{error}; delete it to go on without a best model") from error

    def write_config(self) -> None:
        path = self.folder / "config.yaml"
        if rank() == 0:
            if path.exists() and not path.read_bytes().startswith(HEADER):  # the user's own, with their comments
                path.replace(self.folder / "config.original.yaml")
            text = yaml.safe_dump(plain(self.config), sort_keys=False)
            write_atomically(path, HEADER + text.encode())

    def _checkpoint(self, **extra: Any) -> memoryview:
        states = {name: part.state_dict() for name, part in self.parts.items()}
        for name, weight in states["model"].items():
            require(weight.isfinite().all(), f"{name} is not finite at it {self.it}, so nothing was saved")
        about = {"format_version": FORMAT_VERSION, "script": self.script, "config": plain(self.config)}
        progress = {"it": self.it, "t": self.t, "skipped": self.skipped, "run_id": self.id, "backups": self.backups}
        versions = {"python": platform.python_version(), "torch": str(torch.__version__), "numpy": np.__version__}
        origin = {"command": sys.argv, "versions": versions, "data_files": self.data_files}
        return serialise(about | progress | origin | states | self.also_save() | extra)

    def save(self, backup: bool = False, final: bool = False) -> None:
        """Write model.pt, unless it is up to date, and with `backup` also model_<it>.pt.

        Weights whose last step was not finite may have diverged, so they replace nothing unless the job is ending.
        """
        backup = backup and not self.skipped_in_a_row
        backup_path = self.folder / f"model_{self.it}.pt"
        up_to_date = self._saved_it == self.it and (not backup or backup_path.exists())
        if rank() > 0 or up_to_date or (self.skipped_in_a_row and not final):
            return
        if backup:
            self.backups = [it for it in self.backups if it != self.it] + [self.it]
        content = self._checkpoint()
        write_atomically(self.folder / "model.pt", content)
        self._saved_it = self.it
        if backup:
            write_atomically(backup_path, content)
            keep = self.config.training.keep_backups or len(self.backups)
            for it in self.backups[:-keep]:
                (self.folder / f"model_{it}.pt").unlink(missing_ok=True)
            self.backups = self.backups[-keep:]

    def save_if_best(self, scores: dict[str, float], max_eval: int | None) -> None:
        """Write model_best.pt if these scores beat the best so far, or if that had fewer items or no `metric`."""
        items = max_eval or math.inf
        score = scores.get(self.metric, math.nan)
        best = self.best.get(self.metric) if self.best.get("max_eval", 0) >= items else None
        sign = 1 if self.mode == "maximize" else -1
        if math.isfinite(score) and (best is None or sign * score > sign * best):
            self.best = scores | {"max_eval": items}
            if rank() == 0:
                write_atomically(self.folder / "model_best.pt", self._checkpoint(scores=self.best))
