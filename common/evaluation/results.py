"""Reading run folders back: their seeds, their logs, and the evaluation that should stand in a table."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from common.core.checkpoint import load_safely
from common.core.config import flatten, read_yaml
from common.core.errors import reading, require
from common.core.order import seed_from
from common.core.ranks import warn
from common.evaluation.scorecard import NAMES, ROWS, SUMMARY, read_summary
from common.evaluation.spreadsheets import read_csv

UNSCORED_KEYS = ("data.path", "data.cache_dir")
CHORES = re.compile(
    r"training\.(num_workers|\w+_every|keep_backups|speed_test_steps|vgg)"
)  # keys that change no weight


class Result(NamedTuple):
    """One evaluation of one checkpoint."""

    place: Path  # its folder under eval/, or the log that it is a row of
    split: str
    it: int
    t: float
    scores: dict[str, float]
    way: dict[str, Any]  # the split, the data and the protocol
    items: int = 0  # how many were scored, if that is known
    was_selected: bool = False  # its checkpoint is the best on these very items

    @property
    def is_kept(self) -> bool:
        return self.place.is_dir()

    def pictures(self) -> Path | None:
        """The folder with its pictures. The same evaluation with or without LPIPS has the same ones."""
        plain = self.place.name.replace("_lpips", "")
        places = [self.place, *(self.place.with_name(name) for name in (plain, plain.replace("_full", "_full_lpips")))]
        return next((place for place in places if (place / "prediction").is_dir()), None)

    def rows(self) -> list[dict[str, Any]]:
        """One for each view or shape. A log has none."""
        rows = read_csv(self.place / ROWS) if self.is_kept else []
        with reading(self.place / ROWS):
            return [{key: cell if key in NAMES else float(cell) for key, cell in row.items()} for row in rows]


class Seed(NamedTuple):
    folder: Path
    config: dict[str, Any]  # flat, and as text
    log: list[dict[str, Any]]
    results: list[Result]  # `read_entries` leaves only one


class Entry(NamedTuple):
    """A row of the table."""

    name: str
    seeds: list[Seed]

    @property
    def results(self) -> list[Result]:
        return [seed.results[0] for seed in self.seeds]


def _numbers(values: dict[str, Any]) -> dict[str, float]:
    """JSON's null stands for a value that was not finite."""
    numbers = {key: value for key, value in values.items() if isinstance(value, int | float | None)}
    return {key: float("nan" if value is None else value) for key, value in numbers.items()}


def _read_log(path: Path) -> list[dict[str, Any]]:
    rows = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with suppress(ValueError, KeyError, TypeError):  # another program's line, or one that a kill cut short
            row = json.loads(line)
            rows.append({"split": row["split"]} | _numbers(row) | {"it": int(row["it"]), "t": float(row["t"])})
    return rows


def _latest_checkpoint(folder: Path) -> dict[str, Any]:
    path = folder / "model.pt"
    with reading(path):
        return load_safely(path, map_location="cpu", mmap=True) if path.exists() else {}


def _kept_result(place: Path, run_id: str | None) -> tuple[Result, bool]:
    """Also whether its checkpoint is of the run that the folder holds now."""
    summary = read_summary(place)
    with reading(place / SUMMARY):
        way = {"split": summary["split"], "data": summary["data"]["fingerprint"]} | summary["protocol"]
        scores = _numbers(summary["scores"])
        checkpoint = summary["checkpoint"]
        about = summary["items"], checkpoint["was_selected_on_this_data"]
        result = Result(place, summary["split"], summary["it"], summary["t"], scores, way, *about)
        return result, checkpoint["is_this_runs"] and run_id in (None, checkpoint["run_id"])


def _way_of_log(folder: Path, config: dict[str, Any]) -> dict[str, Any]:
    """A log does not say how it was scored, so go by the data's keys, the training files and the last command."""
    way = {key: value for key, value in config.items() if key.startswith("data.") and key not in UNSCORED_KEYS}
    stored = _latest_checkpoint(folder)
    if not stored:
        return way | {"data.path": config.get("data.path")}
    with reading(folder / "model.pt"):
        command = " ".join(stored["command"])
        way["data"] = f"{seed_from(*stored['data_files'].tolist()):016x}"
    limit = re.search(r"--max-eval[ =](\d+)", command)
    way["full_scale"] = "--full-scale" in command or "--lpips" in command
    way["max_eval"] = limit and int(limit[1])
    return way


def _logged_results(folder: Path, config: dict[str, Any], log: list[dict[str, Any]], only: str | None) -> list[Result]:
    """The last evaluation of each split, or of `only` that one."""
    last = {row["split"]: row for row in log if row["split"] != "train" and only in (None, row["split"])}
    way = _way_of_log(folder, config) if last else {}
    results = []
    for split, row in last.items():
        scores = {key: value for key, value in row.items() if key not in ("it", "t", "split")}
        results.append(Result(folder / "metrics.jsonl", split, row["it"], row["t"], scores, {"split": split} | way))
    return results


def _read_seed(folder: Path, split: str | None, only: Path | None = None) -> Seed:
    with reading(folder / "config.yaml"):
        config = flatten(read_yaml(folder / "config.yaml")) if (folder / "config.yaml").exists() else {}
    log = _read_log(folder / "metrics.jsonl")
    summaries = sorted(folder.glob(f"eval/*/{SUMMARY}"), key=lambda path: path.stat().st_mtime)
    run_id = _latest_checkpoint(folder).get("run_id") if summaries else None
    kept = [_kept_result(place, run_id) for place in ([only] if only else [path.parent for path in summaries])]
    results = [result for result, is_own in kept if (is_own or only or not log) and split in (None, result.split)]
    if not results and not only:
        results = _logged_results(folder, config, log, split)
    return Seed(folder, config, log, results)


