"""The scores in run folders: their seeds, their scenes or a sweep's trials, and how they differ."""

import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from common.core.checkpoint import load_safely
from common.core.config import flatten, read_yaml
from common.core.errors import reading, require
from common.core.loader import seed_from
from common.core.ranks import mean_of, warn
from common.evaluation.scorecard import NAMES, ROWS, SUMMARY, read_csv, read_summary
from common.evaluation.tables import Difference
from common.training.log import parse_row

# ---- Run folders: their seeds, their logs, and the evaluation that stands in the table -------------------------------

UNSCORED_KEYS = ("data.path", "data.cache_dir")
CHORES = re.compile(r"training\.(num_workers|\w+_every|keep_backups|speed_test_steps|vgg)")  # they change no weight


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
    left_out: int = 0  # held-out items that its weights had trained on
    scene: str = ""  # if it is only this scene's part of the evaluation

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
        rows = [row for row in rows if self.scene in ("", row.get("scene"))]
        with reading(self.place / ROWS):
            return [{key: cell if key in NAMES else float(cell) for key, cell in row.items()} for row in rows]


class Seed(NamedTuple):
    folder: Path
    config: dict[str, Any]  # flat, and as text
    log: list[dict[str, Any]]
    results: list[Result]  # from the oldest to the newest; the last stands in the table


class Entry(NamedTuple):
    """A row of the table, or its part for one scene."""

    name: str
    seeds: list[Seed]
    scene: str = ""

    @property
    def results(self) -> list[Result]:
        return [seed.results[-1] for seed in self.seeds]


def _numbers(values: dict[str, Any]) -> dict[str, float]:
    """JSON's null stands for a value that was not finite."""
    numbers = {key: value for key, value in values.items() if isinstance(value, int | float | None)}
    return {key: float("nan" if value is None else value) for key, value in numbers.items()}


def _read_log(path: Path) -> list[dict[str, Any]]:
    rows = filter(None, map(parse_row, path.read_bytes().splitlines() if path.exists() else []))
    return [_numbers(row) | {"it": row["it"], "split": row["split"]} for row in rows]


def _latest_checkpoint(folder: Path) -> dict[str, Any]:
    path = folder / "model.pt"
    with reading(path):
        return load_safely(path, map_location="cpu", mmap=True) if path.exists() else {}


def _kept_result(place: Path, run_id: str | None) -> tuple[Result, bool]:
    """Also whether its checkpoint is of the run that the folder holds now."""
    summary = read_summary(place)
    with reading(place / SUMMARY):
        way = {"split": summary["split"], "data": summary["data"]["fingerprint"]} | summary["protocol"]
        if "data.num_target_views" in way and not way["full_scale"]:  # older ones went by the model's patches
            settings = summary["settings"]
            own_size = settings.get("model.args.patch_size") if settings.get("model.model_type") == "fast" else 1
            way.setdefault("scored_patch_size", own_size)
        scores = _numbers(summary["scores"])
        checkpoint = summary["checkpoint"]
        about = summary["items"], checkpoint["was_selected_on_this_data"], summary.get("left_out", 0)
        result = Result(place, summary["split"], summary["it"], summary["t"], scores, way, *about)
        return result, checkpoint["is_this_runs"] and run_id in (None, checkpoint["run_id"])


def _way_of_log(folder: Path, config: dict[str, Any], stored: dict[str, Any]) -> dict[str, Any]:
    """A log does not say how it was scored, so go by the data's keys, the training files and the last command."""
    way = {key: value for key, value in config.items() if key.startswith("data.") and key not in UNSCORED_KEYS}
    if not stored:
        return way | {"data.path": config.get("data.path")}
    with reading(folder / "model.pt"):
        command = " ".join(stored["command"])
        way["data"] = f"{seed_from(*stored['data_files'].tolist()):016x}"
    limit = re.search(r"--max-eval[ =](\d+)", command)
    way["full_scale"] = "--full-scale" in command or "--lpips" in command
    way["max_eval"] = limit and int(limit[1])
    return way


def _logged_results(folder: Path, config: dict[str, Any], log: list[dict[str, Any]]) -> list[Result]:
    """The last evaluation of each split."""
    last = {row["split"]: row for row in log if row["split"] != "train"}
    stored = _latest_checkpoint(folder) if last else {}
    way = _way_of_log(folder, config, stored)
    results = []
    for split, row in last.items():
        scores = {key: value for key, value in row.items() if key not in ("it", "t", "split")}
        result = Result(folder / "metrics.jsonl", split, row["it"], row["t"], scores, {"split": split} | way)
        results.append(result._replace(left_out=stored.get("data_left_out", 0)))
    return results


