"""What a run was trained on, as hashes that do not depend on where the data lies."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from common.core.loader import seed_from
from common.core.ranks import warn
from common.data.shapes import Shape

Contents = Mapping[str, Sequence[str]]  # for each item, descriptions of what it holds; it is the same if any one is


def _number(text: str) -> int:
    return seed_from(text) >> 1  # to fit an int64


def fingerprint(files: Sequence[str]) -> torch.Tensor:
    """A number for each training file's description."""
    return torch.tensor(sorted(set(map(_number, files))), dtype=torch.int64)


def fingerprint_contents(contents: Contents) -> torch.Tensor:
    """A row for each item: its number, then its descriptions'."""
    rows = [[_number(text) for text in (item, *descriptions)] for item, descriptions in contents.items()]
    return torch.tensor(rows, dtype=torch.int64)


def fingerprint_held_out(files: Sequence[str], contents: Contents | None = None) -> int:
    """One number for all of a split."""
    hashes = [descriptions[-1] for descriptions in (contents or {}).values()]
    return seed_from(*sorted([*files, *hashes])) >> 1


def ever_trained_on(checkpoint: dict[str, Any]) -> torch.Tensor:
    """The numbers of all files and names that a checkpoint's run has trained on, though they may have left since."""
    return torch.cat(
        [checkpoint[key] for key in ("data_files", "data_names", "data_earlier") if key in checkpoint]
    ).unique()


def count_changed(checkpoint: dict[str, Any], contents: Contents) -> tuple[int, int]:
    """How many items hold something else than when the checkpoint trained on them, and how many could be compared."""
    before = {item: set(rest) for item, *rest in checkpoint.get("data_contents", torch.zeros(0)).tolist()}
    now = {item: set(rest) for item, *rest in fingerprint_contents(contents).tolist()}
    shared = before.keys() & now.keys()
    return sum(before[item].isdisjoint(now[item]) for item in shared), len(shared)


def warn_of_other_data(trained_on: torch.Tensor, train_files: list[str], held_out_files: list[str]) -> None:
    """For weights that belong to one scene, and for splits that move when a file is added or removed."""
    if not torch.isin(fingerprint(train_files), trained_on).any():
        warn("these weights were trained on other data: none of their files is among this training set's")
    seen = int(torch.isin(fingerprint(held_out_files), trained_on).sum())
    if seen:
        warn(f"{seen} of the {len(held_out_files)} held-out files were trained on, so their scores flatter")


def warn_of_changed_contents(checkpoint: dict[str, Any], contents: Contents) -> None:
    changed, compared = count_changed(checkpoint, contents)
    if changed:
        warn(
            f"these weights were trained on other data: {changed} of {compared} items have other pixels or cameras now"
        )


def warn_of_trained_shapes(checkpoint: dict[str, Any], train_set: Sequence[Shape], held_out: Sequence[Shape]) -> None:
    """Shapes change splits when they are sorted into folders, or saved again. Their bytes or their names tell."""
    if "data_files" not in checkpoint:  # another project's
        return
    identities = set(checkpoint["data_files"].tolist())
    known = set(ever_trained_on(checkpoint).tolist())
    known_names = known - set(shape_names(train_set)["data_names"].tolist())  # one that still trains is a namesake
    seen = sum(_number(each.identity) in known or _number(Path(each.name).stem) in known_names for each in held_out)
    gone = len(identities - {_number(shape.identity) for shape in train_set})
    if seen:
        warn(f"{seen} of the {len(held_out)} held-out files were trained on, so their scores flatter")
    elif gone:
        problem = (
            f"{gone} of the {len(identities)} files that these weights were trained on are not in the training set"
        )
        warn(f"{problem}; if they were saved again, they may now be held out, and scores flatter")


def shape_contents(shapes: Sequence[Shape]) -> Contents:
    """A mesh's own file is its identity. These are its textures, materials, buffers and prompts."""
    return {shape.identity: [shape.assets] for shape in shapes if shape.assets}


def shape_names(train_set: Sequence[Shape]) -> dict[str, torch.Tensor]:
    """The entry of a checkpoint by which `warn_of_trained_shapes` knows a file that was saved again."""
    return {"data_names": fingerprint([Path(shape.name).stem for shape in train_set])}
