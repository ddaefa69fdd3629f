"""A config is a YAML file plus `section.key=value` overrides, checked against the script's dataclasses."""

import dataclasses
import re
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar

from common.core.errors import reading, require
from common.core.schema import check_keys, convert, is_free, leaves
from common.core.yaml_file import parse_yaml, read_yaml

T = TypeVar("T")
CONFIGS = Path(__file__).resolve().parents[2] / "configs"


def split_overrides(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Separate the overrides from the rest of a command line, wherever they stand."""
    overrides: list[str] = []
    rest: list[str] = []
    for before, word in pairwise(["", *words]):
        takes_text = before in ("--outdir", "--checkpoint", "--condition")  # `--outdir lr=0.1` names a folder
        (overrides if re.match(r"[A-Za-z_][\w.]*=", word) and not takes_text else rest).append(word)
    return overrides, rest


def load_config(
    schema: type[T],
    path: Path,
    overrides: Sequence[str] = (),
    datapath: str | None = None,
    seed: int | None = None,
    translate: Callable[[dict], dict] = dict,
) -> T:
    """Read and check a config. `translate` may first turn another project's keys into ours."""
    if not path.exists() and path.parent == Path("configs") and (CONFIGS / path.name).exists():
        path = CONFIGS / path.name  # the installed package has its own copy
    require(not path.is_dir(), f"{path} is a folder; the command takes CONFIG.yaml first, then the data")
    values = read_yaml(path)
    with reading(path):
        require(values is not None, "it is empty")
        require(isinstance(values, dict), "a config has the sections data, model and training")
        values = translate(values)
        check_keys(schema, values)

    keys = [override.split("=")[0] for override in overrides]
    for key, override in zip(keys, overrides, strict=True):
        require(keys.count(key) == 1, f"{key} is set twice on the command line")
        with reading(override):
            values = _merged(values, _parse_override(schema, override))
    if datapath is not None:
        values = _merged(values, {"data": {"path": datapath}})
    if seed is not None:
        values = _merged(values, {"seed": seed})
    with reading(path):
        return convert(schema, values)


def _parse_override(schema: type, override: str) -> dict:
    key, text = override.split("=", 1)
    hint = next((hint for name, hint, _ in leaves(schema) if name == key), None)
    is_yaml = re.fullmatch(r"(?i)[\[{'\"].*|true|false|yes|no|on|off|null|~|", text)  # a path may hold `#` or `: `
    value = change = parse_yaml(text) if is_yaml else text
    for name in reversed(key.split(".")):
        change = {name: change}
    assert isinstance(change, dict)
    check_keys(schema, change)
    if hint:  # checked here too, so that the error blames the override and not the file
        convert(hint, value, key)
    return change


def _merged(old: Any, new: Any) -> Any:
    """`new` laid over `old`, which is not changed: YAML anchors may share it between sections."""
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {name: _merged(old.get(name), value) for name, value in new.items()}
    return new


def flatten(values: dict, prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in values.items():
        flat |= flatten(value, f"{prefix}{name}.") if isinstance(value, dict) and value else {f"{prefix}{name}": value}
    return flat


def differences(stored: dict, config: Any, sections: tuple[str, ...]) -> dict[str, str]:
    """The keys of `sections`, other than Free ones, in which `config` departs from a checkpoint's config."""
    old, new = flatten(stored), flatten(dataclasses.asdict(config))
    found = {}
    for key, hint, default in leaves(type(config)):
        was = old.get(key, default)  # a key that is newer than the checkpoint had its default then
        if key.startswith(sections) and not is_free(hint) and was != new[key]:
            found[key] = f"{key} is {was} there and {new[key]} here"
    return found
