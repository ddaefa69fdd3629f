"""What a run reports: metrics.jsonl, pictures, the terminal, and their mirrors. Every rank calls."""

import json
import math
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from PIL.Image import Image
from torch import nn
from tqdm import tqdm

from common.core import ranks
from common.core.config import flatten, plain
from common.core.errors import UserError, first_line
from common.core.files import set_aside, write_atomically
from common.core.ranks import (
    children_ignore_stop_signals,
    mean_across_ranks,
    on_first_rank,
    rank,
    say,
    warn,
    world_size,
)
from common.evaluation.pictures import save_picture
from common.training.run import Run

T = TypeVar("T")
BAR = "{n_fmt} {bar} {remaining} left{postfix}"


def describe_model(model: nn.Module, in_full: bool) -> None:
    if in_full:
        say(str(model))
        say("\n".join(f"{name}: {list(weight.shape)}" for name, weight in model.named_parameters()))
    counts = {name: sum(weight.numel() for weight in part.parameters()) for name, part in model.named_children()}
    parts = ", ".join(f"{name} {count:,}" for name, count in counts.items() if count)
    total = sum(weight.numel() for weight in model.parameters())
    device = next(model.parameters()).device
    say(f"parameters: {total:,} ({parts}) on {world_size()} x {device.type}")


def json_row(it: int, t: float, split: str, values: dict[str, float]) -> str:
    finite = {key: value if math.isfinite(value) else None for key, value in values.items()}
    return json.dumps({"it": it, "t": round(t, 3), "split": split} | finite)


def format_scores(scores: dict[str, float]) -> str:
    return "  ".join(f"{key} {value:.4g}" for key, value in scores.items())


def parse_row(line: bytes) -> dict[str, Any] | None:
    """A line of metrics.jsonl. None for one that another program wrote, or that a kill or a full disk cut short."""
    with suppress(ValueError, TypeError):
        row = json.loads(line)
        if {"it", "t", "split"} <= dict(row).keys():
            return row
    return None


def _is_cut_short(line: bytes) -> bool:
    start = b'{"it": '
    return start.startswith(line.rstrip()[: len(start)]) and not line.rstrip().endswith(b"}")


class Log:
    """Opens the log of `run`, which will train up to step `end`, and drops rows that its checkpoint never saw."""

    def __init__(self, run: Run, end: int) -> None:
        self.run = run
        self.start = run.it
        self.end = end
        self.path = run.folder / "metrics.jsonl"
        self._scored, self._drawn = on_first_rank(self._rewind)
        self._window: list[dict[str, float]] = []
        self._wandb: Wandb | None = None
        self._title: Any = None
        self._bar = tqdm(disable=True)

    def _rewind(self) -> tuple[list[str], bool]:
        lines = self.path.read_bytes().splitlines(keepends=True) if self.path.exists() else []
        if lines and not self.run.resumed:  # another program's, or of a run whose checkpoints are gone
            say(f"{self.path} is kept as {set_aside(self.path, 'original').name}")
            return [], False
        kept = []
        splits = []  # that have a row for the checkpoint's step
        for line in lines:
            row = parse_row(line)
            is_lost = row["it"] > self.start if row else _is_cut_short(line)
            if not is_lost:
                kept.append(line.rstrip() + b"\n")
            if row and row["it"] == self.start:
                splits.append(row["split"])
        if kept != lines:
            write_atomically(self.path, b"".join(kept))
        return splits, self.run.resumed and self._picture_path("train").exists()

    def has_scores(self, split: str) -> bool:
        """Whether the job before this one evaluated the current step before it ended."""
        return self.run.it == self.start and split in self._scored

    def has_pictures(self) -> bool:
        return self.run.it == self.start and self._drawn

    def begin(self, wandb: bool, initials: str | None) -> None:
        self.run.write_config()
        self._title = initials and process_title(initials, self.run.folder.name, self.end - self.start)
        if rank() == 0:
            self._wandb = Wandb(self.run) if wandb else None
            to_file = not sys.stderr.isatty()
            self._bar = tqdm(total=self.end, initial=self.start, bar_format=BAR, dynamic_ncols=True, disable=to_file)

    def step(self, values: dict[str, float] | None, data_time: float, compute_time: float) -> None:
        """Note a step's losses, which are None if it was skipped."""
        if self.run.config.training.print_every:
            self._window.append((values or {}) | {"data_time": data_time, "compute_time": compute_time})
        self._bar.update()
        if self._title:
            metric = self.run.metric
            best = self.run.best.scores
            self._title.step(subtitle=f"{metric}={best[metric]:.4g}" if metric in best else None)

    def training(self, epoch: float, lr: float) -> None:
        """Report the mean of the steps since the last report, over all ranks."""
        mean = mean_across_ranks(self._window)
        self._window = []
        if not mean:
            return
        counts = {"lr": lr, "epoch": epoch, "skipped": self.run.skipped}
        if self.run.skipped_records:
            counts["skipped_records"] = self.run.skipped_records
        self._write("train", mean | counts)
        terms = {key: value for key, value in mean.items() if key != "grad_norm" and not key.endswith("_time")}
        losses = " ".join(f"{key} {value:.3g}" for key, value in ({"loss": math.nan} | terms).items())
        text = f"epoch {epoch:.2f} {losses} lr {lr:.1e}"
        text += f" data {mean['data_time'] * 1e3:.0f}ms compute {mean['compute_time'] * 1e3:.0f}ms"
        if self._bar.disable:
            left = (self.end - self.run.it) * (mean["data_time"] + mean["compute_time"])
            say(f"it {self.run.it}/{self.end}  {text}  {tqdm.format_interval(left)} left")
        else:
            self._bar.set_postfix_str(text)

    def scores(self, split: str, scores: dict[str, float]) -> None:
        if scores:
            self._write(split, scores)
            say(f"it {self.run.it}  {split}  {format_scores(scores)}")
        else:
            warn(f"there is no {split} data, so it {self.run.it} has no score")

    def picture(self, name: str, picture: Image | None) -> None:
        """Save a picture. The one named "train" marks a step as drawn, so it goes last."""
        if rank() == 0 and picture is not None:
            save_picture(self._picture_path(name), picture)
            if self._wandb:
                self._wandb.log_picture(self.run.it, name, self._picture_path(name))

    def close(self) -> None:
        self._bar.close()
        is_done = self.run.it == self.end and not ranks.signals_received  # else the last evaluation may be missing
        if self._wandb:
            self._wandb.finish()
        if is_done:
            self.run.check_last_steps()
        outcome = "finished" if is_done else "stopped; the same command resumes"
        say(f"{self.run.folder} is saved at it {self.run.it}: {outcome}")

    def _picture_path(self, name: str) -> Path:
        return self.run.folder / "vis" / f"{name}_{self.run.it:07d}.png"

    def _write(self, split: str, values: dict[str, float]) -> None:
        if rank() == 0:
            row = json_row(self.run.it, self.run.t, split, values)
            try:
                with open(self.path, "a") as file:
                    file.write(row + "\n")
            except OSError as error:
                raise UserError(f"could not write {self.path}: {error.strerror}; the checkpoints are intact") from error
            if self._wandb:
                self._wandb.log(json.loads(row))


