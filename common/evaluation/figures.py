"""Figures that compare runs: their curves, and the pictures on which they differ most."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle
from scipy.ndimage import uniform_filter

from common.core.errors import printable, reading
from common.core.files import writing_atomically
from common.evaluation.results import Entry
from common.evaluation.tables import Column
from common.formats.images import read_rgb

STYLE: Any = {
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


# ---- Curves ----------------------------------------------------------------------------------------------------------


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


# ---- Pictures --------------------------------------------------------------------------------------------------------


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