def _read_seed(folder: Path) -> Seed:
    """With the scores in its log, then the evaluations of its own checkpoints."""
    with reading(folder / "config.yaml"):
        config = flatten(read_yaml(folder / "config.yaml")) if (folder / "config.yaml").exists() else {}
    log = _read_log(folder / "metrics.jsonl")
    summaries = sorted(folder.glob(f"eval/*/{SUMMARY}"), key=lambda path: (path.stat().st_mtime_ns, path))
    run_id = _latest_checkpoint(folder).get("run_id") if summaries else None
    kept = [_kept_result(path.parent, run_id) for path in summaries]
    own = [result for result, is_own in kept if is_own or not log]
    return Seed(folder, config, log, _logged_results(folder, config, log) + own)


def _read_seeds(path: Path) -> list[Seed]:
    require(path.is_dir(), f"{path} is not a folder")
    if (path / SUMMARY).exists():
        result, _ = _kept_result(path, None)
        return [_read_seed(path.absolute().parents[1])._replace(results=[result])]
    folders = [folder for folder in path.iterdir() if re.fullmatch(r"seed\d+", folder.name)]
    seeds = [_read_seed(folder) for folder in sorted(folders, key=lambda folder: int(folder.name[4:]))]
    own = _read_seed(path)
    is_another_seed = own.log and own.config.get("seed") not in [seed.config.get("seed") for seed in seeds]
    return [own, *seeds] if is_another_seed or not seeds else seeds


def _with_scores(seeds: list[Seed], split: str | None) -> list[Seed]:
    """The seeds that have scores on `split`, or on any, with only those."""
    seeds = [seed._replace(results=[each for each in seed.results if split in (None, each.split)]) for seed in seeds]
    path = os.path.commonpath([seed.folder for seed in seeds])
    wanted = f"{split} scores" if split else "scores"
    require(any(seed.results for seed in seeds), f"{path} holds no {wanted}; train there, or run --eval-only")
    for seed in seeds:
        if not seed.results:
            warn(f"{seed.folder} has no {wanted}, and is left out")
        elif seed.log and (scored := seed.results[-1].it) < seed.log[-1]["it"]:
            warn(f"the scores of {seed.folder} are of it {scored}, and it has trained on to it {seed.log[-1]['it']}")
    return [seed for seed in seeds if seed.results]


def _short_names(paths: Sequence[Path]) -> list[str]:
    """As few of the folders' last names as tell them apart."""
    parts = [path.absolute().parts for path in paths]
    for count in range(1, max(map(len, parts)) + 1):
        names = [str(Path(*each[-count:])) for each in parts]
        if len(set(names)) == len(set(parts)):
            break
    return names


def _runs_in(path: Path) -> list[Path]:
    """The runs in a folder that is none itself."""

    def is_run(folder: Path) -> bool:
        signs = "metrics.jsonl", "eval", SUMMARY, "seed[0-9]*"
        return any(next(folder.glob(sign), None) for sign in signs)

    return [] if is_run(path) or not path.is_dir() else sorted(filter(is_run, path.glob("[!.]*/")))


def _data_of(seeds: list[Seed]) -> Any:
    seed = seeds[0]
    return seed.config.get("data.path") or [result.way.get("data") for result in seed.results[-1:]]


def _recipe(seed: Seed) -> dict[str, Any]:
    """The keys that make a run what it is."""
    ignored = "seed", *UNSCORED_KEYS
    return {key: value for key, value in seed.config.items() if key not in ignored and not CHORES.fullmatch(key)}


def _trials(runs: dict[Path, list[Seed]]) -> list[Entry]:
    """Named by the keys in which they differ. Those that differ only in their seed are one row."""
    seeds = [seed for each in runs.values() for seed in each]
    keys = dict.fromkeys(key for seed in seeds for key in _recipe(seed))
    varied = [key for key in keys if len({str(seed.config.get(key)) for seed in seeds}) > 1]
    last_names = [key.split(".")[-1] for key in varied]
    labels = dict(zip(varied, last_names if len(set(last_names)) == len(varied) else varied, strict=True))
    rows: dict[str, list[Seed]] = {}
    for path, own in runs.items():
        name = " ".join(f"{label}={own[0].config.get(key)}" for key, label in labels.items())
        earlier = [seed.config.get("seed") for seed in rows.get(name, ())]
        is_repeat = any(seed.config.get("seed") in earlier for seed in own)  # perhaps of other code
        rows.setdefault(f"{name} ({path.name})" if is_repeat else name, []).extend(own)
    return [Entry(name, own) for name, own in rows.items()]