def _read_seeds(path: Path, split: str | None) -> list[Seed]:
    require(path.is_dir(), f"{path} is not a folder")
    if (path / SUMMARY).exists():
        seeds = [_read_seed(path.absolute().parents[1], split, only=path)]
    else:
        folders = [folder for folder in path.iterdir() if re.fullmatch(r"seed\d+", folder.name)]
        seeds = [_read_seed(folder, split) for folder in sorted(folders, key=lambda folder: int(folder.name[4:]))]
        own = _read_seed(path, split)
        is_another_seed = own.log and own.config.get("seed") not in [seed.config.get("seed") for seed in seeds]
        if is_another_seed or not seeds:
            seeds.insert(0, own)
    wanted = f"{split} scores" if split else "scores"
    require(any(seed.results for seed in seeds), f"{path} holds no {wanted}; train there, or run --eval-only")
    for seed in seeds:
        if not seed.results:
            warn(f"{seed.folder} has no {wanted}, and is left out")
    return [seed for seed in seeds if seed.results]


def _short_names(paths: Sequence[Path]) -> list[str]:
    """As few of the folders' last names as tell them apart."""
    parts = [path.absolute().parts for path in paths]
    for count in range(1, max(map(len, parts)) + 1):
        names = [str(Path(*each[-count:])) for each in parts]
        if len(set(names)) == len(set(parts)):
            break
    return names


def read_entries(paths: Sequence[Path], names: Sequence[str] | None, split: str | None) -> list[Entry]:
    """Each seed gets the evaluation that was made in the way that most seeds share.

    Ties go to the test split, whole images, more items, the later step, more scores, and then the newer one.
    """
    entries = [
        Entry(name, _read_seeds(path, split)) for path, name in zip(paths, names or _short_names(paths), strict=True)
    ]
    seeds = [seed for entry in entries for seed in entry.seeds]
    if not all(seed.results[0].is_kept for seed in seeds):  # then the logs may be all that they share
        for seed in seeds:
            if seed.results[0].is_kept and seed.results[0].place not in paths:
                seed.results.extend(_logged_results(seed.folder, seed.config, seed.log, split))
    ways = Counter(way for seed in seeds for way in {json.dumps(result.way) for result in seed.results})
    splits = Counter(split for seed in seeds for split in {result.split for result in seed.results})

    def merit(result: Result) -> tuple:
        way = json.dumps(result.way)
        thoroughness = result.split == "test", bool(result.way.get("full_scale")), result.items
        return ways[way], splits[result.split], *thoroughness, way, result.it, len(result.scores)

    for seed in seeds:
        chosen = max(reversed(seed.results), key=merit)
        seed.results[:] = [chosen]
        if seed.log and chosen.it < seed.log[-1]["it"]:
            warn(f"the scores of {seed.folder} are of it {chosen.it}, and it has trained on to it {seed.log[-1]['it']}")
    return entries


def _differences(values: dict[str, dict[str, Any]]) -> list[str]:
    """For each key on which the owners disagree, who has what. A key that one of them lacks is not compared."""
    found = []
    for key in dict.fromkeys(key for each in values.values() for key in each):
        owners: dict[str, list[str]] = {}
        for owner, each in values.items():
            if key in each:
                owners.setdefault(str(each[key]), []).append(owner)
        if len(owners) > 1:
            found.append(
                f"{key} is " + ", but ".join(f"{value} for {', '.join(names)}" for value, names in owners.items())
            )
    return found


def caveats(entries: Sequence[Entry]) -> list[str]:
    """Why the rows may not be comparable."""
    found = []
    results: dict[str, Result] = {}
    for entry in entries:
        labels = [f"{entry.name}/{seed.folder.name}" if entry.seeds[1:] else entry.name for seed in entry.seeds]
        results |= dict(zip(labels, entry.results, strict=True))
        recipes = {}
        for label, seed in zip(labels, entry.seeds, strict=True):
            recipe = {key: value for key, value in seed.config.items() if key not in ("seed", *UNSCORED_KEYS)}
            recipe = {key: value for key, value in recipe.items() if not CHORES.fullmatch(key)}
            recipes[label] = recipe | {"the step": seed.results[0].it}
        found += [f"seeds of one run differ: {text}" for text in _differences(recipes)]

    selected = [label for label, result in results.items() if result.was_selected]
    if selected:
        found.append(f"{', '.join(selected)}: the checkpoint was selected on these very items, so its scores flatter")

    logged = [label for label, result in results.items() if not result.is_kept]
    is_mixed = 0 < len(logged) < len(results)
    ways = {label: dict(result.way) for label, result in results.items()}
    for label, result in results.items():
        if result.is_kept:
            ways[label]["the number of items"] = result.items
        elif is_mixed:  # its fingerprint is of the training files, and the others' of the held-out ones
            ways[label] = {key: result.way.get(key) for key in ("split", "full_scale", "max_eval")}
    found += [f"scored on different data or settings: {text}" for text in _differences(ways)]
    if is_mixed:
        found.append(
            f"{', '.join(logged)}: scores from the log, perhaps on different data or settings; run --eval-only"
        )
    return found
