"""A script's config keys, for `--help` and `--print-config`. The comments come from its dataclasses' source."""

import dataclasses
import inspect
import math
import re
from collections.abc import Iterator
from typing import Any, Literal, get_args, get_origin, get_type_hints

import yaml

from common.core.config import default_of, leaves, plain

COMMENT_COLUMN = 36


def list_keys(schema: type) -> str:
    keys = ", ".join(key for key, _, _ in leaves(schema))
    return f"Config keys, which --print-config shows with their values and meanings: {keys}"


def describe_config(config: Any) -> str:
    """YAML that can be passed back as CONFIG. A comment gives a key's meaning, its choices and a changed default."""
    return "\n".join(_lines(config, indent=""))


def _lines(section: Any, indent: str) -> Iterator[str]:
    comments = _comments(type(section))
    hints = get_type_hints(type(section))
    for field in dataclasses.fields(section):
        value = getattr(section, field.name)
        notes = [comments[field.name]] if field.name in comments else []
        if dataclasses.is_dataclass(value):
            yield _with_notes(f"{indent}{field.name}:", notes)
            yield from _lines(value, indent + "  ")
            continue
        if get_origin(hints[field.name]) is Literal:
            notes.append(f"[{' | '.join(map(str, get_args(hints[field.name])))}]")
        default = default_of(field)
        if default is not dataclasses.MISSING and value != default:
            notes.append(f"(default: {_as_yaml(default)})")
        yield _with_notes(f"{indent}{field.name}: {_as_yaml(value)}", notes)


def _comments(schema: type) -> dict[str, str]:
    """The comment on the line of each field."""
    sources = [inspect.getsource(cls) for cls in reversed(schema.__mro__) if dataclasses.is_dataclass(cls)]
    return dict(re.findall(r"^ +(\w+): .*? # (.+)$", "".join(sources), re.MULTILINE))


def _as_yaml(value: Any) -> str:
    has_odd_text = not str(value).isprintable()  # double quotes keep it on one line
    style = '"' if has_odd_text else None
    in_a_list = yaml.safe_dump([plain(value)], default_flow_style=True, default_style=style, width=math.inf)
    return in_a_list.strip()[1:-1]


def _with_notes(line: str, notes: list[str]) -> str:
    return f"{line:{COMMENT_COLUMN}}  # {' '.join(notes)}" if notes else line
