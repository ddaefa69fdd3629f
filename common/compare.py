"""Turn run folders of any script into a paper's table and figures.

python -m common.compare runs/first runs/second --out comparison
"""

import argparse
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle
from scipy.ndimage import uniform_filter

from common.core.checkpoint import load_safely
from common.core.config import flatten, read_yaml
from common.core.errors import printable, reading, require, run_main
from common.core.files import exporting, write_atomically, writing_atomically
from common.core.loader import seed_from
from common.core.ranks import warn
from common.evaluation.scorecard import NAMES, ROWS, SUMMARY, read_csv, read_summary, write_csv
from common.formats.images import read_rgb
from common.training.log import parse_row

# ---- Run folders: their seeds, their logs, and the evaluation that stands in the table -------------------------------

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
    left_out: int = 0  # held-out items that its weights had trained on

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
    results: list[Result]  # from the oldest to the newest; the last stands in the table


class Entry(NamedTuple):
    """A row of the table."""

    name: str
    seeds: list[Seed]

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
        scores = _numbers(summary["scores"])
        checkpoint = summary["checkpoint"]
        about = summary["items"], checkpoint["was_selected_on_this_data"], summary.get("left_out", 0)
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


def _logged_results(folder: Path, config: dict[str, Any], log: list[dict[str, Any]]) -> list[Result]:
    """The last evaluation of each split."""
    last = {row["split"]: row for row in log if row["split"] != "train"}
    way = _way_of_log(folder, config) if last else {}
    results = []
    for split, row in last.items():
        scores = {key: value for key, value in row.items() if key not in ("it", "t", "split")}
        results.append(Result(folder / "metrics.jsonl", split, row["it"], row["t"], scores, {"split": split} | way))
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


def _with_scores(path: Path, seeds: list[Seed], split: str | None) -> list[Seed]:
    """The seeds that have scores on `split`, or on any, with only those."""
    seeds = [seed._replace(results=[each for each in seed.results if split in (None, each.split)]) for seed in seeds]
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


def read_entries(paths: Sequence[Path], names: Sequence[str] | None, split: str | None) -> list[Entry]:
    """Each seed stands for its newest evaluation on `split`: by default test if all have it, or else val."""
    runs = [_read_seeds(path) for path in paths]
    splits = [{result.split for result in seed.results} for seeds in runs for seed in seeds if seed.results]
    shared = (name for name in ("test", "val") if splits and all(name in each for each in splits))
    split = split or next(shared, None)
    names = names or _short_names(paths)
    return [Entry(name, _with_scores(path, seeds, split)) for name, path, seeds in zip(names, paths, runs, strict=True)]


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
            recipes[label] = recipe | {"the step": seed.results[-1].it}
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


# ---- Columns ---------------------------------------------------------------------------------------------------------

USUAL_SCORES = "psnr|ssim|lpips|(1nna|cov|mmd)(_emd|_emd_sq)?|chamfer"  # the columns, unless others are named
IDEALS = {"psnr": math.inf, "ssim": math.inf, "cov": math.inf, "1nna": 0.5}  # by a score's first word
IDEALS |= dict.fromkeys(("lpips", "mse", "mmd", "chamfer", "l1", "loss"), -math.inf)
CAPITALS = ("psnr", "ssim", "lpips", "mse", "cov", "mmd", "1nna")


class Column(NamedTuple):
    key: str
    ideal: float | None  # None if nobody has said which way is better

    @property
    def title(self) -> str:
        return self.key.upper().replace("1NNA", "1-NNA") if self.key in CAPITALS else self.key

    def merit(self, value: float) -> float:
        """Higher is better."""
        if self.ideal is None or math.isnan(value):
            return -math.inf
        return math.copysign(1, self.ideal) * value if math.isinf(self.ideal) else -abs(value - self.ideal)

    def show(self, value: float, usual: float, sign: str = "") -> str:
        """With the decimals that papers give to values of the `usual` size."""
        digits = 2 - math.floor(math.log10(abs(usual))) if usual and math.isfinite(usual) else 3
        return f"{value:{sign}.{2 if self.key.startswith('psnr') else max(digits, 3)}f}"


def choose_columns(entries: Sequence[Entry], wanted: Sequence[str] | None) -> list[Column]:
    """A wanted score may end in `:high` or `:low`, to say which is better."""
    known = list(dict.fromkeys(key for entry in entries for result in entry.results for key in result.scores))
    if not wanted:
        usual = [key for key in known if re.fullmatch(USUAL_SCORES, key)]
        wanted = sorted(usual or known, key=lambda key: USUAL_SCORES.find(key.split("_")[0]))
    columns = []
    for word in wanted:
        key, _, better = word.partition(":")
        require(key in known, f"no run has the score {key}; there are {', '.join(known)}")
        ideals = {"high": math.inf, "low": -math.inf, "": IDEALS.get(key.split("_")[0])}
        require(better in ideals, f"{word}: a score may only end in :high or :low")
        columns.append(Column(key, ideals[better]))
    return columns


