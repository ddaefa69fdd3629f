"""A config is a YAML file plus `section.key=value` overrides. The script's dataclasses are its schema."""

import argparse
import dataclasses
import difflib
import inspect
import json
import math
import os
import re
import reprlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin, get_type_hints

import yaml
from pydantic import Field, TypeAdapter, ValidationError

from common.core.errors import UserError, reading, require
from common.core.migrations import refuse_cascade

T = TypeVar("T")
CONFIGS = Path(__file__).resolve().parents[2] / "configs"

# ---- The schema ------------------------------------------------------------------------------------------------------


Count = Annotated[int, Field(ge=1)]
Whole = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Weight = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Free = Annotated[T, "free"]  # a data or model key that may change when a run resumes
Unscored = Annotated[T, "free", "unscored"]  # such a key on which no score depends

OUR_WORDS = {  # for other code bases' words, which are spelt too differently for a suggestion to find ours
    r"learning_?rate": "lr",
    r"^((max|num|n|total|train)_)?(steps|iters?|iterations|epochs)$": "max_it",
    r"^warm_?up(_\w+)?$": "lr_warmup",
    r"^(amp|autocast|bf16|fp16|precision)$": "mixed_prec",
    r"^(max_grad_norm|clip(_\w+)?)$": "grad_clip",
    r"^(grad(ient)?_)?accum\w*": "micro_batch_size",
    r"^log_(every|interval|freq)$": "print_every",
    r"^eval_(every|interval|freq)$": "validate_every",
    r"^save_(every|interval|freq)$": "checkpoint_every",
}


