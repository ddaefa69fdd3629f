"""A table of runs' scores, as Markdown, CSV and LaTeX."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from common.core.errors import printable, require
from common.evaluation.results import Entry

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


# ---- Writing ---------------------------------------------------------------------------------------------------------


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
