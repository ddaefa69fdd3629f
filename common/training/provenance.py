"""Whether two sets of data are the same, by hashes that do not depend on where they lie."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from common.core.errors import require
from common.core.history import mark
from common.core.loader import seed_from
from common.data.shapes import Shape

Contents = Mapping[str, Sequence[str]]  # for each item, descriptions of what it holds; it is the same if any one is


def fingerprint(files: Sequence[str]) -> torch.Tensor:
    """A number for each training file's description."""
    return torch.tensor(sorted(set(map(mark, files))), dtype=torch.int64)


def fingerprint_contents(contents: Contents) -> torch.Tensor:
    """A row for each item: its number, then its descriptions'."""
    rows = [[mark(text) for text in (item, *descriptions)] for item, descriptions in contents.items()]
    return torch.tensor(rows, dtype=torch.int64)


def fingerprint_held_out(files: Sequence[str], contents: Contents | None = None) -> int:
    """One number for all of a split."""
    hashes = [descriptions[-1] for descriptions in (contents or {}).values()]
    return seed_from(*sorted([*files, *hashes])) >> 1


def count_changed(checkpoint: Mapping[str, Any], contents: Contents) -> tuple[int, int]:
    """How many items hold something else than when the checkpoint trained on them, and how many could be compared."""
    before = {item: set(rest) for item, *rest in checkpoint.get("data_contents", torch.zeros(0)).tolist()}
    now = {item: set(rest) for item, *rest in fingerprint_contents(contents).tolist()}
    shared = before.keys() & now.keys()
    return sum(before[item].isdisjoint(now[item]) for item in shared), len(shared)


def check_same_data(checkpoint: Mapping[str, Any], files: Sequence[str], contents: Contents, known: int = 0) -> str:
    """Refuse other training data than the checkpoint's, and else say what has changed in it, if anything.

    Half must remain, as deleting a damaged file must not cost the run. `known` counts files that are known otherwise.
    """
    before, now = checkpoint.get("data_files", fingerprint([])), fingerprint(files)
    kept = max(int(torch.isin(before, now).sum()), min(known, len(before), len(now)))
    require(2 * kept >= len(before), f"{kept} of its {len(before)} files are in this one")
    changed, compared = count_changed(checkpoint, contents)
    problem = f"{changed} of {compared} items with the same names have other pixels, textures, prompts or cameras"
    require(2 * changed <= compared, problem)
    changes = [problem] if changed else []
    if kept < max(len(before), len(now)):
        changes.append(f"{len(now) - kept} files added, {len(before) - kept} removed")
    return "; ".join(changes)


def shape_contents(shapes: Sequence[Shape]) -> Contents:
    """A mesh's own file is its identity. These are its textures, materials, buffers and prompts."""
    return {shape.identity: [shape.assets] for shape in shapes if shape.assets}
