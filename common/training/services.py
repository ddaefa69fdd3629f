"""wandb and rtpt. Neither may end a run once it has started."""

import dataclasses
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from common.core.errors import UserError, first_line
from common.core.ranks import warn
from common.core.signals import children_ignore_stop_signals
from common.training.run import Run


class Wandb:
    """Mirrors a run. wandb's own environment variables choose the project, the entity and the mode."""

    def __init__(self, run: Run) -> None:
        try:
            import wandb
        except ImportError as error:
            raise UserError("--wandb needs the wandb package: pip install wandb") from error
        self.image, self.teardown, self.failed = wandb.Image, wandb.teardown, False
        name = "/".join(run.folder.resolve().parts[-2 if run.folder.name.startswith("seed") else -1 :])
        options: dict[str, Any] = {"id": run.id, "name": name, "dir": run.folder, "resume": "allow"}
        options["settings"] = wandb.Settings(quiet=True)
        with children_ignore_stop_signals():
            wandb.setup()  # starts its helper process
        try:
            self.run = wandb.init(**options)
        except wandb.Error as error:
            warn(f"wandb could not connect ({first_line(error)}); logging offline, for `wandb sync`")
            self.run = wandb.init(**options, mode="offline")
        self.run.config.update(dataclasses.asdict(run.config), allow_val_change=True)
        self.run.define_metric("*", step_metric="it")  # wandb's own step would drop rows after a resume

    def log(self, row: dict[str, Any]) -> None:
        values = {f"{row['split']}/{key}": value for key, value in row.items() if key not in ("it", "split")}
        self._try(lambda: self.run.log({"it": row["it"]} | values))

    def log_picture(self, it: int, name: str, path: Path) -> None:
        self._try(lambda: self.run.log({"it": it, f"vis/{name}": self.image(str(path))}))

    def finish(self) -> None:
        self._try(self.run.finish)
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
