"""Turn run folders of any script into a paper's table and figures.

python -m common.compare runs/first runs/second --out comparison
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import matplotlib

from common.core.errors import printable, require, run_main
from common.core.files import write_atomically
from common.core.ranks import warn
from common.evaluation import figures
from common.evaluation.results import Entry, caveats, read_entries
from common.evaluation.spreadsheets import write_csv
from common.evaluation.tables import Column, Table, choose_columns, differences_of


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
    shown = figures.runs_with_pictures(entries)
    items = figures.most_different(shown, columns[0], count) if shown else []
    if shown and count and not items:
        warn(f"the runs' pictures share no item with the same truth and a {columns[0].key}, so none is shown")
    elif 0 < len(shown) < len(entries):
        warn(f"only {', '.join(run.name for run in shown)} kept pictures; evaluate the others with --save-images")
    drawn = {
        folder / "curves.png": figures.curves(entries, columns),
        folder / "pictures.png": figures.side_by_side(shown, items, columns[0]) if items else None,
    }
    for path, figure in drawn.items():
        if figure:
            figures.save_figure(figure, path)
        elif path.exists():
            warn(f"{path} is left from an earlier comparison")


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

    write_atomically(args.out / "table.md", table.markdown().encode())
    write_atomically(args.out / "table.tex", table.latex().encode())
    write_csv(args.out / "table.csv", table.csv_rows())
    with matplotlib.rc_context(figures.STYLE):
        draw(entries, columns, args.pictures, args.out)
    print(f"\n{table.markdown()}\nwrote {printable(str(args.out))}")


if __name__ == "__main__":
    run_main(main)
