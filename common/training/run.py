"""A run's folder, its checkpoints (the latest, the best and the backups) and its batches.

Every rank calls; only rank 0 touches files.
"""

import errno
import fcntl
import math
import os
import platform
import re
import shutil
import sys
import uuid
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import torch
import yaml

from common.core import ranks
from common.core.checkpoint import (
    FORMAT_VERSION,
    as_checkpoint,
    load_state,
    read_on_first_rank,
    read_torch_file,
    write_torch_file,
)
from common.core.config import differences, flatten, is_scored, leaves, or_included, plain
from common.core.errors import UserError, first_line, printable, require
from common.core.files import file_name, set_aside, write_atomically, writing_atomically
from common.core.history import History
from common.core.loader import Allowance, Fault, prefetch, with_stand_ins
from common.core.migrations import upgraded
from common.core.ranks import on_first_rank, rank, say, warn
from common.data.cache import digest_of
from common.training.provenance import (
    Contents,
    check_same_data,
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
    if "WANDB_SWEEP_ID" in os.environ and not needs_run:  # an agent starts every trial with the same command
        return folder / file_name(os.environ.get("WANDB_RUN_ID", ""))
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
    spare = saved[max(saved)] if saved else folder / BEST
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
    return as_checkpoint(checkpoint, path)


def check_same_run(checkpoint: dict[str, Any], folder: Path, script: str, config: Any) -> None:
    owner = checkpoint["script"]
    require(owner == script, f"{folder} holds a run of {owner}, not {script}; {ELSEWHERE}")
    changed = list(differences(checkpoint["config"], config, ("seed", "data.", "model.")).values())
    require(not changed, f"{folder} holds another run: {'; '.join(changed[:3])}; {ELSEWHERE}")


def _origin(path: Path) -> list[str]:
    """What a file of weights is known by: its place, as it may be trained on, and its bytes, as it may move."""
    path = or_included(path)
    return [str(path.resolve()), *([digest_of(path.read_bytes())] if path.is_file() else [])]


def _origin_in(command: list[str]) -> list[str]:
    """For checkpoints that hold only their command."""
    words = [part for word in command for part in word.split("=", 1)]
    return [part for flag, value in pairwise(words) if flag == "--checkpoint" for part in _origin(Path(value))]


# ---- Checkpoints -----------------------------------------------------------------------------------------------------

HEADER = b"# The resolved config of this run. It can be passed back as CONFIG.\n"
BEST = "model_best.pt"
IDEALS = {"1nna": 0.5}  # scores that are best at a value, and not at an extreme
CHORES = re.compile(  # keys that change no weight
    r"training\.(max_it|num_workers|micro_batch_size|compile|max_bad_records|\w+_every|keep_backups|speed_test_steps"
    r"|vgg|picture_size|distances|eval_draws|\w+_selection_\w+)"
)
MAX_SKIPPED_IN_A_ROW = 25  # a loss scaler may need a dozen steps to find its scale


def _layout(groups: list[dict[str, Any]]) -> list:
    return [(group.get("name"), group["params"]) for group in groups]


class Best(NamedTuple):
    scores: dict[str, float] = {}  # with "max_eval", the limit on the items
    scoring: dict[str, Any] = {}  # all else that they depend on, as far as it is known


def _scored_keys(config: Any, values: dict[str, Any]) -> dict[str, Any]:
    """Of the `values` of a config like this one, those that may change on a resume and that scores depend on."""
    flat = flatten(values)
    return {key: flat.get(key, default) for key, hint, default in leaves(type(config)) if is_scored(hint)}


def _read_best(path: Path, config: Any) -> Best:
    if not path.exists():
        return Best()
    try:
        stored = upgraded(read_torch_file(path, device="meta"))
    except UserError as error:
        raise UserError(f"{error}; delete it to go on without this best model") from error
    scoring = stored.get("scoring", {"full_scale": "--full-scale" in stored.get("command", ())})  # older files lack it
    return Best(stored.get("scores", {}), _scored_keys(config, stored.get("config", {})) | scoring)


class Run:
    """Claims `folder`, and restores `parts` (the model, the optimizer, ...) if a run has begun there.

    `history` must have recorded the splits. `data_files` describes the training files, one string each, so that a
    resume can tell other data. Where those strings leave room for doubt, `data_contents` says what the items hold.
    `also_save` gives more entries for each checkpoint, which a resume does not need.
    """

    def __init__(
        self,
        folder: Path,
        script: str,
        config: Any,
        history: History,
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
        self.history = history
        self.data_files = data_files
        self.data_contents = data_contents or {}
        stored = read_on_first_rank(self._claim)
        self.best = on_first_rank(lambda: _read_best(folder / BEST, config))
        self._scoring: dict[str, Any] = {}
        self.resumed = bool(stored)
        self.config_before: dict[str, Any] = stored.get("config", plain(config))
        self.it: int = stored.get("it", 0)
        self.t: float = stored.get("t", 0.0)
        self.skipped: int = stored.get("skipped", 0)
        self.skipped_in_a_row: int = stored.get("skipped_in_a_row", 0)
        self.skipped_records: int = stored.get("skipped_records", 0)
        self.id: str = stored.get("run_id") or os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12]
        self.backups: list[int] = stored.get("backups", [])
        self.origin: list[str] = stored.get("origin", _origin_in(stored.get("command", [])))
        self._saved_it = stored.get("it")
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

    def starts_from(self, checkpoint: Path | None) -> bool:
        """Whether the job must load these weights. A run that has begun may only be given those that it began with."""
        if checkpoint is None:
            return False
        origin = on_first_rank(partial(_origin, checkpoint))
        if not self.resumed:
            self.origin = origin
        problem = f"{self.folder} holds a run that did not start from --checkpoint {checkpoint}"
        require(set(origin) & set(self.origin), f"{problem}; leave that out to resume it, or {ELSEWHERE}")
        return not self.resumed

    def last_step(self, exit_after: int | None) -> int:
        """Where this job ends. If it has nothing to train, other settings for training would be a false label."""
        end = max(self.it, self.config.training.max_it if exit_after is None else exit_after)
        if end == self.it:
            self._refuse(differences(self.config_before, self.config, ("training.",)))
        return end

    def check_finished(self) -> None:
        """For a job that has nothing to do."""
        self._refuse(differences(self.config_before, self.config, ("data.", "model."), with_free=True))
        self.check_last_steps()

    def _refuse(self, changes: dict[str, str]) -> None:
        named = "; ".join(text for key, text in changes.items() if not CHORES.fullmatch(key))
        advice = f"raise training.max_it to go on so, or {ELSEWHERE}"
        require(not named, f"{self.folder} has finished with other settings: {named}; {advice}")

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
            check_same_run(stored, self.folder, self.script, self.config)
            try:
                changes = check_same_data(stored, self.data_files, self.data_contents, self.history.recognised)
            except UserError as error:
                raise UserError(f"{self.folder} was trained on another data set: {error}; {ELSEWHERE}") from error
            if changes:
                warn(f"the training data has changed: {changes}; resuming")
        for leftover in (*self.folder.glob(".model*.partial"), *self.folder.glob("vis/.*.partial")):
            leftover.unlink()
        return stored

    def write_config(self) -> None:
        if rank() > 0:
            return
        path = self.folder / "config.yaml"
        before, now = (_config_text(values) for values in (self.config_before, plain(self.config)))
        if path.exists() and path.read_bytes() not in (before, now):  # the user's own, or ours with their edits
            say(f"{path} is kept as {set_aside(path, 'original').name}")
        write_atomically(path, now)

    @cached_property
    def _about_data(self) -> dict[str, Any]:
        hashes = {"data_files": fingerprint(self.data_files), "data_contents": fingerprint_contents(self.data_contents)}
        return hashes | self.history.state()

    def _checkpoint(self, **extra: Any) -> dict[str, Any]:
        states = {name: part.state_dict() for name, part in self.parts.items()}
        for name, weight in states["model"].items():
            require(weight.isfinite().all(), f"{name} is not finite at it {self.it}, so nothing was saved")
        about = {"format_version": FORMAT_VERSION, "script": self.script, "config": plain(self.config)}
        progress = {"it": self.it, "t": self.t, "run_id": self.id, "backups": self.backups}
        skips = {key: getattr(self, key) for key in ("skipped", "skipped_in_a_row", "skipped_records")}
        versions = {"python": platform.python_version(), "torch": str(torch.__version__), "numpy": np.__version__}
        origin = {"command": sys.argv, "versions": versions, "origin": self.origin}
        return about | progress | skips | origin | self._about_data | states | self.also_save() | extra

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
        """Write model_best.pt if these scores beat its own. If it was scored in another way, it is renamed first."""
        if not math.isfinite(scores.get(self.metric, math.nan)):
            return
        scoring = _scored_keys(self.config, plain(self.config)) | self._scoring
        new = Best(scores | {"max_eval": max_eval or math.inf}, scoring)
        changes = self._scoring_changes(new) if self.best.scores else []
        if self.best.scores and not changes and self._merit(new) <= self._merit(self.best):
            return
        self.best = new
        if rank() > 0:
            return
        checkpoint = self._checkpoint(scores=new.scores, scoring=self._scoring)
        if changes and (self.folder / BEST).exists():
            kept = set_aside(self.folder / BEST)
            say(f"{BEST} was scored with another {', '.join(changes)}, so it is kept as {kept.name}")
        write_torch_file(self.folder / BEST, checkpoint)

    def _scoring_changes(self, new: Best) -> list[str]:
        """What keeps new scores from being compared with the best."""
        old = self.best
        changes = [key for key, value in new.scoring.items() if old.scoring.get(key, value) != value]
        items = new.scoring.get("items", math.inf)
        if min(old.scores.get("max_eval", 0), items) != min(new.scores["max_eval"], items):
            changes.append("max_eval")
        if self.metric not in old.scores:
            changes.append("metric")
        return changes

    def _merit(self, result: Best) -> float:
        score = result.scores[self.metric]
        if self.metric in IDEALS:
            return -abs(score - IDEALS[self.metric])
        return score if self.mode == "maximize" else -score


def _config_text(values: dict[str, Any]) -> bytes:
    return HEADER + yaml.safe_dump(values, sort_keys=False).encode()


# ---- Batches. If any rank cannot get its part of one, the run is saved before the job ends ---------------------------


def _as_users_error(error: Exception) -> Exception:
    """A bug stays what it is, and keeps its traceback."""
    if isinstance(error, RuntimeError) and str(error).startswith("DataLoader worker (pid"):
        return UserError(f"{first_line(error).rstrip('. ')}; if memory ran out, lower training.num_workers")
    return UserError(f"the data cannot be read: {error}") if isinstance(error, OSError) else error


def feed(
    run: Run, make_batch: Callable[[int], Any], end: int, device: torch.device, max_bad_records: int = 0
) -> Iterator[Any]:
    """`make_batch(it)` for each update that the run has yet to make. All ranks take each batch together."""
    start = run.it
    allowance = Allowance(max_bad_records)
    loaded = prefetch(partial(with_stand_ins, make_batch), range(start, end), run.config.training.num_workers, device)
    for _ in range(start, end):
        batch = failure = None
        faults: list[Fault] = []
        try:
            batch, faults = next(loaded)
        except Exception as error:
            failure = _as_users_error(error)
        if not ranks.any_rank(bool(failure or faults)):
            yield batch
            continue

        reports = ranks.gather((failure and first_line(failure, most=1000), faults))
        causes = [cause for cause, _ in reports if cause]
        faults = [fault for _, some in reports for fault in some]
        try:
            if causes:
                raise failure or UserError(f"another rank has no batch: {causes[0]}")
            for fault in faults:
                allowance.admit(fault, quiet=ranks.rank() > 0)
        except Exception:
            if run.it > start:
                run.save(final=True)
                ranks.say(f"{run.folder} is saved at it {run.it}; once the fault is mended, the same command resumes")
            raise
        run.skipped_records += len(faults)
        yield batch
