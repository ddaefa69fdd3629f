"""YAML as people save it. Numbers stay text until the schema says what they are, so `1e-4` and `007` survive."""

from pathlib import Path
from typing import Any

import yaml

from common.core.errors import UserError, reading, require

MAX_BYTES = 256 * 1024
MAX_DEPTH = 32
MAX_VALUES = 100_000  # with every alias written out


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers = {  # noqa: RUF012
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
        raise UserError(f"line {line}: {problem}") from error


def read_yaml(path: Path) -> Any:
    with reading(path), open(path, "rb") as file:
        text = file.read(MAX_BYTES + 1)
        require(len(text) <= MAX_BYTES, f"larger than the limit of {MAX_BYTES // 1024} KiB for a config")
        return parse_yaml(text)