def default_of(field: dataclasses.Field) -> Any:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def leaves(schema: Any, prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
    """The dotted name, type and default of every key."""
    hints = get_type_hints(schema, include_extras=True)
    for field in dataclasses.fields(schema):
        if dataclasses.is_dataclass(hints[field.name]):
            yield from leaves(hints[field.name], f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, hints[field.name], default_of(field)


def is_free(hint: Any) -> bool:
    """Whether a key may change on a resume. A path always may."""
    return "free" in getattr(hint, "__metadata__", ()) or hint is Path or Path in get_args(hint)


def _is_path(hint: Any) -> bool:
    """Of a key that may change on a resume. Free text is a path, and the data behind it is known by other means."""
    kind = get_args(hint)[0] if get_origin(hint) is Annotated else hint
    return bool({kind, *get_args(kind)} & {str, Path})


def is_scored(hint: Any) -> bool:
    """Whether a Free key may change a score."""
    labels = getattr(hint, "__metadata__", ())
    return "free" in labels and "unscored" not in labels and not _is_path(hint)


def check_keys(schema: Any, values: dict, prefix: str = "") -> None:
    """Refuse the first unknown key, and suggest the nearest one from any section."""
    refuse_cascade(values)
    keys = [key for key, _, _ in leaves(schema)]
    for name, value in values.items():
        key = f"{prefix}{name}"
        require("." not in str(name), f"write {key} as nested sections; dots are for the command line")
        if any(known.startswith(key + ".") for known in keys):
            require(value is None or isinstance(value, dict), f"{key} must be a section of keys")
            check_keys(schema, value or {}, key + ".")
        elif key not in keys:
            while isinstance(value, dict) and value:  # a misspelt section: judge it by its first key
                name, value = next(iter(value.items()))
                key += f".{name}"
            raise UserError(f"unknown key {key}; did you mean {_nearest_key(key, keys)}?")


def _nearest_key(key: str, keys: list[str]) -> str:
    section, dot, name = key.rpartition(".")
    for theirs, ours in OUR_WORDS.items():
        name = re.sub(theirs, ours, name)
    namesakes = [known for known in keys if known.split(".")[-1] == name]
    return difflib.get_close_matches(section + dot + name, namesakes or keys, n=1, cutoff=0)[0]


def _map_values(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` to the values inside lists, tuples and dicts."""
    if isinstance(value, dict):
        return {name: _map_values(function, item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_map_values(function, item) for item in value)
    return function(value)


def _as_number(value: Any) -> Any:
    """The number that a text such as 4e6, 1_000 or 007 spells. Anything else stays, and so do inf and nan."""
    with suppress(InvalidOperation):
        number = Decimal(str(value))
        if number.is_finite() and number.adjusted() < 20:
            return int(number) if number == int(number) else float(number)
    return value


def convert(hint: Any, value: Any, key: str = "") -> Any:
    """`value` as the type `hint`, or an error that names `key`."""
    if dataclasses.is_dataclass(hint):
        return _convert_section(hint, value or {}, key)
    errors = []
    for meaning in (_map_values(_as_number, value), value):  # 007 is a number, unless the key takes text
        try:
            checked = TypeAdapter(hint).validate_json(json.dumps(meaning, default=str), strict=True)
            return _map_values(lambda item: item.expanduser() if isinstance(item, Path) else item, checked)
        except ValidationError as error:
            cause = error.errors()[0]["msg"].replace("Input should", "it must").replace("Field required", "too short")
            errors.append(f"{key} cannot be {reprlib.repr(meaning)}: {cause}")
    raise UserError(errors[0])


def _convert_section(schema: Any, values: dict, key: str) -> Any:
    hints = get_type_hints(schema, include_extras=True)
    prefix = f"{key}." if key else ""
    for name in values:
        require(name in hints, f"unknown key {prefix}{name}")
    return schema(**{name: convert(hints[name], value, prefix + name) for name, value in values.items()})


def plain(value: Any) -> Any:
    """A config, or one key's value, as values that YAML and checkpoints can hold."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = dataclasses.asdict(value)
    return _map_values(lambda item: str(item) if isinstance(item, Path) else item, value)


def flatten(values: dict, prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, dict) and value:
            flat |= flatten(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def _look_up(values: Any, key: str, default: Any) -> Any:
    for name in key.split("."):
        if not isinstance(values, dict) or name not in values:
            return default
        values = values[name]
    return values


def differences(stored: dict, config: Any, sections: tuple[str, ...], with_free: bool = False) -> dict[str, str]:
    """The keys of `sections` in which `config` departs from a checkpoint's config. Paths never count."""
    current = plain(config)
    found = {}
    for key, hint, default in leaves(type(config)):
        old = _look_up(stored, key, plain(default))  # a key that is newer than the checkpoint had its default then
        new = _look_up(current, key, None)
        counts = not is_free(hint) or (with_free and not _is_path(hint))
        if key.startswith(sections) and counts and old != new:
            found[key] = f"{key} is {old} there and {new} here"
    return found


# ---- YAML as people save it ------------------------------------------------------------------------------------------

MAX_BYTES = 256 * 1024
MAX_DEPTH = 32
MAX_VALUES = 100_000  # with every alias written out


class _Loader(yaml.SafeLoader):
    """Numbers stay text until the schema says what they are, so `1e-4` and `007` survive. No key may repeat."""

    yaml_implicit_resolvers = {
        start: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":bool", ":merge"))]
        for start, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            line = key.start_mark.line + 1
            require(isinstance(key, yaml.ScalarNode), f"line {line}: a key must be a plain name")
            require(key.value not in seen, f"line {line}: repeated key {key.value}")
            seen.add(key.value)
        return node


def _check_limits(text: bytes | str) -> None:
    total = 0
    unclosed: list[tuple[str | None, int]] = []  # each open collection's anchor, and the total before it
    sizes: dict[str | None, int] = {}
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, total))
        if isinstance(event, yaml.CollectionEndEvent):
            anchor, before = unclosed.pop()
            sizes[anchor] = total - before
        total += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        require(len(unclosed) <= MAX_DEPTH, f"nested deeper than the limit of {MAX_DEPTH} levels")
        require(total <= MAX_VALUES, f"its aliases expand past the limit of {MAX_VALUES:,} values")


def parse_yaml(text: bytes | str) -> Any:
    try:
        _check_limits(text)
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        problem = "a tab; YAML needs spaces" if "'\\t'" in str(error.problem) else error.problem
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        if "\N{NO-BREAK SPACE}".encode() in os.fsencode(text):
            problem = f"{problem}; it has no-break spaces, as text from a web page may, and YAML needs plain ones"
        raise UserError(f"line {line}: {problem}") from error


def read_yaml(path: Path) -> Any:
    with reading(path), open(path, "rb") as file:
        text = file.read(MAX_BYTES + 1)
        require(len(text) <= MAX_BYTES, f"larger than the limit of {MAX_BYTES // 1024} KiB for a config")
        return parse_yaml(text)


# ---- Files and overrides ---------------------------------------------------------------------------------------------


def split_overrides(words: Sequence[str], parser: argparse.ArgumentParser) -> tuple[list[str], list[str]]:
    """Separate the overrides from the rest of a command line, wherever they stand.

    The value of one of `parser`'s flags is no override: `--outdir lr=0.1` names a folder.
    """
    actions = parser._actions  # argparse has no public list of its flags
    takes: dict[str, Any] = {flag: action.nargs for action in actions for flag in action.option_strings}
    overrides: list[str] = []
    rest: list[str] = []
    values_due = 0
    values_may_follow = False
    for word in words:
        if word in takes:
            values_due = {None: 1, "+": 1, "?": 0, "*": 0}.get(takes[word], takes[word])
            values_may_follow = takes[word] in ("+", "?", "*")
            rest.append(word)
            continue
        key = r"seed|(data|model|training)\.[\w.]+" if values_may_follow else r"[A-Za-z_][\w.]*"
        if re.match(rf"({key}|--\w+\.[\w.]+)=", word) and not values_due:  # wandb's agents write --section.key=value
            overrides.append(word.removeprefix("--"))
        else:
            rest.append(word)
        values_due = max(values_due - 1, 0)
    return overrides, rest


def or_included(path: Path) -> Path:
    """For configs/NAME, the package's own file if the working folder has none."""
    is_included = not path.exists() and path.parent == Path("configs") and (CONFIGS / path.name).exists()
    return CONFIGS / path.name if is_included else path


def load_config(
    schema: type[T],
    path: Path,
    overrides: Sequence[str] = (),
    datapath: str | None = None,
    seed: int | None = None,
    translate: Callable[[dict], dict] = dict,
) -> T:
    """Read and check a config. `translate` may first turn another project's keys into ours."""
    path = or_included(path)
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
    text = "null" if text == "None" else text
    is_yaml = re.fullmatch(r"(?i)[\[{'\"].*|true|false|yes|no|on|off|null|~|", text)  # a path may hold `#` or `: `
    value = parse_yaml(text) if is_yaml else text
    change: Any = value
    for name in reversed(key.split(".")):
        change = {name: change}
    check_keys(schema, change)
    hints = {name: hint for name, hint, _ in leaves(schema)}
    if key in hints:  # checked here too, so that the error blames the override and not the file
        convert(hints[key], value, key)
    return change


def _merged(old: Any, new: Any) -> Any:
    """`new` laid over `old`, which is not changed: YAML anchors may share it between sections."""
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {name: _merged(old.get(name), value) for name, value in new.items()}
    return new


# ---- --help and --print-config. The comments come from the dataclasses' source ---------------------------------------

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
