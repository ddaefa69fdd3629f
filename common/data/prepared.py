"""Work that is done once for each file of a data folder, with its results in a cache that runs and ranks share.

A note for each source lists the sizes and times of the files that went into its result, and of the result.
While those stand, a start-up need not read any of them.
"""

import hashlib
import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from tqdm import tqdm

from common.core import ranks
from common.core.errors import UserError, printable, require
from common.core.files import write_atomically
from common.core.loader import prefetch
from common.formats.meshes import Assets

ROUND = 256  # files that a rank prepares before it waits for the others, which would time out in the end


class Prepared(NamedTuple):
    digest: str  # of the source file alone
    file: str  # what training reads: the source itself, or a file in the cache
    size: int  # in primitives or points
    absent: list[str]  # files that the source names, and that were not found


class Recipe(NamedTuple):
    """`make(source, assets)` gives the file, its size and, unless it is there already, its content."""

    cache: Path
    settings: str
    make: Callable[[Path, Assets], tuple[Path, int, bytes | memoryview | None]]


def digest_of(*contents: bytes) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(content).digest() for content in contents)).hexdigest()[:32]


def _stamp(path: Path | str) -> list[int] | None:
    with suppress(OSError, ValueError):
        status = os.stat(path)
        return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    return None


def _note_path(recipe: Recipe, source: Path) -> Path:
    name = digest_of(bytes(source), bytes(recipe.cache), recipe.settings.encode())
    return recipe.cache / "notes" / f"{name}.json"


def _recall(recipe: Recipe, source: Path) -> Prepared | None:
    with suppress(OSError, ValueError):
        result, stamps = json.loads(_note_path(recipe, source).read_bytes())
        if all(_stamp(path) == stamp for path, stamp in stamps.items()):
            return Prepared(*result)
    return None


def _prepare_one(recipe: Recipe, sources: list[Path], index: int) -> tuple[Prepared | str, bool]:
    """A source's result, or why it has none; and whether the result is new."""
    source = sources[index]
    assets, before = Assets(source), _stamp(source)
    try:
        file, size, content = recipe.make(source, assets)
    except UserError as error:
        return str(error), False
    if content is not None:
        write_atomically(file, content)
    result = Prepared(digest_of(source.read_bytes()), str(file), size, sorted(set(assets.absent)))
    stamps = {str(path): _stamp(path) for path in (*assets.tried, file)} | {str(source): before}
    write_atomically(_note_path(recipe, source), json.dumps([result, stamps]).encode())
    return result, content is not None


@contextmanager
def _dying_near(source: Path) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        advice = "if memory ran out, allow fewer cores with taskset; else remove the file"
        require("DataLoader worker (pid" not in str(error), f"a worker died on {source} or one just after it; {advice}")
        raise


def prepare(recipe: Recipe, root: Path, sources: Sequence[Path]) -> dict[Path, Prepared]:
    """The result of each source that can be read. All ranks call, and share the work that is left."""
    require(
        not recipe.cache.is_relative_to(root),
        f"data.cache_dir ({recipe.cache}) is inside the data folder; choose another",
    )
    results = ranks.on_first_rank(lambda: {source: _recall(recipe, source) for source in sources})
    todo, new, at_once = [source for source in sources if results[source] is None], 0, ROUND * ranks.world_size()
    workers = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    with tqdm(total=len(todo), desc="preparing", unit="file", disable=ranks.rank() > 0 or not todo or None) as bar:
        for start in range(0, len(todo), at_once):
            mine, done = list(ranks.my_share(todo[start : start + at_once])), {}
            outcomes = prefetch(partial(_prepare_one, recipe, mine), range(len(mine)), workers, torch.device("cpu"))
            for source in mine:
                with _dying_near(source):
                    done[source] = outcome = next(outcomes)
                bar.update(min(ranks.world_size(), len(todo) - bar.n))
                if bar.disable and outcome[1]:
                    print(f"prepared {printable(str(source))}", flush=True)
            for source, (result, is_new) in (item for part in ranks.gather(done) for item in part.items()):
                if isinstance(result, str):
                    ranks.warn(f"skipped {result}")
                else:
                    results[source], new = result, new + is_new
    usable = {source: result for source, result in results.items() if result}
    ranks.say(
        f"{len(sources):,} files: {new:,} prepared, {len(usable) - new:,} ready, {len(sources) - len(usable):,} skipped"
    )
    require(usable, f"none of the files in {root} could be read")
    return usable


def data_folder(path: str | None, advice: str) -> Path:
    root = Path(path or "").expanduser()
    problem = f"{root} is not a folder" if path else "no data path was given"
    remedy = "name the data's folder after CONFIG, or use built-in data with data.dataset=demo"
    require(path and root.is_dir(), f"{problem}; {remedy}. {advice}")
    return root.resolve()