# ---- Statistics ------------------------------------------------------------------------------------------------------


def over_seeds(entry: Entry, key: str) -> tuple[float, float]:
    """The mean and the sample standard deviation. Both are NaN unless every seed has the score."""
    values = np.array([result.scores.get(key, math.nan) for result in entry.results])
    return values.mean().item(), values.std(ddof=1).item() if len(values) > 1 else math.nan


def by_item(rows: Sequence[dict[str, Any]], key: str) -> dict[str, float]:
    """One scene's views are not independent, so among several scenes the item is a scene, with its views' mean."""
    has_many_scenes = len({row.get("scene") for row in rows}) > 1
    values: dict[str, list[float]] = {}
    for row in rows:
        name = row.get("scene", "") if has_many_scenes else row.get("view", row.get("shape", ""))
        if key in row:
            values.setdefault(name, []).append(row[key])
    return {name: math.fsum(each) / len(each) for name, each in values.items()}


class Difference(NamedTuple):
    mean: float
    low: float  # these two bound its 95% interval
    high: float
    items: int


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


def differences_of(entries: Sequence[Entry], columns: Sequence[Column]) -> dict[str, Difference]:
    """For exactly two runs that were scored on the same data, and for the scores that items have."""
    if len(entries) != 2 or len({result.way.get("data") for entry in entries for result in entry.results}) > 1:
        return {}
    rows = [[result.rows() for result in entry.results] for entry in entries]
    found = {}
    for column in columns:
        first, second = ([by_item(seed, column.key) for seed in run] for run in rows)
        if difference := paired_difference(first, second):
            found[column.key] = difference
    return found


# ---- The table, as Markdown, LaTeX and CSV ---------------------------------------------------------------------------


class Style(NamedTuple):
    """How a format writes things. Each field but the first is a template."""

    escapes: dict[int, str]
    bold: str
    spread: str
    number: str
    ideals: dict[float | None, str]


_MARKDOWN = {ord(sign): "\\" + sign for sign in "\\`*_[]|~$!#@:"} | str.maketrans(
    {"<": "&lt;", ">": "&gt;", "&": "&amp;"}
)
_LATEX = {ord(sign): "\\" + sign for sign in "#$%&_{}"} | {ord(sign): f"{{{sign}}}" for sign in "[]*"}
_LATEX |= str.maketrans({"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"})
_LATEX |= str.maketrans({"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"})
MARKDOWN = Style(_MARKDOWN, "**{}**", "{} ± {}", "{} [{}, {}]", {math.inf: " ↑", -math.inf: " ↓", 0.5: " → 0.5"})
LATEX = Style(
    _LATEX,
    r"\textbf{{{}}}",
    r"{} $\pm$ {}",
    r"${}\;[{}, {}]$",
    {math.inf: r" $\uparrow$", -math.inf: r" $\downarrow$", 0.5: r" $\to 0.5$"},
)


