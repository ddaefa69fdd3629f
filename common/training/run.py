"""A run's checkpoints: the latest, the best and the backups. Every rank calls; only rank 0 touches files."""

import dataclasses
import math
import platform
import sys
import uuid
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml

from common.core.checkpoint import FORMAT_VERSION, load_state, read_torch_file, serialise
from common.core.config import differences
from common.core.errors import UserError, printable, require
from common.core.files import write_atomically
from common.core.ranks import on_first_rank, rank, say, warn
from common.training import run_folder

HEADER = b"# The resolved config of this run. It can be passed back as CONFIG.\n"
MAX_SKIPPED_IN_A_ROW = 25  # a loss scaler may need a dozen steps to find its scale


def _layout(groups: list[dict[str, Any]]) -> list:
    return [(group.get("name"), group["params"]) for group in groups]


class Run:
    """Claims `folder`, and restores `parts` (the model, the optimizer, ...) if a run has begun there.

    `data_files` describes the training files, one string each, so that a resume can tell other data.
    """

    def __init__(self, folder: Path, script: str, config: Any, data_files: list[str], **parts: Any) -> None:
        self.folder, self.script, self.config, self.parts = folder, script, config, parts
        self.data_files = run_folder.fingerprint(data_files)
        stored, self.best = on_first_rank(self._claim)
        self.resumed = bool(stored)
        self.config_before: dict[str, Any] = stored.get("config", dataclasses.asdict(config))
        self.it: int = stored.get("it", 0)
        self.t: float = stored.get("t", 0.0)
        self.skipped: int = stored.get("skipped", 0)
        self.id: str = stored.get("run_id", uuid.uuid4().hex[:12])
        self.backups: list[int] = stored.get("backups", [])
        self.trained_on: torch.Tensor = stored.get("data_files", self.data_files)
        self._saved_it = stored.get("it")
        self.skipped_in_a_row = 0
        self.metric, self.mode = config.training.model_selection_metric, config.training.model_selection_mode
        self.lr_key = "lr"
        if stored:
            self._restore(stored)

    def _restore(self, stored: dict[str, Any]) -> None:
        load_state(self.parts["model"], stored["model"], self.folder / "model.pt")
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
        self.it, self.t, self.skipped = self.it + 1, self.t + seconds, self.skipped + skipped
        self.skipped_in_a_row = self.skipped_in_a_row + 1 if skipped else 0
        if self.skipped_in_a_row == 1:
            warn(f"step {self.it} was skipped: its loss or gradient is not finite")
        require(
            self.skipped_in_a_row < MAX_SKIPPED_IN_A_ROW,
            f"{self.skipped_in_a_row} non-finite steps in a row at it {self.it}; lower training.{self.lr_key} and run "
            f"again. If that fails at once, copy a backup or model_best.pt over {self.folder / 'model.pt'}",
        )

    def _claim(self) -> tuple[dict[str, Any], dict[str, float]]:
        self._lock = run_folder.lock(self.folder)
        stored = run_folder.latest_checkpoint(self.folder) or {}
        if stored:
            run_folder.check_same_run(stored, self.folder, self.script, self.config, self.data_files)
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
            text = yaml.safe_dump(dataclasses.asdict(self.config), sort_keys=False)
            write_atomically(path, HEADER + text.encode())

    def _checkpoint(self, **extra: Any) -> memoryview:
        states = {name: part.state_dict() for name, part in self.parts.items()}
        for name, weight in states["model"].items():
            require(weight.isfinite().all(), f"{name} is not finite at it {self.it}, so nothing was saved")
        about = {"format_version": FORMAT_VERSION, "script": self.script, "config": dataclasses.asdict(self.config)}
        progress = {"it": self.it, "t": self.t, "skipped": self.skipped, "run_id": self.id, "backups": self.backups}
        versions = {"python": platform.python_version(), "torch": str(torch.__version__), "numpy": np.__version__}
        origin = {"command": sys.argv, "versions": versions, "data_files": self.data_files}
        return serialise(about | progress | origin | states | extra)

    def save(self, backup: bool = False, final: bool = False) -> None:
        """Write model.pt, unless it is up to date, and with `backup` also model_<it>.pt.

        Weights whose last step was not finite may have diverged, so they replace nothing unless the job is ending.
        """
        backup_path, backup = self.folder / f"model_{self.it}.pt", backup and not self.skipped_in_a_row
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
        metric, sign, items = self.metric, 1 if self.mode == "maximize" else -1, max_eval or math.inf
        best = self.best.get(metric) if self.best.get("max_eval", 0) >= items else None
        if math.isfinite(scores.get(metric, math.nan)) and (best is None or sign * scores[metric] > sign * best):
            self.best = scores | {"max_eval": items}
            if rank() == 0:
                write_atomically(self.folder / "model_best.pt", self._checkpoint(scores=self.best))
