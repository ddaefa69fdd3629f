"""Turn run folders of any script into a paper's table and figures.

python -m common.compare runs/first runs/second --out comparison
"""

import argparse
import itertools
import math
import re
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle
from scipy.ndimage import uniform_filter

from common.core.errors import printable, reading, require, run_main
from common.core.ranks import say, warn
from common.evaluation.scorecard import read_csv, write_csv
from common.evaluation.tables import IDEALS, Cell, Column, Difference, Row, Table
from common.formats.images import read_rgb
from common.training.results import Entry, Result, by_item, caveats, mismatches, paired_difference, read_entries

# ---- The table -------------------------------------------------------------------------------------------------------

USUAL_SCORES = "psnr|ssim|lpips|(1nna|cov|mmd)(_emd|_emd_sq)?|chamfer"  # the columns, unless others are named
ASIDES = "mse|psnr_pooled|.*_(mean_colour|nearest)"
GUESSES = {"mean_colour": "the mean colour", "nearest": "the nearest input"}


def choose_columns(entries: Sequence[Entry], wanted: Sequence[str] | None) -> list[Column]:
    """A wanted score may end in `:high` or `:low`, to say which is better."""
    known = list(dict.fromkeys(key for entry in entries for seed in entry.seeds for key in seed.scores))
    if not wanted:
        usual = [key for key in known if re.fullmatch(USUAL_SCORES, key)]
        wanted = sorted(usual or known, key=lambda key: USUAL_SCORES.find(key.split("_")[0]))
        if "psnr_mean_colour" in known:  # of images; any others then come from a copy of the script
            wanted += [key for key in known if key not in wanted and not re.fullmatch(ASIDES, key)]
    columns = []
    for word in wanted:
        key, _, better = word.partition(":")
        require(key in known, f"no run has the score {key}; there are {', '.join(known)}")
        ideals = {"high": math.inf, "low": -math.inf, "": IDEALS.get(key.split("_")[0])}
        require(better in ideals, f"{word}: a score may only end in :high or :low")
        columns.append(Column(key, ideals[better]))
    return columns


def cell_of(entry: Entry, key: str) -> Cell:
    """The mean and the sample standard deviation over seeds. Both are NaN unless every seed has the score."""
    values = np.array([seed.scores.get(key, math.nan) for seed in entry.seeds])
    return Cell(values.mean().item(), values.std(ddof=1).item() if len(values) > 1 else math.nan)


def with_means(cells: dict[Column, Cell], columns: Sequence[Column]) -> dict[Column, Cell]:
    """A mean over scenes needs every one of them."""
    for column in columns:
        parts = [cells.get(other, Cell()).mean for other in columns if other.scene and other.key == column.key]
        if parts and not column.scene:
            cells = cells | {column: Cell(np.mean(parts).item())}
    return cells


def row_of(entries: Sequence[Entry], columns: Sequence[Column]) -> Row:
    """Of one method. Its steps and seconds are means."""
    seeds = min(len(entry.seeds) for entry in entries)
    progress = [(seed.summary["it"], seed.summary["t"]) for entry in entries for seed in entry.seeds]
    steps, seconds = map(round, np.mean(progress, 0))
    by_scene = {entry.scene: entry for entry in entries}
    cells = {column: cell_of(by_scene[column.scene], column.key) for column in columns if column.scene in by_scene}
    return Row(entries[0].name, with_means(cells, columns), (seeds, steps, seconds))


def guess_rows(entries: Sequence[Entry], columns: Sequence[Column]) -> list[Row]:
    """What a model has to beat. Runs that were scored alike share these, so any run's serve."""
    rows = []
    for guess, name in GUESSES.items():
        cells: dict[Column, Cell] = {}
        for column, entry in itertools.product(columns, entries):
            mean = cell_of(entry, f"{column.key}_{guess}").mean
            if entry.scene == column.scene and not math.isnan(mean):
                cells.setdefault(column, Cell(mean))
        if cells:
            rows.append(Row(name, with_means(cells, columns)))
    return rows


def published_rows(path: Path, columns: Sequence[Column]) -> list[Row]:
    """From a CSV file with the columns method, perhaps scene, and a column for each score."""
    found: dict[str, dict[Column, Cell]] = {}
    lines = read_csv(path)
    with reading(path):
        for line in lines:
            line = {key.strip().lower(): text.strip() for key, text in line.items() if text.strip()}
            cells = found.setdefault(line["method"], {})
            for column in columns:
                if column.key in line and column.scene == line.get("scene", ""):
                    cells[column] = Cell(float(line[column.key]))
        require(any(found.values()), "it has none of the table's scenes and scores")
    return [Row(name, with_means(cells, columns) | cells) for name, cells in found.items()]