class Table(NamedTuple):
    entries: Sequence[Entry]
    columns: Sequence[Column]
    differences: dict[str, Difference]
    caveats: Sequence[str]

    def _about(self, entry: Entry) -> dict[str, int]:
        results = entry.results
        steps, seconds = np.mean([(result.it, result.t) for result in results], 0).round().astype(int).tolist()
        return {"seeds": len(results), "steps": steps, "seconds": seconds}

    def _score_cells(self, column: Column, style: Style) -> list[str]:
        """A column, from its title down. All that are best as printed are bold."""
        means, spreads = zip(*(over_seeds(entry, column.key) for entry in self.entries), strict=True)
        usual = max((abs(mean) for mean in means if math.isfinite(mean)), default=0)
        merits = [column.merit(float(column.show(mean, usual))) for mean in means]
        has_contest = sum(merit > -math.inf for merit in merits) > 1
        cells = [printable(column.title).translate(style.escapes) + style.ideals.get(column.ideal, "")]
        for mean, spread, merit in zip(means, spreads, merits, strict=True):
            text = "n/a" if math.isnan(mean) else column.show(mean, usual)
            text = style.bold.format(text) if has_contest and math.isclose(merit, max(merits)) else text
            cells.append(text if math.isnan(spread) else style.spread.format(text, column.show(spread, usual)))
        if column.key in self.differences:
            mean, low, high = (column.show(value, usual, "+") for value in self.differences[column.key][:3])
            cells.append(style.number.format(mean, low, high))
        elif self.differences:
            cells.append("")
        return cells

    def _cells(self, style: Style) -> list[list[str]]:
        labels = [["run", *self._about(self.entries[0])]]
        for entry in self.entries:
            name = printable(entry.name).translate(style.escapes)
            labels.append([name, *(f"{count:,}" for count in self._about(entry).values())])
        if self.differences:
            labels.append(["difference", "", "", ""])
        scores = zip(*(self._score_cells(column, style) for column in self.columns), strict=True)
        return [[*left, *right] for left, right in zip(labels, scores, strict=False)]

    def _notes(self) -> list[str]:
        results = [result for entry in self.entries for result in entry.results]
        splits = " and ".join(sorted({result.split for result in results}))
        counts = " or ".join(map(str, sorted({result.items for result in results} - {0})))
        items = f" (items: {counts})" if counts else ""
        notes = [f"Scores on {splits}{items}, after the given steps and seconds of training."]
        for entry in self.entries:
            if left_out := max(result.left_out for result in entry.results):
                notes.append(f"For {entry.name}, {left_out:,} held-out items are left out, as it had trained on them.")
        if any(entry.seeds[1:] for entry in self.entries):
            notes.append("Each is the mean over seeds, with their standard deviation.")
        if self.differences:
            pairs = max(difference.items for difference in self.differences.values())
            notes.append(
                f"The difference is the second run less the first, paired over {pairs} items, with its 95% interval."
            )
            notes.append("That interval is for the choice of items, and not of seeds.")
        for key, difference in self.differences.items():
            first, second = (over_seeds(entry, key)[0] for entry in self.entries)
            if not math.isclose(second - first, difference.mean, abs_tol=1e-4 * abs(first)):
                notes.append(
                    f"The runs' {key} is not the mean of those items' own, so its difference is not the rows'."
                )
        return [printable(note) for note in (" ".join(notes), *(f"Warning: {text}." for text in self.caveats))]

    def markdown(self) -> str:
        header, *rows = self._cells(MARKDOWN)
        lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] + ["---:"] * (len(header) - 1), *rows)]
        return "\n\n".join(["\n".join(lines), *(note.translate(MARKDOWN.escapes) for note in self._notes())]) + "\n"

    def latex(self) -> str:
        cells = self._cells(LATEX)
        header, *rows = (" & ".join(row) + r" \\" for row in cells)
        if self.differences:
            rows.insert(-1, r"\midrule")
        comments = [f"% {note}" for note in (r"Needs \usepackage{booktabs}.", *self._notes())]
        begin = r"\begin{tabular}{l" + "r" * (len(cells[0]) - 1) + "}"
        return (
            "\n".join([*comments, begin, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"])
            + "\n"
        )

    def csv_rows(self) -> list[dict[str, Any]]:
        """Unrounded, with a column for each spread and each end of an interval."""
        rows = []
        for entry in self.entries:
            row: dict[str, Any] = {"run": entry.name} | self._about(entry)
            for key, _ in self.columns:
                mean, spread = ("" if math.isnan(value) else value for value in over_seeds(entry, key))
                row |= {key: mean, f"{key}_std": spread}
            rows.append(row)
        if self.differences:
            row = {"run": "difference"}
            for key, difference in self.differences.items():
                row |= {key: difference.mean, f"{key}_low": difference.low, f"{key}_high": difference.high}
            rows.append(row)
        return rows


# ---- Figures ---------------------------------------------------------------------------------------------------------

FIGURE_STYLE: Any = {
    "text.parse_math": False,  # a name stays text
    "font.size": 9,
    "pdf.fonttype": 42,  # TrueType, as publishers want
}
CROP_SHARE = 1 / 3  # of a picture's shorter side
BOX = "gold"  # around a crop


def save_figure(figure: Figure, path: Path) -> None:
    """As PNG and as PDF."""
    for kind in ("png", "pdf"):
        with writing_atomically(path.with_suffix(f".{kind}")) as file:
            figure.savefig(file, format=kind, dpi=150)


def _plot(axes: Any, entries: Sequence[Entry], split: str, x: str, y: str) -> None:
    for number, entry in enumerate(entries):
        for seed in entry.seeds:
            points = [(row[x], row[y]) for row in seed.log if row["split"] == split and y in row]
            marker = "o" if split != "train" or len(points) == 1 else ""
            axes.plot(*np.reshape(points, (-1, 2)).T, marker=marker, markersize=3, linewidth=1, **_look(number))


def _look(number: int) -> dict[str, Any]:
    return {"color": f"C{number}", "linestyle": ("-", "--", ":")[number // 10 % 3]}  # there are ten colours


def curves(entries: Sequence[Entry], columns: Sequence[Column]) -> Figure | None:
    """The training loss and the logged scores, against steps and against seconds. Each seed has a line of its own."""
    rows = [row for entry in entries for seed in entry.seeds for row in seed.log]
    panels = [("train", "loss", "training loss")]
    panels += [(split, column.key, f"{split} {column.title}") for split in ("val", "test") for column in columns]
    values = {title: [row[key] for row in rows if row["split"] == split and key in row] for split, key, title in panels}
    panels = [panel for panel in panels if values[panel[2]]]
    if not panels:
        return None

    figure = Figure((3.2 * max(len(panels), 1.5), 5), layout="constrained")
    grid = figure.subplots(2, len(panels), squeeze=False, sharey="col")
    for (split, key, title), pair in zip(panels, grid.T, strict=True):
        for axes, x, label in zip(pair, ("it", "t"), ("steps", "seconds of training"), strict=True):
            _plot(axes, entries, split, x, key)
            axes.set(xlabel=label, ylabel=printable(title), xlim=(0, None))
            axes.locator_params(axis="x", nbins=5)
            axes.grid(alpha=0.3)
        if key == "loss" and 0 < 10 * min(values[title]) < max(values[title]):
            pair[0].set_yscale("log")
            pair[0].yaxis.set_major_formatter("{x:g}")
            pair[0].yaxis.set_minor_formatter("")
    handles = [Line2D([], [], **_look(number)) for number in range(len(entries))]
    names = [printable(entry.name) for entry in entries]
    figure.legend(handles, names, loc="outside upper center", ncols=min(len(names), 4), frameon=False)
    return figure


class Shown(NamedTuple):
    """A run that kept its pictures."""

    name: str
    place: Path
    rows: dict[str, dict[str, Any]]  # by id

    def picture(self, kind: str, item: str) -> np.ndarray:
        path = self.place / kind / f"{item}.png"
        with reading(path):
            return read_rgb(path) / 255


def runs_with_pictures(entries: Sequence[Entry]) -> list[Shown]:
    """Of each run, the first seed that has any."""
    found = []
    for entry in entries:
        for result in entry.results:
            if place := result.pictures():
                found.append(Shown(entry.name, place, {row["id"]: row for row in result.rows()}))
                break
    return found


def most_different(runs: Sequence[Shown], column: Column, count: int) -> list[str]:
    """Items with one truth, by the range of their scores, or the worst of a lone run. Each scene gets a turn first."""
    shared = [item for item in runs[0].rows if all(column.key in run.rows.get(item, {}) for run in runs)]

    def interest(item: str) -> float:
        values = [run.rows[item][column.key] for run in runs]
        return max(values) - min(values) if runs[1:] else -column.merit(values[0])

    by_scene: dict[Any, list[str]] = {}
    turn = {}
    for item in sorted(shared, key=interest, reverse=True):
        views = by_scene.setdefault(runs[0].rows[item].get("scene"), [])
        turn[item] = len(views)
        views.append(item)
    chosen = sorted(turn, key=turn.__getitem__)[:count]
    return [
        item
        for item in chosen
        if all(np.array_equal(run.picture("truth", item), runs[0].picture("truth", item)) for run in runs)
    ]


def telling_crop(errors: np.ndarray) -> tuple[slice, slice]:
    """The square in which the runs' errors [runs, H, W] differ most, or in which a lone run's is largest."""
    height, width = errors.shape[1:]
    side = max(round(CROP_SHARE * min(height, width)), 1)
    interest = np.ptp(errors, axis=0) if len(errors) > 1 else errors[0]
    means = uniform_filter(interest, side)[side // 2 :, side // 2 :][: height - side + 1, : width - side + 1]
    top, left = np.unravel_index(means.argmax(), means.shape)
    return slice(top, top + side), slice(left, left + side)


def _show_with_crop(pair: Sequence[Any], image: np.ndarray, crop: tuple[slice, slice]) -> None:
    rows, columns = crop
    side = rows.stop - rows.start
    pair[0].imshow(image, interpolation="none")
    pair[0].add_patch(Rectangle((columns.start - 0.5, rows.start - 0.5), side, side, fill=False, color=BOX))
    pair[1].imshow(image[crop], interpolation="none")
    pair[1].spines[:].set_color(BOX)


def side_by_side(runs: Sequence[Shown], items: Sequence[str], column: Column) -> Figure:
    """A row for each item: the truth, then each run, with an enlarged crop and a map of its errors on one scale."""
    truths = [runs[0].picture("truth", item) for item in items]
    predictions = [np.stack([run.picture("prediction", item) for run in runs]) for item in items]
    errors = [np.abs(predicted - truth).mean(-1) for predicted, truth in zip(predictions, truths, strict=True)]
    largest = max(*(np.quantile(error, 0.99) for error in errors), 1 / 255)

    aspect = max(truth.shape[1] / truth.shape[0] for truth in truths)
    widths = [aspect, 1] + [aspect, 1, aspect] * len(runs)
    figure = Figure((1.4 * sum(widths) + 1.2, 1.62 * len(items) + 0.3), layout="constrained")
    grid = figure.subplots(len(items), len(widths), squeeze=False, width_ratios=widths)
    for item, truth, predicted, error, cells in zip(items, truths, predictions, errors, grid, strict=True):
        crop = telling_crop(error)
        _show_with_crop(cells[:2], truth, crop)
        row = runs[0].rows[item]
        names = [row.get("scene"), row.get("view") and f"view {row['view']}", row.get("shape")]
        cells[0].set_ylabel("\n".join(name[-22:] for name in names if name), fontsize=7)
        for number, (run, own) in enumerate(zip(runs, cells[2:].reshape(-1, 3), strict=True)):
            _show_with_crop(own[:2], predicted[number], crop)
            heat = own[2].imshow(error[number], cmap="magma", vmin=0, vmax=largest, interpolation="none")
            score = run.rows[item][column.key]
            own[0].set_xlabel(f"{column.title} {column.show(score, score)}", labelpad=2)

    titles = ["truth", "crop", *(title for run in runs for title in (printable(run.name), "crop", "error"))]
    for axes, title in zip(grid[0], titles, strict=True):
        axes.set_title(title, fontsize=9)
    for axes in grid.flat:
        axes.set(xticks=[], yticks=[])
    figure.colorbar(heat, ax=grid, label="mean absolute error", extend="max", aspect=12 * len(items), pad=0.01)
    return figure


# ---- The command -----------------------------------------------------------------------------------------------------


FILES = ("table.md", "table.tex", "table.csv", "curves.png", "curves.pdf", "pictures.png", "pictures.pdf")


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m common.compare", description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("runs", nargs="+", type=Path, metavar="RUN", help="a run folder, one of seedN/ folders, or one under eval/")
    add("--out", type=Path, required=True, metavar="DIR", help="for table.md, .csv and .tex, and the figures")
    add("--names", nargs="+", metavar="NAME", help="for the runs (default: their folders')")
    add("--scores", nargs="+", metavar="KEY", help="the columns; add :high or :low to a score of your own")
    add("--split", choices=("val", "test"), help="take only its scores (default: test, if all runs have it)")
    add("--pictures", type=int, default=4, metavar="N", help="show N items (default: 4)")
    args = parser.parse_args()
    require(not args.names or len(args.names) == len(args.runs), "--names needs one name for each run")
    require(0 <= args.pictures <= 50, "--pictures must be from 0 to 50")
    return args


def draw(entries: Sequence[Entry], columns: Sequence[Column], count: int, folder: Path) -> None:
    shown = runs_with_pictures(entries)
    items = most_different(shown, columns[0], count) if shown else []
    if shown and count and not items:
        warn(f"the runs' pictures share no item with the same truth and a {columns[0].key}, so none is shown")
    elif 0 < len(shown) < len(entries):
        warn(f"only {', '.join(run.name for run in shown)} kept pictures; evaluate the others with --save-images")
    drawn = {
        folder / "curves.png": curves(entries, columns),
        folder / "pictures.png": side_by_side(shown, items, columns[0]) if items else None,
    }
    for path, figure in drawn.items():
        if figure:
            save_figure(figure, path)


def main() -> None:
    args = parse_args()
    entries = read_entries(args.runs, args.names, args.split)
    columns = choose_columns(entries, args.scores)
    table = Table(entries, columns, differences_of(entries, columns), caveats(entries))
    for entry in entries:
        for result in entry.results:
            print(printable(f"{entry.name}: it {result.it} of {result.place}"))
    for text in table.caveats:
        warn(text)

    with exporting(args.out, FILES) as folder, matplotlib.rc_context(FIGURE_STYLE):
        write_atomically(folder / "table.md", table.markdown().encode())
        write_atomically(folder / "table.tex", table.latex().encode())
        write_csv(folder / "table.csv", table.csv_rows())
        draw(entries, columns, args.pictures, folder)
    print(f"\n{table.markdown()}")


if __name__ == "__main__":
    run_main(main)
