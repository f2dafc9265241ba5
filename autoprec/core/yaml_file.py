"""Reading YAML that people edit by hand, with errors that give the line.

Scalars stay text until a record's field says what they are. So `1e-8` is a number where one is
expected, and a module named `1.10` or `no` keeps its name.
"""

import codecs
import re
from pathlib import Path
from typing import Any

import yaml

from autoprec.core.errors import AutoprecError
from autoprec.core.files import shown
from autoprec.core.records import InvalidValue, KeyPath, R, validate

MAX_BYTES = 256 * 1024
MAX_VALUES = 20_000
MAX_DEPTH = 20

_NULLS = {"", "~", "null", "none"}
_PLAIN_TAG = re.compile(r"tag:yaml\.org,2002:(map|seq|str|int|float|bool|null|timestamp|merge)")
_CONFLICT_MARKER = re.compile(r"^(<{7}|={7}|>{7}|\|{7})( .*)?$", re.MULTILINE)


class YamlFile:
    """A YAML mapping, and the line of each of its values."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lines: dict[KeyPath, int] = {}
        self._values = 0
        text = self._read()
        self._last_line = text.rstrip().count("\n") + 1
        root = self._parse(text)
        if root is None:
            raise self._error_at(1, "the file is empty")
        if not isinstance(root, yaml.MappingNode):
            raise self._error_at(root.start_mark.line + 1, "expected 'key: value' lines")
        self.data: dict[str, Any] = self._convert(root, ())

    def validate(self, kind: type[R], keys: KeyPath = ()) -> R:
        """The record at `keys`, by default the whole file."""
        value: Any = self.data
        for key in keys:
            value = value[key]
        try:
            return validate(kind, value)
        except InvalidValue as error:
            raise self.error((*keys, *error.keys), str(error)) from None

    def error(self, keys: KeyPath, message: str) -> AutoprecError:
        while keys and keys not in self._lines:
            keys = keys[:-1]
        return self._error_at(self._lines[keys] if keys else self._last_line, message)

    def _error_at(self, line: int, message: str) -> AutoprecError:
        return AutoprecError(f"{shown(self.path)}:{line}: {message}")

    def _read(self) -> str:
        try:
            with self.path.open("rb") as file:
                raw = file.read(MAX_BYTES + 1)
        except OSError as error:
            raise AutoprecError(f"cannot read {shown(self.path)}: {error.strerror}") from None
        if len(raw) > MAX_BYTES:
            raise self._error_at(1, f"the file is over the limit of {MAX_BYTES // 1024} KiB")
        wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        try:
            text = raw.decode("utf-16" if wide else "utf-8-sig")
        except UnicodeDecodeError as error:
            line = raw.count(b"\n", 0, error.start) + 1
            raise self._error_at(line, "this is not UTF-8 text; save the file as UTF-8") from None
        # No-break spaces come with text pasted from a web page.
        text = re.sub(r"\r\n?", "\n", text).replace("\N{NO-BREAK SPACE}", " ")
        text = re.sub(r"(?<![ \t])[ \t]+$", "", text, flags=re.MULTILINE)
        if marker := _CONFLICT_MARKER.search(text):
            line = text.count("\n", 0, marker.start()) + 1
            raise self._error_at(line, "an unresolved merge conflict")
        return text

    def _parse(self, text: str) -> yaml.Node | None:
        try:
            self._refuse_excess(text)
            root: yaml.Node | None = yaml.compose(text, yaml.SafeLoader)
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            problem = ", ".join(filter(None, [error.context, error.problem]))
            if "\\t" in problem:
                problem = "a tab; YAML needs spaces"
            elif "escape" in problem:
                problem += "; write paths with / or in single quotes"
            elif "stream end" in problem or "end of stream" in problem:
                problem += "; is the file truncated?"
            raise self._error_at(min(line, self._last_line), f"invalid YAML: {problem}") from None
        except yaml.reader.ReaderError as error:
            line = text.count("\n", 0, error.position) + 1
            raise self._error_at(line, "a control character; this is not a text file") from None
        return root

    def _refuse_excess(self, text: str) -> None:
        """Stop at a limit while streaming, before any tree is built."""
        depth = 0
        for count, event in enumerate(yaml.parse(text, yaml.SafeLoader)):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            self._check_limits(count // 2, depth, getattr(event.start_mark, "line", 0) + 1)

    def _check_limits(self, values: int, depth: int, line: int) -> None:
        if values > MAX_VALUES:
            raise self._error_at(line, f"more than {MAX_VALUES:,} values, with aliases expanded")
        if depth > MAX_DEPTH:
            raise self._error_at(line, f"nested more than {MAX_DEPTH} deep")

    def _convert(self, node: yaml.Node, keys: KeyPath, depth: int = 0) -> Any:
        line = node.start_mark.line + 1
        self._values += 1
        self._check_limits(self._values, depth, line)
        self._lines.setdefault(keys, line)
        if not _PLAIN_TAG.fullmatch(node.tag):
            raise self._error_at(line, f"the tag {node.tag} is not allowed")
        if isinstance(node, yaml.ScalarNode):
            return None if not node.style and node.value.lower() in _NULLS else node.value
        if isinstance(node, yaml.SequenceNode):
            return [self._convert(item, (*keys, i), depth + 1) for i, item in enumerate(node.value)]
        return self._convert_mapping(node, keys, depth)

    def _convert_mapping(self, node: yaml.Node, keys: KeyPath, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        for key_node, value_node in node.value:
            line = key_node.start_mark.line + 1
            if not isinstance(key_node, yaml.ScalarNode):
                raise self._error_at(line, "a key must be plain text")
            key = key_node.value.strip().lower().replace("-", "_")
            if key in own:
                first = self._lines[(*keys, key)]
                raise self._error_at(
                    line, f"'{key_node.value}' is repeated (first on line {first})"
                )
            self._lines[(*keys, key)] = line
            own[key] = self._convert(value_node, (*keys, key), depth + 1)
        merged = own.pop("<<", [])
        for inherited in merged if isinstance(merged, list) else [merged]:
            if not isinstance(inherited, dict):
                raise self.error((*keys, "<<"), "only mappings can be merged with <<")
            own = inherited | own
        return own
