"""CSV files in which a name stays text when a spreadsheet opens them."""

import csv
import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from common.core.errors import printable, reading
from common.core.files import write_atomically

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
