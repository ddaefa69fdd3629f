"""A table of scores, as Markdown, LaTeX and CSV."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from common.core.errors import printable

IDEALS = {"psnr": math.inf, "ssim": math.inf, "cov": math.inf, "1nna": 0.5}  # by a score's first word
IDEALS |= dict.fromkeys(("lpips", "mse", "mmd", "chamfer", "l1", "loss"), -math.inf)
CAPITALS = ("psnr", "ssim", "lpips", "mse", "cov", "mmd", "1nna")


class Column(NamedTuple):
    key: str
    ideal: float | None  # None if nobody has said which way is better
    scene: str = ""  # or none, for the mean over scenes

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


class Cell(NamedTuple):
    mean: float = math.nan
    spread: float = math.nan  # the standard deviation over seeds
    data: Any = None  # what it was scored on, if that is known


class Difference(NamedTuple):
    mean: float
    low: float  # these two bound its 95% interval
    high: float
    items: int


class Row(NamedTuple):
    name: str
    about: dict[str, int]  # its seeds, steps and seconds
    cells: dict[Column, Cell]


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
    rows: Sequence[Row]
    columns: Sequence[Column]
    differences: dict[str, dict[Column, Difference]]  # further rows, by their names
    notes: Sequence[str]

    def _title(self, column: Column) -> str:
        if not any(other.scene for other in self.columns):
            return column.title
        return f"{column.scene or 'mean'} {column.title}"

    def _score_cells(self, column: Column, style: Style) -> list[str]:
        """A column, from its title down. All that are best as printed are bold, if all are of the same data."""
        cells = [row.cells.get(column, Cell()) for row in self.rows]
        usual = max((abs(cell.mean) for cell in cells if math.isfinite(cell.mean)), default=0)
        merits = [column.merit(float(column.show(cell.mean, usual))) for cell in cells]
        has_contest = (
            sum(merit > -math.inf for merit in merits) > 1 and len({cell.data for cell in cells} - {None}) <= 1
        )
        texts = [printable(self._title(column)).translate(style.escapes) + style.ideals.get(column.ideal, "")]
        for (mean, spread, _), merit in zip(cells, merits, strict=True):
            text = "n/a" if math.isnan(mean) else column.show(mean, usual)
            text = style.bold.format(text) if has_contest and math.isclose(merit, max(merits)) else text
            texts.append(text if math.isnan(spread) else style.spread.format(text, column.show(spread, usual)))
        for differences in self.differences.values():
            numbers = [column.show(value, usual, "+") for value in differences.get(column, ())[:3]]
            texts.append(style.number.format(*numbers) if numbers else "")
        return texts

    def _cells(self, style: Style) -> list[list[str]]:
        keys = list(self.rows[0].about)
        labels = [["run", *keys]]
        for name, about, _ in [*self.rows, *(Row(name, {}, {}) for name in self.differences)]:
            counts = [f"{about[key]:,}" if about else "" for key in keys]
            labels.append([printable(name).translate(style.escapes), *counts])
        scores = zip(*(self._score_cells(column, style) for column in self.columns), strict=True)
        return [[*left, *right] for left, right in zip(labels, scores, strict=True)]

    def markdown(self) -> str:
        header, *rows = self._cells(MARKDOWN)
        lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] + ["---:"] * (len(header) - 1), *rows)]
        notes = [printable(note).translate(MARKDOWN.escapes) for note in self.notes]
        return "\n\n".join(["\n".join(lines), *notes]) + "\n"

    def latex(self) -> str:
        cells = self._cells(LATEX)
        header, *rows = (" & ".join(row) + r" \\" for row in cells)
        if self.differences:
            rows.insert(len(self.rows), r"\midrule")
        comments = [f"% {printable(note)}" for note in (r"Needs \usepackage{booktabs}.", *self.notes)]
        begin = r"\begin{tabular}{l" + "r" * (len(cells[0]) - 1) + "}"
        lines = [*comments, begin, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"]
        return "\n".join(lines) + "\n"

    def csv_rows(self) -> list[dict[str, Any]]:
        """Unrounded, with a column for each spread and each end of an interval."""
        keys = {column: f"{column.scene}/{column.key}" if column.scene else column.key for column in self.columns}
        rows = []
        for name, about, cells in self.rows:
            row: dict[str, Any] = {"run": name} | about
            for column, key in keys.items():
                mean, spread = ("" if math.isnan(value) else value for value in cells.get(column, Cell())[:2])
                row |= {key: mean, f"{key}_std": spread}
            rows.append(row)
        for name, differences in self.differences.items():
            row = {"run": name}
            for column, (mean, low, high, _) in differences.items():
                row |= {keys[column]: mean, f"{keys[column]}_low": low, f"{keys[column]}_high": high}
            rows.append(row)
        return rows
