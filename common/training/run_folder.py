"""Which folder a run lives in, and the checks that it is this job's to write to."""

import errno
import fcntl
import re
from pathlib import Path
from typing import IO, Any

import torch

from common.core.checkpoint import check_format, read_torch_file
from common.core.config import differences
from common.core.errors import UserError, require
from common.core.order import seed_from
from common.core.ranks import warn

ELSEWHERE = "give this run a folder of its own with --outdir"


def run_folder(config_path: Path, outdir: Path | None, seed: int | None) -> Path:
    if outdir is None and config_path.name != "config.yaml":
        outdir = Path("runs", config_path.stem)
    if outdir is None:
        folder = config_path.resolve().parent
        seeded = re.fullmatch(r"seed\d+", folder.name)
        outdir = Path(
            "runs", (folder.parent if seeded else folder).name, folder.name if seeded and seed is None else ""
        )
        if (folder / "model.pt").exists() and not folder.is_relative_to(Path("runs").resolve()):
            warn(f"the run folder is {outdir}; for the run beside the config, add --outdir {config_path.parent}")
    return outdir if seed is None else outdir / f"seed{seed}"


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
    require(
        checkpoint["script"] == script, f"{folder} holds a run of {checkpoint['script']}, not {script}; {ELSEWHERE}"
    )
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
    if seen := int(torch.isin(fingerprint(held_out_files), trained_on).sum()):
        warn(f"{seen} of the {len(held_out_files)} held-out files were trained on, so their scores flatter")
