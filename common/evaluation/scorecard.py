"""What an evaluation keeps under eval/: its means and how they came about, a row for each item, and pictures."""

import csv
import hashlib
import io
import itertools
import json
import math
import re
import shutil
import sys
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from common.core import ranks
from common.core.config import flatten, is_free, is_scored, leaves, plain
from common.core.errors import UserError, printable, reading
from common.core.files import WriteError, file_name, write_atomically
from common.evaluation.metrics import LPIPS
from common.evaluation.pictures import save_picture, to_pillow

SUMMARY = "scores.json"
ROWS = "items.csv"
PICTURES = ("prediction", "truth")  # two folders, with the same file names
NAMES = ("scene", "view", "shape", "id")  # the columns that are no scores


class Scorecard:
    """Collects one rank's rows. It also carries `lpips`, if that score is wanted."""

    def __init__(self, lpips: LPIPS | None = None, pictures_in: Path | None = None) -> None:
        """With `pictures_in`, a run folder, all ranks must call. Pictures wait there until `keep` knows their place."""
        self.lpips = lpips
        self.rows: dict[tuple[int, ...], dict[str, Any]] = {}
        self.keeps_pictures = pictures_in is not None
        self.waiting = pictures_in and pictures_in / "eval" / f".{ranks.on_first_rank(uuid.uuid4).hex[:8]}.partial"

    def add(self, place: tuple[int, ...], scores: dict[str, float], *pictures: Tensor, **names: str | int) -> None:
        """An item's row. `place` is its number, or its scene's and its view's. `pictures` are prediction and truth."""
        if not scores:  # all of it is masked
            return
        words = [file_name(name) for name in names.values() if isinstance(name, str)]
        stem = "_".join([*(f"{number:04d}" for number in place), *words]).encode()[:200].decode(errors="ignore")
        self.rows[place] = {**names, **scores, "id": stem}
        if self.waiting:
            for kind, picture in zip(PICTURES, pictures, strict=True):
                save_picture(self.waiting / kind / f"{stem}.png", to_pillow(picture))


class Evaluation(NamedTuple):
    """All that an evaluation's scores depend on."""

    script: str
    config: Any
    path: Path  # of the checkpoint
    checkpoint: dict[str, Any]
    split: str
    data: int  # the held-out data's fingerprint
    protocol: dict[str, Any]  # what must be equal for two models' scores to be compared
    left_out: int = 0  # held-out items that the weights have trained on