def item_scores(method: Sequence[Entry], key: str) -> list[dict[str, float]]:
    """For each seed. In a table by scenes, the items are the scenes."""
    if method[0].scene:
        return [{entry.scene: cell_of(entry, key).mean for entry in method}]
    return [by_item(seed.rows, key) for seed in method[0].seeds]


def differences_between(first: list[Entry], second: list[Entry], scores: Sequence[Column]) -> dict[Column, Difference]:
    if mismatches(first + second):
        return {}
    found = {
        score: paired_difference(item_scores(first, score.key), item_scores(second, score.key)) for score in scores
    }
    return {score: difference for score, difference in found.items() if difference}


def notes_on(table: Table, entries: Sequence[Entry], baseline: str) -> list[str]:
    summaries = [seed.summary for entry in entries for seed in entry.seeds]
    splits = " and ".join(sorted({summary["split"] for summary in summaries}))
    counts = " or ".join(map(str, sorted({summary["items"] for summary in summaries})))
    items = "" if entries[0].scene else f" ({counts} items)"
    notes = [f"Scores on {splits}{items}, after the given steps and seconds of training."]
    for entry in entries:
        if left_out := max(seed.summary["left_out"] for seed in entry.seeds):
            notes.append(f"For {entry.name}, {left_out:,} held-out items are left out, as it had trained on them.")
    if any(entry.seeds[1:] for entry in entries):
        notes.append("Each is the mean over seeds, with their standard deviation.")
    if not all(row.counts or row.name in GUESSES.values() for row in table.rows):
        notes.append("Methods without steps are as published.")
    if table.differences:
        pairs = max(difference.items for row in table.differences.values() for difference in row.values())
        notes.append(f"A difference is a run less {baseline}, paired over {pairs} items, with its 95% interval.")
        notes.append("That interval is for the choice of items, and not of seeds.")
    for column, difference in table.differences.get("difference", {}).items():
        first, second = (row.cells[column].mean for row in table.rows[:2])
        if not math.isclose(abs(second - first), abs(difference.mean), abs_tol=1e-4 * abs(first)):
            notes.append(f"The runs' {column.key} is not the mean of their items', so its difference is not the rows'.")
    return [" ".join(dict.fromkeys(notes)), *(f"Warning: {text}." for text in caveats(entries))]


def make_table(entries: list[Entry], scores: list[Column], baseline: str | None, published: Path | None) -> Table:
    """A row for each method. With scenes, each score has a column for each of them, then their mean."""
    methods: dict[str, list[Entry]] = {}
    for entry in entries:
        methods.setdefault(entry.name, []).append(entry)
    scenes = dict.fromkeys([*(entry.scene for entry in entries), ""])
    columns = [score._replace(scene=scene) for score in scores for scene in scenes]
    rows = [row_of(method, columns) for method in methods.values()]
    rows += [] if mismatches(entries) else guess_rows(entries, columns)
    rows += published_rows(published, columns) if published else []
    fair = [scene for scene in scenes if not mismatches([entry for entry in entries if scene in ("", entry.scene)])]

    require(baseline is None or baseline in methods, f"--baseline must be one of {', '.join(methods)}")
    is_paired = baseline or len(methods) == 2
    baseline = baseline or entries[0].name
    differences = {}
    for name, method in methods.items():
        if is_paired and name != baseline and (found := differences_between(methods[baseline], method, scores)):
            differences["difference" if len(methods) == 2 else f"{name} less {baseline}"] = found
    table = Table(rows, columns, [column for column in columns if column.scene in fair], differences)
    return table._replace(notes=notes_on(table, entries, baseline))


# ---- Figures ---------------------------------------------------------------------------------------------------------

FIGURE_STYLE: Any = {
    "text.parse_math": False,  # a name stays text
    "font.size": 9,
    "pdf.fonttype": 42,  # TrueType, as publishers want
}
CROP_SHARE = 1 / 3  # of a picture's shorter side
BOX = "gold"  # around a crop


