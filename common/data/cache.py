"""Work that is done once for each file of a data folder, and kept.

Runs and ranks share the cache. A note for each source lists the sizes and times of the files that went into its
result, and of the result. While those stand, a start-up need not read any of them.
"""

import hashlib
import inspect
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import numpy as np
import torch
from tqdm import tqdm

from common.core import ranks
from common.core.device import cores, ranks_on_node
from common.core.errors import UserError, printable, reading, require
from common.core.files import npy_bytes, write_atomically
from common.core.loader import prefetch
from common.formats.assets import Assets

ROUND = 256  # files that a rank prepares before it waits for the others, which would time out in the end


class Prepared(NamedTuple):
    digest: str  # of the source file alone
    file: str  # what training reads: the source itself, or a file in the cache
    size: int  # in primitives or points
    absent: list[str]  # files that the source names, and that were not found
    assets: str  # a digest of those that were
    outline: list[float]  # of its geometry


class Made(NamedTuple):
    file: Path
    size: int
    outline: list[float]
    content: bytes | memoryview | None = None  # of the file, unless it is there already


class Recipe(NamedTuple):
    cache: Path
    settings: str
    make: Callable[[Path, Assets], Made]


def digest_of(*contents: bytes) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(content).digest() for content in contents)).hexdigest()[:32]


def digest_of_code(*modules: ModuleType) -> str:
    """Changes with any edit to the modules, other than to their comments and blank lines."""
    lines = [line for module in modules for line in inspect.getsource(module).splitlines()]
    statements = [re.sub(r"(^|\s)#.*", "", line).rstrip() for line in lines]
    return digest_of("\n".join(filter(None, statements)).encode())


def _stamp(path: Path | str) -> list[int] | None:
    with suppress(OSError, ValueError):
        status = os.stat(path)
        return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    return None


def _note_path(recipe: Recipe, source: Path) -> Path:
    name = digest_of(bytes(source), bytes(recipe.cache), recipe.settings.encode())
    return recipe.cache / "notes" / f"{name}.json"


def _recall(recipe: Recipe, source: Path) -> Prepared | None:
    with suppress(OSError, ValueError, TypeError):
        result, stamps = json.loads(_note_path(recipe, source).read_bytes())
        if all(_stamp(path) == stamp for path, stamp in stamps.items()):
            return Prepared(*result)
    return None


def _prepare_one(recipe: Recipe, sources: list[Path], index: int) -> tuple[Prepared | str, bool]:
    """A source's result, or why it has none; and whether the result is new."""
    source = sources[index]
    assets = Assets(source)
    before = _stamp(source)
    try:
        file, size, outline, content = recipe.make(source, assets)
    except UserError as error:
        return str(error), False
    if content is not None:
        write_atomically(file, content)
    named = digest_of(*sorted(assets.values())) if assets else ""
    result = Prepared(digest_of(source.read_bytes()), str(file), size, sorted(set(assets.absent)), named, outline)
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


def _prepare_each(recipe: Recipe, sources: list[Path]) -> Iterator[tuple[Path, Prepared | str, bool]]:
    """Each source with the outcome of `_prepare_one`, on every rank. The ranks share the work."""
    at_once = ROUND * ranks.world_size()
    workers = cores() // ranks_on_node()
    hidden = ranks.rank() > 0 or not sources or None  # None hides it from a log file
    with tqdm(total=len(sources), desc="preparing", unit="file", disable=hidden) as bar:
        for start in range(0, len(sources), at_once):
            mine = list(ranks.my_share(sources[start : start + at_once]))
            outcomes = prefetch(partial(_prepare_one, recipe, mine), range(len(mine)), workers, torch.device("cpu"))
            done = []
            for source in mine:
                with _dying_near(source):
                    result, is_new = next(outcomes)
                done.append((source, result, is_new))
                bar.update(min(ranks.world_size(), len(sources) - bar.n))
                if bar.disable and is_new:
                    print(f"prepared {printable(str(source))}", flush=True)
            for part in ranks.gather(done):
                yield from part


def prepare(recipe: Recipe, root: Path, sources: Sequence[Path]) -> dict[Path, Prepared]:
    """The result of each source that can be read. All ranks call."""
    is_inside = recipe.cache.is_relative_to(root)
    require(not is_inside, f"data.cache_dir ({recipe.cache}) is inside the data folder; choose another")
    results = ranks.on_first_rank(lambda: {source: _recall(recipe, source) for source in sources})
    new = 0
    for source, result, is_new in _prepare_each(recipe, [source for source in sources if results[source] is None]):
        if isinstance(result, str):
            ranks.warn(f"skipped {result}")
        else:
            results[source] = result
            new += is_new
    usable = {source: result for source, result in results.items() if result}
    skipped = len(sources) - len(usable)
    ranks.say(f"{len(sources):,} files: {new:,} prepared, {len(usable) - new:,} ready, {skipped:,} skipped")
    require(usable, f"none of the files in {root} could be read")
    return usable


def load_array(file: Path) -> np.ndarray:
    with reading(file):
        return np.load(file)


def _is_complete(file: Path) -> bool:
    with suppress(OSError, ValueError, EOFError):
        return np.lib.format.open_memmap(file, mode="r").ndim >= 2
    return False


def fill_cache(makers: Mapping[Path, Callable[[], np.ndarray]], noun: str) -> None:
    """Make the tables that a network gives, where their files are missing or damaged. All ranks call."""
    todo = ranks.on_first_rank(lambda: [file for file in makers if not _is_complete(file)])
    for start in tqdm(range(0, len(todo), ROUND), "encoding", disable=ranks.rank() > 0 or not todo or None):
        for file in ranks.my_share(todo[start : start + ROUND]):
            write_atomically(file, npy_bytes(makers[file]()))
        ranks.gather(None)  # none may read a file before it is written
    ranks.say(f"{noun}: {len(todo):,} encoded, {len(makers) - len(todo):,} ready")