def _find_entries(paths: Sequence[Path]) -> list[Entry]:
    """A path is a run, a sweep, a method with a run for each scene, or one such METHOD/SCENE."""
    inner = {path: {run: _read_seeds(run) for run in _runs_in(path)} for path in paths}
    has_scenes = any(len({str(_data_of(seeds)) for seeds in runs.values()}) > 1 for runs in inner.values())
    plain = {path: _read_seeds(path) for path in paths if not inner[path]}
    leaves = [path.absolute().name for path in plain]
    has_many = len({str(_data_of(seeds)) for seeds in plain.values()}) > 1 and 1 < len(set(leaves)) < len(leaves)
    entries = []
    names = _short_names([path.absolute().parent if has_many and path in plain else path for path in paths])
    for path, name in zip(paths, names, strict=True):
        if path in plain:
            entries.append(Entry(name, plain[path], path.absolute().name if has_many else ""))
        elif has_scenes:
            entries += [Entry(name, seeds, run.name) for run, seeds in inner[path].items()]
        else:
            prefix = f"{name} " if paths[1:] else ""
            entries += [entry._replace(name=f"{prefix}{entry.name}".strip() or name) for entry in _trials(inner[path])]
    return entries


def _by_scene(entry: Entry) -> list[Entry]:
    """An evaluation of several scenes, as one entry for each."""
    scenes = dict.fromkeys(row["scene"] for row in entry.results[0].rows() if "scene" in row)
    require(entry.scene or scenes, f"{entry.name} has no scores by scene; evaluate it with --eval-only")

    def part(seed: Seed, scene: str) -> Seed:
        result = seed.results[-1]._replace(scene=scene)
        scores = mean_of([{key: value for key, value in row.items() if key not in NAMES} for row in result.rows()])
        return seed._replace(results=[result._replace(scores=scores)])

    if entry.scene:
        return [entry]
    return [Entry(entry.name, [part(seed, scene) for seed in entry.seeds], scene) for scene in scenes]


def read_entries(
    paths: Sequence[Path], names: Sequence[str] | None = None, split: str | None = None, by_scene: bool = False
) -> list[Entry]:
    """Each seed stands for its newest evaluation on `split`: by default test if all have it, or else val."""
    entries = _find_entries(paths)
    seeds = [seed for entry in entries for seed in entry.seeds if seed.results]
    splits = [{result.split for result in seed.results} for seed in seeds]
    shared = (name for name in ("test", "val") if splits and all(name in each for each in splits))
    split = split or next(shared, None)
    entries = [entry._replace(seeds=_with_scores(entry.seeds, split)) for entry in entries]
    if names:
        found = list(dict.fromkeys(entry.name for entry in entries))
        require(
            len(names) == len(found) == len(set(names)),
            f"--names needs a name of its own for each of {', '.join(found)}",
        )
        entries = [entry._replace(name=names[found.index(entry.name)]) for entry in entries]
    if by_scene or any(entry.scene for entry in entries):
        entries = [part for entry in entries for part in _by_scene(entry)]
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
    """Why the rows may not be comparable. Each scene is judged by itself."""
    scenes = dict.fromkeys(entry.scene for entry in entries)
    found = [text for scene in scenes for text in _caveats([entry for entry in entries if entry.scene == scene])]
    return list(dict.fromkeys(found))


def _caveats(entries: Sequence[Entry]) -> list[str]:
    found = []
    results: dict[str, Result] = {}
    for entry in entries:
        labels = [f"{entry.name}/{seed.folder.name}" if entry.seeds[1:] else entry.name for seed in entry.seeds]
        results |= dict(zip(labels, entry.results, strict=True))
        recipes = {}
        for label, seed in zip(labels, entry.seeds, strict=True):
            recipes[label] = _recipe(seed) | {"the step": seed.results[-1].it}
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


# ---- Statistics ------------------------------------------------------------------------------------------------------


def by_item(rows: Sequence[dict[str, Any]], key: str) -> dict[str, float]:
    """One scene's views are not independent, so among several scenes the item is a scene, with its views' mean."""
    has_many_scenes = len({row.get("scene") for row in rows}) > 1
    values: dict[str, list[float]] = {}
    for row in rows:
        name = row.get("scene", "") if has_many_scenes else row.get("view", row.get("shape", ""))
        if key in row:
            values.setdefault(name, []).append(row[key])
    return {name: math.fsum(each) / len(each) for name, each in values.items()}


def paired_difference(first: Sequence[dict[str, float]], second: Sequence[dict[str, float]]) -> Difference | None:
    """The second run less the first, by Student's t over the items that all seeds have. Seeds are averaged first."""
    from scipy import stats

    items = [item for item in first[0] if all(item in seed for seed in (*first, *second))]
    if len(items) < 2:
        return None
    before, after = (np.mean([[seed[item] for item in items] for seed in run], 0) for run in (first, second))
    mean = (after - before).mean().item()
    margin = stats.t.ppf(0.975, len(items) - 1).item() * stats.sem(after - before).item()
    return Difference(mean, mean - margin, mean + margin, len(items))