def _look(number: int) -> dict[str, Any]:
    return {"color": f"C{number}", "linestyle": ("-", "--", ":")[number // 10 % 3]}  # there are ten colours


def _logged(seed: Result, split: str, x: str, y: str) -> np.ndarray:
    """[2, points], with NaN for JSON's null."""
    return (
        np.array([(row[x], row[y]) for row in seed.log if row["split"] == split and y in row], float).reshape(-1, 2).T
    )


def curves(entries: Sequence[Entry], columns: Sequence[Column]) -> Figure | None:
    """The training loss and the logged scores, against steps and against seconds. Each seed has a line of its own."""
    lines = [(seed, _look(number)) for number, entry in enumerate(entries) for seed in entry.seeds]
    panels = [("train", "loss", "training loss")]
    panels += [(split, column.key, f"{split} {column.title}") for split in ("val", "test") for column in columns]
    logged = {(row["split"], key) for seed, _ in lines for row in seed.log for key in row}
    panels = [(split, key, title) for split, key, title in panels if (split, key) in logged]
    if not panels:
        return None

    figure = Figure((3.2 * max(len(panels), 1.5), 5), layout="constrained")
    grid = figure.subplots(2, len(panels), squeeze=False, sharey="col")
    for (split, key, title), pair in zip(panels, grid.T, strict=True):
        for axes, x, label in zip(pair, ("it", "t"), ("steps", "seconds of training"), strict=True):
            for seed, look in lines:
                points = _logged(seed, split, x, key)
                marker = "o" if split != "train" or points.shape[1] == 1 else ""
                axes.plot(*points, marker=marker, markersize=3, linewidth=1, **look)
            axes.update_datalim([(0, 0)], updatey=False)  # or the margin is too thin for a lone marker
            axes.set(xlabel=label, ylabel=printable(title), xlim=(0, None))
            axes.ticklabel_format(useOffset=False)
            axes.locator_params(axis="x", nbins=5)
            axes.grid(alpha=0.3)
        lowest, highest = axes.dataLim.intervaly
        if key == "loss" and 0 < 10 * lowest < highest:
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter("")
    handles = [Line2D([], [], **_look(number)) for number in range(len(entries))]
    names = [printable(entry.name) for entry in entries]
    figure.legend(handles, names, loc="outside upper center", ncols=min(len(names), 4), frameon=False)
    return figure


def picture(run: Result, kind: str, item: str) -> np.ndarray:
    path = run.place / kind / f"{item}.png"
    with reading(path):
        return read_rgb(path) / 255


def most_different(runs: Sequence[Result], column: Column, count: int) -> list[dict[str, Any]]:
    """Items with one truth, by the range of their scores, or the worst of a lone run. Each scene gets a turn first."""
    scores = [{row["id"]: row[column.key] for row in run.rows if column.key in row} for run in runs]
    shared = [row for row in runs[0].rows if all(row["id"] in each for each in scores)]

    def interest(row: dict[str, Any]) -> float:
        values = [each[row["id"]] for each in scores]
        return max(values) - min(values) if runs[1:] else -column.merit(values[0])

    def has_one_truth(row: dict[str, Any]) -> bool:
        truths = [picture(run, "truth", row["id"]) for run in runs]
        return all(np.array_equal(truth, truths[0]) for truth in truths)

    by_scene: dict[Any, list[dict[str, Any]]] = {}
    for row in sorted(shared, key=interest, reverse=True):
        by_scene.setdefault(row.get("scene"), []).append(row)
    in_turns = [row for turn in itertools.zip_longest(*by_scene.values()) for row in turn if row]
    return list(filter(has_one_truth, in_turns[:count]))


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


def side_by_side(runs: dict[str, Result], items: Sequence[dict[str, Any]], column: Column) -> Figure:
    """A row for each item: the truth, then each run, with an enlarged crop and a map of its errors on one scale."""
    first = next(iter(runs.values()))
    truths = [picture(first, "truth", item["id"]) for item in items]
    predictions = [np.stack([picture(run, "prediction", item["id"]) for run in runs.values()]) for item in items]
    errors = [np.abs(predicted - truth).mean(-1) for predicted, truth in zip(predictions, truths, strict=True)]
    largest = max(*(np.quantile(error, 0.99) for error in errors), 1 / 255)

    aspect = max(truth.shape[1] / truth.shape[0] for truth in truths)
    widths = [aspect, 1] + [aspect, 1, aspect] * len(runs)
    figure = Figure((1.4 * sum(widths) + 1.2, 1.62 * len(items) + 0.3), layout="constrained")
    grid = figure.subplots(len(items), len(widths), squeeze=False, width_ratios=widths)
    for item, truth, predicted, error, cells in zip(items, truths, predictions, errors, grid, strict=True):
        crop = telling_crop(error)
        _show_with_crop(cells[:2], truth, crop)
        names = [item.get("scene"), item.get("view") and f"view {item['view']}", item.get("shape")]
        cells[0].set_ylabel("\n".join(name[-22:] for name in names if name), fontsize=7)
        for number, (run, own) in enumerate(zip(runs.values(), cells[2:].reshape(-1, 3), strict=True)):
            _show_with_crop(own[:2], predicted[number], crop)
            heat = own[2].imshow(error[number], cmap="magma", vmin=0, vmax=largest, interpolation="none")
            score = next(row[column.key] for row in run.rows if row["id"] == item["id"])
            own[0].set_xlabel(f"{column.title} {column.show(score, score)}", labelpad=2)

    titles = ["truth", "crop", *(title for name in runs for title in (printable(name), "crop", "error"))]
    for axes, title in zip(grid[0], titles, strict=True):
        axes.set_title(title, fontsize=9)
    for axes in grid.flat:
        axes.set(xticks=[], yticks=[])
    figure.colorbar(heat, ax=grid, label="mean absolute error", extend="max", aspect=12 * len(items), pad=0.01)
    return figure


def comparison_picture(entries: Sequence[Entry], column: Column, count: int) -> Figure | None:
    """Of each run's first seed that kept its pictures."""
    runs = {entry.name: seed for entry in entries for seed in entry.seeds[::-1] if (seed.place / "prediction").is_dir()}
    if not runs or not count:
        return None
    if len(runs) < len(entries):
        warn(f"only {', '.join(runs)} kept pictures; evaluate the others with --save-images")
    if items := most_different(list(runs.values()), column, count):
        return side_by_side(runs, items, column)
    warn(f"the runs' pictures share no item with the same truth and a {column.key}, so none is shown")
    return None


def draw(entries: Sequence[Entry], columns: Sequence[Column], count: int, folder: Path) -> None:
    """Of a table by scenes, the figures show the first."""
    entries = [entry for entry in entries if entry.scene == entries[0].scene]
    with matplotlib.rc_context(FIGURE_STYLE), warnings.catch_warnings(record=True) as heard:
        warnings.filterwarnings("always", "Glyph")
        figures = {"curves": curves(entries, columns), "pictures": comparison_picture(entries, columns[0], count)}
        for name, figure in figures.items():
            if figure:
                figure.savefig(folder / f"{name}.png", dpi=150)
                figure.savefig(folder / f"{name}.pdf", dpi=150)
    if any(str(each.message).startswith("Glyph") for each in heard):
        warn("the figures' font lacks some letters; give --names, or set font.family in a matplotlibrc file")


# ---- The command -----------------------------------------------------------------------------------------------------

FILES = ("table.md", "table.tex", "table.csv", "curves.png", "curves.pdf", "pictures.png", "pictures.pdf")


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m common.compare", description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("runs", nargs="+", type=Path, metavar="RUN", help="a run, a sweep, a folder of scenes, or one under eval/")
    add("--out", type=Path, required=True, metavar="DIR", help="for table.md, .csv and .tex, and the figures")
    add("--names", nargs="+", metavar="NAME", help="for the rows (default: their folders')")
    add("--scores", nargs="+", metavar="KEY", help="the columns; add :high or :low to a score of your own")
    add("--by-scene", action="store_true", help="give each scene of an evaluation a column")
    add("--baseline", metavar="NAME", help="the row that the others are paired with (default: the first of two)")
    add("--published", type=Path, metavar="CSV", help="more rows, with the columns method, scene, psnr and so on")
    add("--split", choices=("val", "test"), help="take only its scores (default: test, if all runs have it)")
    add("--pictures", type=int, default=4, metavar="N", help="show N items (default: 4)")
    args = parser.parse_args()
    require(0 <= args.pictures <= 50, "--pictures must be from 0 to 50")
    return args


def put_in_place(new: Path, out: Path) -> None:
    """The folder may hold the user's own files, so only those of an earlier comparison are set aside."""
    earlier = [name for name in FILES if (out / name).exists()]
    if earlier:
        kept = next(path for number in itertools.count(1) if not (path := out / f"previous.{number}").exists())
        kept.mkdir()
        for name in earlier:
            (out / name).rename(kept / name)
        say(f"the earlier comparison is now in {kept}")
    for path in sorted(new.iterdir()):
        say(f"wrote {path.rename(out / path.name)}")


def main() -> None:
    args = parse_args()
    entries = read_entries(args.runs, args.names, args.split, args.by_scene)
    columns = choose_columns(entries, args.scores)
    table = make_table(entries, columns, args.baseline, args.published)
    for line in dict.fromkeys(f"{entry.name}: {seed.place}" for entry in entries for seed in entry.seeds):
        say(line)
    for text in caveats(entries):
        warn(text)

    args.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".partial", ".", args.out) as name:
        folder = Path(name)
        (folder / "table.md").write_bytes(table.markdown().encode())
        (folder / "table.tex").write_bytes(table.latex().encode())
        write_csv(folder / "table.csv", table.csv_rows())
        draw(entries, columns, args.pictures, folder)
        put_in_place(folder, args.out)
    print(f"\n{table.markdown()}")


if __name__ == "__main__":
    run_main(main)
