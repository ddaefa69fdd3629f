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

from common.core.errors import printable, reading, require, run_main
from common.core.files import exporting, write_atomically, writing_atomically
from common.core.ranks import warn
from common.evaluation.scorecard import read_csv, write_csv
from common.evaluation.tables import IDEALS, Cell, Column, Difference, Row, Table
from common.formats.images import read_rgb
from common.training.results import Entry, by_item, caveats, paired_difference, read_entries

# ---- The table -------------------------------------------------------------------------------------------------------

USUAL_SCORES = "psnr|ssim|lpips|(1nna|cov|mmd)(_emd|_emd_sq)?|chamfer"  # the columns, unless others are named
ASIDES = "mse|psnr_(mean_colour|nearest|pooled)"


def choose_columns(entries: Sequence[Entry], wanted: Sequence[str] | None) -> list[Column]:
    """A wanted score may end in `:high` or `:low`, to say which is better."""
    known = list(dict.fromkeys(key for entry in entries for result in entry.results for key in result.scores))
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
    values = np.array([result.scores.get(key, math.nan) for result in entry.results])
    first = entry.results[0]
    data = first.way.get("data") if first.is_kept and not first.scene else None  # else it is known less well
    return Cell(values.mean().item(), values.std(ddof=1).item() if len(values) > 1 else math.nan, data)


def with_means(cells: dict[Column, Cell], columns: Sequence[Column]) -> dict[Column, Cell]:
    """A mean over scenes needs every one of them."""
    for column in columns:
        parts = [cells.get(other, Cell()).mean for other in columns if other.scene and other.key == column.key]
        if parts and not column.scene:
            cells = cells | {column: Cell(np.mean(parts).item())}
    return cells


def row_of(entries: Sequence[Entry], columns: Sequence[Column]) -> Row:
    """Of one method. Its steps and seconds are means."""
    results = [result for entry in entries for result in entry.results]
    steps, seconds = np.mean([(result.it, result.t) for result in results], 0).round().astype(int).tolist()
    about = {"seeds": min(len(entry.seeds) for entry in entries), "steps": steps, "seconds": seconds}
    cells = {
        column: cell_of(entry, column.key) for entry in entries for column in columns if column.scene == entry.scene
    }
    return Row(entries[0].name, about, with_means(cells, columns))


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
    return [Row(name, {}, with_means(cells, columns) | cells) for name, cells in found.items()]


def differences_between(
    first: Sequence[Entry], second: Sequence[Entry], columns: Sequence[Column]
) -> dict[Column, Difference]:
    """Paired over scenes if there are any, and else over the items of two runs that were scored on the same data."""

    def by_seed(entries: Sequence[Entry], key: str) -> list[dict[str, float]]:
        if entries[0].scene:
            return [{entry.scene: cell_of(entry, key).mean for entry in entries}]
        return [by_item(result.rows(), key) for result in entries[0].results]

    if not first[0].scene and len({result.way.get("data") for result in first[0].results + second[0].results}) > 1:
        return {}
    means = [column for column in columns if not column.scene]
    found = {column: paired_difference(by_seed(first, column.key), by_seed(second, column.key)) for column in means}
    return {column: difference for column, difference in found.items() if difference and math.isfinite(difference.mean)}


def notes_on(methods: dict[str, list[Entry]], baseline: str, table: Table) -> list[str]:
    entries = [entry for own in methods.values() for entry in own]
    results = [result for entry in entries for result in entry.results]
    splits = " and ".join(sorted({result.split for result in results}))
    counts = " or ".join(map(str, sorted({result.items for result in results} - {0})))
    items = f" ({counts} items)" if counts and not entries[0].scene else ""
    notes = [f"Scores on {splits}{items}, after the given steps and seconds of training."]
    for name, own in methods.items():
        if left_out := max(result.left_out for entry in own for result in entry.results):
            notes.append(f"For {name}, {left_out:,} held-out items are left out, as it had trained on them.")
    if any(entry.seeds[1:] for entry in entries):
        notes.append("Each is the mean over seeds, with their standard deviation.")
    if len(table.rows) > len(methods):
        notes.append("Rows without steps are as published.")
    if table.differences:
        pairs = max(difference.items for row in table.differences.values() for difference in row.values())
        notes.append(f"A difference is a run less {baseline}, paired over {pairs} items, with its 95% interval.")
        notes.append("That interval is for the choice of items, and not of seeds.")
    for column, difference in table.differences.get("difference", {}).items():
        first, second = (row.cells[column].mean for row in table.rows[:2])
        if not math.isclose(abs(second - first), abs(difference.mean), abs_tol=1e-4 * abs(first)):
            notes.append(
                f"The runs' {column.key} is not the mean of those items' own, so its difference is not the rows'."
            )
    return [" ".join(notes), *(f"Warning: {text}." for text in caveats(entries))]


def make_table(
    entries: Sequence[Entry], scores: Sequence[Column], baseline: str | None = None, published: Path | None = None
) -> Table:
    """A row for each method. With scenes, each score has a column for each of them, then their mean."""
    methods: dict[str, list[Entry]] = {}
    for entry in entries:
        methods.setdefault(entry.name, []).append(entry)
    scenes = dict.fromkeys([*(entry.scene for entry in entries), ""])
    columns = [score._replace(scene=scene) for score in scores for scene in scenes]
    rows = [row_of(own, columns) for own in methods.values()]
    rows += published_rows(published, columns) if published else []

    require(baseline is None or baseline in methods, f"--baseline must be one of {', '.join(methods)}")
    compared = methods if baseline or len(methods) == 2 else {}
    baseline = baseline or entries[0].name
    differences = {}
    for name, own in compared.items():
        if name != baseline and (found := differences_between(methods[baseline], own, columns)):
            differences["difference" if len(methods) == 2 else f"{name} less {baseline}"] = found
    table = Table(rows, columns, differences, [])
    return table._replace(notes=notes_on(methods, baseline, table))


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
    add(
        "runs",
        nargs="+",
        type=Path,
        metavar="RUN",
        help="a run, a sweep, a method's folder of scenes, or one under eval/",
    )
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


def draw(entries: Sequence[Entry], columns: Sequence[Column], count: int, folder: Path) -> None:
    """Of a table by scenes, the figures show the first."""
    entries = [entry for entry in entries if entry.scene == entries[0].scene]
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
    entries = read_entries(args.runs, args.names, args.split, args.by_scene)
    columns = choose_columns(entries, args.scores)
    table = make_table(entries, columns, args.baseline, args.published)
    taken = [f"{entry.name}: it {result.it} of {result.place}" for entry in entries for result in entry.results]
    for line in dict.fromkeys(taken):
        print(printable(line))
    for text in caveats(entries):
        warn(text)

    with exporting(args.out, FILES) as folder, matplotlib.rc_context(FIGURE_STYLE):
        write_atomically(folder / "table.md", table.markdown().encode())
        write_atomically(folder / "table.tex", table.latex().encode())
        write_csv(folder / "table.csv", table.csv_rows())
        draw(entries, columns, args.pictures, folder)
    print(f"\n{table.markdown()}")


if __name__ == "__main__":
    run_main(main)