# ---- wandb and rtpt. Neither may end a run once it has started -------------------------------------------------------


class Wandb:
    """Mirrors a run. wandb's own environment variables choose the project, the entity and the mode."""

    def __init__(self, run: Run) -> None:
        try:
            import wandb
        except ImportError as error:
            raise UserError("--wandb needs the wandb package: pip install wandb") from error
        self.image = wandb.Image
        self.teardown = wandb.teardown
        self.failed = False
        name = "/".join(run.folder.resolve().parts[-2 if run.folder.name.startswith("seed") else -1 :])
        options: dict[str, Any] = {"dir": run.folder, "resume": "allow"}
        options["id"] = os.environ.get("WANDB_RUN_ID") or run.id
        options["name"] = os.environ.get("WANDB_NAME") or name
        options["settings"] = wandb.Settings(quiet=True)

        def start(**mode: Any) -> None:
            with children_ignore_stop_signals():
                wandb.setup()  # starts its helper process
            self.run = wandb.init(**options, **mode)
            self.run.config.update(flatten(plain(run.config)), allow_val_change=True)  # a sweep locks whole keys
            self.run.define_metric("*", step_metric="it")  # wandb's own step would drop rows after a resume

        try:
            start()
        except Exception as error:
            warn(f"wandb could not connect ({first_line(error)}); logging offline, for `wandb sync`")
            with suppress(Exception):
                wandb.teardown()  # its helper would take the run's id to be in use
            self._try(lambda: start(mode="offline"))

    def log(self, row: dict[str, Any]) -> None:
        values = {f"{row['split']}/{key}": value for key, value in row.items() if key not in ("it", "split")}
        self._try(lambda: self.run.log({"it": row["it"]} | values))

    def log_picture(self, it: int, name: str, path: Path) -> None:
        self._try(lambda: self.run.log({"it": it, f"vis/{name}": self.image(str(path))}))

    def finish(self) -> None:
        self._try(lambda: self.run.finish())
        with suppress(Exception):  # left to wandb's exit hook, a dead helper would print a traceback
            self.teardown()

    def _try(self, call: Callable[[], object]) -> None:
        try:
            if not self.failed:
                call()
        except Exception as error:
            self.failed = True
            warn(f"wandb failed ({first_line(error)}); going on without it, and metrics.jsonl has every row")


def process_title(initials: str, name: str, steps: int) -> Any:
    """A started RTPT for the steps that remain; it cannot count from the middle of a run."""
    try:
        from rtpt import RTPT
    except ImportError as error:
        raise UserError("--rtpt needs the rtpt package: pip install rtpt") from error
    title = RTPT(name_initials=initials, experiment_name=name, max_iterations=max(steps, 1))
    title.start()
    return title