def _digest(parts: Sequence[Any]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        is_tensor = isinstance(part, Tensor)
        digest.update(part.flatten().view(torch.uint8).numpy() if is_tensor else json.dumps(part).encode())
    return digest.hexdigest()[:8]


def _settings(config: Any) -> dict[str, Any]:
    """The data and model keys, without paths and those on which no score depends."""
    values = flatten(plain(config))
    keys = [key for key, hint, _ in leaves(type(config)) if is_scored(hint) or not is_free(hint)]
    return {key: values.get(key) for key in keys if key.startswith(("data.", "model."))}


def _choices(config: Any) -> dict[str, Any]:
    """The model's keys that are free to choose at an evaluation, such as its sampler's."""
    values = flatten(plain(config))
    return {
        key: values.get(key) for key, hint, _ in leaves(type(config)) if key.startswith("model.") and is_scored(hint)
    }


def _summary(about: Evaluation, folder: Path, scores: dict[str, float], rows: list[dict[str, Any]]) -> dict[str, Any]:
    stored = about.checkpoint
    checkpoint = {
        "path": str(about.path),
        "is_this_runs": about.path.resolve().parent == folder.resolve(),
        "run_id": stored.get("run_id"),
        "weights": _digest(list(stored["model"].values())),
        "seed": stored.get("config", {}).get("seed"),
        "was_selected_on_this_data": _was_selected(about),
    }
    return {
        "script": about.script,
        "split": about.split,
        "it": stored["it"],
        "t": round(stored["t"], 3),
        "scores": {key: value if math.isfinite(value) else None for key, value in scores.items()},
        "items": len({row["scene"] for row in rows}) if _has_many_scenes(rows) else len(rows),
        "rows": len(rows),
        "left_out": about.left_out,
        "seed": about.config.seed,
        "checkpoint": checkpoint,
        "data": {"path": about.config.data.path, "fingerprint": f"{about.data:016x}"},
        "protocol": about.protocol | _choices(about.config),
        "settings": _settings(about.config),
        "command": sys.argv,
    }


def _has_many_scenes(rows: Sequence[dict[str, Any]]) -> bool:
    return len({row.get("scene") for row in rows}) > 1


def _was_selected(about: Evaluation) -> bool:
    """Whether this is a best checkpoint of these very items. The first release did not record the items."""
    selected_on = about.checkpoint.get("scoring", {}).get("held_out")
    return "scores" in about.checkpoint and (selected_on == about.data if selected_on else about.split == "val")


def _name(summary: dict[str, Any]) -> str:
    protocol = summary["protocol"]
    words = [summary["split"], f"{summary['it']:07d}"]
    words += ["full"] if protocol.get("full_scale") else []
    words += ["lpips"] if "lpips" in summary["scores"] else []
    words += [f"max{protocol['max_eval']}"] if protocol.get("max_eval") else []
    causes = [summary[key] for key in ("script", "seed", "protocol", "settings")]
    return "_".join([*words, _digest([*causes, summary["checkpoint"]["weights"], summary["data"]["fingerprint"]])])


def read_summary(place: Path) -> dict[str, Any]:
    with reading(place / SUMMARY):
        return json.loads((place / SUMMARY).read_bytes())


def _is_repeat(place: Path, summary: dict[str, Any]) -> bool:
    """Whether the evaluation there came out the same, but for rounding. Code or data may have changed unnoticed."""
    try:
        earlier = read_summary(place)
    except UserError:
        return False
    ours, theirs = summary["scores"], earlier["scores"]
    if (ours.keys(), summary["rows"]) != (theirs.keys(), earlier["rows"]):
        return False
    keys = [key for key in ours if not key.endswith("_time")]
    return all(math.isclose(ours[key] or 0, theirs[key] or 0, rel_tol=1e-5, abs_tol=1e-8) for key in keys)


def _write(card: Scorecard, folder: Path, summary: dict[str, Any], rows: list[dict[str, Any]]) -> Path:
    for number in itertools.count(1):
        place = folder / "eval" / (_name(summary) + (f"_{number}" if number > 1 else ""))
        if not place.exists() or _is_repeat(place, summary):
            break
    write_csv(place / ROWS, rows)
    if card.waiting and card.waiting.exists():
        for kind in PICTURES:
            if not (place / kind).exists():
                (card.waiting / kind).rename(place / kind)
        shutil.rmtree(card.waiting)
    text = json.dumps(summary, indent=2) + "\n"
    write_atomically(place / SUMMARY, text.encode())  # last: it marks the rest as whole
    return place


def keep(card: Scorecard, scores: dict[str, float], about: Evaluation, folder: Path) -> None:
    """Write the results into the run folder, and replace no others. All ranks call."""
    by_place = {place: row for part in ranks.gather(card.rows) for place, row in part.items()}
    if ranks.rank() > 0:
        return
    if _was_selected(about):
        ranks.warn(f"{about.path} was selected on these very items, so its scores flatter; report model.pt")
    rows = [by_place[place] for place in sorted(by_place)]
    try:
        place = _write(card, folder, _summary(about, folder, scores, rows), rows)
        ranks.say(f"wrote {printable(str(place))}")
    except (WriteError, OSError) as error:  # somebody else's run can still be scored
        ranks.warn(f"the results are not kept ({error}); to keep them, use --checkpoint and another --outdir")


# ---- CSV files in which a name stays text when a spreadsheet opens them ----------------------------------------------

NOT_PLAIN = re.compile(r"\s*(['=+@-].*|[\d\s.,:/e+%$-]+|true|false)", re.IGNORECASE)  # a formula, number or date


def _as_text(cell: Any) -> Any:
    if not isinstance(cell, str):
        return cell
    text = printable(cell)
    return "'" + text if NOT_PLAIN.fullmatch(text) else text


def write_csv(path: Path, rows: Sequence[dict[str, Any]]) -> None:
    """Text is quoted, and gets an apostrophe in front if it could be taken for something else."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    buffer = io.StringIO()
    writer = csv.writer(buffer, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(_as_text, columns))
    writer.writerows([_as_text(row.get(column, "")) for column in columns] for row in rows)
    write_atomically(path, buffer.getvalue().encode())


def read_csv(path: Path) -> list[dict[str, str]]:
    """The inverse, with numbers left as text, and without the empty cells."""
    with reading(path), open(path, newline="", encoding="utf-8-sig") as file:
        return [
            {column: cell.removeprefix("'") for column, cell in row.items() if cell} for row in csv.DictReader(file)
        ]
