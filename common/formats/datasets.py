"""The data sets of many scenes, by name."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from common.core.errors import require
from common.formats import clevr_tr, msn, nmr, re10k
from common.formats.scenes import Scenes


def read_dataset(
    name: str,
    path: str | None,
    split: str,
    size: tuple[int, int],
    kubric_basis: bool,
    eval_index: str | None,
    inputs: int | None = None,
) -> Scenes:
    index = Path(eval_index).expanduser() if eval_index else None
    readers: dict[str, tuple[Callable[[Path, str], Scenes], str]] = {
        "msn": (msn.read_msn, msn.SOURCE),
        "nmr": (nmr.read_nmr, nmr.SOURCE),
        "clevrtr": (partial(clevr_tr.read_clevr_tr, kubric_basis=kubric_basis), clevr_tr.SOURCE),
        "re10k": (partial(re10k.read_re10k, size=size, eval_index=index, inputs=inputs), re10k.SOURCE),
    }
    read, source = readers[name]
    root = Path(path or "").expanduser()
    problem = f"{root} is not a folder" if path else "no data path was given"
    advice = "name the data's folder after CONFIG, or use built-in data with data.dataset=demo"
    require(path and root.is_dir(), f"{problem}; {advice}. Get it from {source}")
    return read(root, split)
