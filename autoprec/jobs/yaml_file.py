"""Reading YAML that people edit by hand, with errors that give the line.

Scalars stay text until a record's field says what they are. So `1e-8` is a number where one is
expected, and a module named `1.10` or `no` keeps its name.
"""

import re
import unicodedata
from pathlib import Path
from typing import Any

import yaml

from autoprec.core.errors import AutoprecError
from autoprec.core.files import located, shown
from autoprec.core.records import InvalidValue, KeyPath, R, folded, validate

MAX_BYTES = 256 * 1024
MAX_VALUES = 20_000
MAX_DEPTH = 20
MAX_EXPANDED_TEXT = 4 * MAX_BYTES

_NULLS = {"", "~", "null", "none"}
_PLAIN_TAG = re.compile(r"tag:yaml\.org,2002:(map|seq|str|int|float|bool|null|timestamp|merge)")
_CONFLICT_MARKER = re.compile(r"^(<{7}|={7}|>{7}|\|{7})( .*)?$", re.MULTILINE)
_CODE_FENCE = re.compile(r"^```+ ?(ya?ml)?$", re.MULTILINE | re.IGNORECASE)
_PATH_ADVICE = "write paths with / or in single quotes"


class YamlFile:
    """A YAML mapping, and the line of each of its values."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lines: dict[KeyPath, int] = {}
        self._values = self._characters = 0
        text = self._read()
        self._last_line = text.rstrip().count("\n") + 1
        root = self._parse(text)
        if root is None:
            raise self._error_at(1, "the file is empty")
        if not isinstance(root, yaml.MappingNode):
            line = root.start_mark.line + 1
            raise self._error_at(line, f"expected 'key: value' lines{self._if_cut(text, line)}")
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

    def locate(self, spelling: str, keys: KeyPath) -> Path:
        """The path at `keys`, which is relative to this file."""
        # In double quotes, "models\tiny.py" has a tab in it.
        if re.search(r"[\x00-\x1f]", spelling):
            raise self.error(keys, f"{spelling!r} holds a control character; {_PATH_ADVICE}")
        try:
            return located(spelling, self.path.parent)
        except (OSError, RuntimeError, ValueError):  # an unknown ~user, a loop of links
            raise self.error(keys, f"{spelling!r} cannot be resolved as a path") from None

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
        try:
            text = yaml.reader.Reader(raw).prefix(len(raw)).strip("\0\ufeff")
        except yaml.reader.ReaderError as error:
            problem = f"this is not UTF-8 text, or is truncated ({error.reason})"
            line = raw.decode(errors="replace").count("\n", 0, error.position) + 1
            raise self._error_at(line, problem) from None
        # No-break spaces and code fences come with pasted text; split accents come from macOS.
        text = unicodedata.normalize("NFC", text)
        text = re.sub(r"\r\n?", "\n", text).replace("\N{NO-BREAK SPACE}", " ")
        text = re.sub(r"(?<![ \t])[ \t]+$", "", text, flags=re.MULTILINE)
        text = _CODE_FENCE.sub("", text)
        if marker := _CONFLICT_MARKER.search(text):
            line = text.count("\n", 0, marker.start()) + 1
            raise self._error_at(line, "an unresolved merge conflict")
        return text

    def _parse(self, text: str) -> yaml.Node | None:
        try:
            self._refuse_excess(text)
            root: yaml.Node | None = yaml.compose(text, yaml.SafeLoader)
        except yaml.MarkedYAMLError as error:
            raise self._syntax_error(error, text) from None
        except (ValueError, OverflowError):  # PyYAML hands the number in an escape to chr()
            line = text.count("\n", 0, max(0, text.find("\\U"))) + 1
            raise self._error_at(line, f"invalid YAML: a bad escape; {_PATH_ADVICE}") from None
        return root

    def _syntax_error(self, error: yaml.MarkedYAMLError, text: str) -> AutoprecError:
        problem = ", ".join(filter(None, [error.context, error.problem]))
        line = min(error.problem_mark.line + 1 if error.problem_mark else 1, self._last_line)
        start = error.context_mark.line + 1 if error.context_mark else line
        if "\\t" in problem:
            problem = "a tab; YAML needs spaces"
        elif "stream end" in problem or "end of stream" in problem:
            line = min(start, line)
            problem = "a quote or a bracket is never closed; is the file truncated?"
        elif "simple key" in problem:  # noticed only on a later line
            line, problem = start, f"expected 'key: value'{self._if_cut(text, start)}"
        elif "escape" in problem:
            problem += f"; {_PATH_ADVICE}{self._if_cut(text, line)}"
        elif "mapping values" in problem:
            problem += "; check the indentation, and the ': ' on this line and the one above"
        else:
            problem += f" (it starts on line {start})" if start < line else ""
            problem += self._if_cut(text, line)
        return self._error_at(line, f"invalid YAML: {problem}")

    def _if_cut(self, text: str, line: int) -> str:
        stops_mid_line = line == self._last_line and not text.endswith("\n")
        return "; is the file truncated?" if stops_mid_line else ""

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
            text = self._text_of(node)
            return None if not node.style and text.lower() in _NULLS else text
        if isinstance(node, yaml.SequenceNode):
            return [self._convert(item, (*keys, i), depth + 1) for i, item in enumerate(node.value)]
        return self._convert_mapping(node, keys, depth)

    def _text_of(self, node: yaml.ScalarNode) -> str:
        self._characters += len(node.value)
        if self._characters > MAX_EXPANDED_TEXT:
            message = f"more than {MAX_EXPANDED_TEXT:,} characters, with aliases expanded"
            raise self._error_at(node.start_mark.line + 1, message)
        return str(node.value)

    def _convert_mapping(self, node: yaml.Node, keys: KeyPath, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        for key_node, value_node in node.value:
            line = key_node.start_mark.line + 1
            if not isinstance(key_node, yaml.ScalarNode):
                raise self._error_at(line, "a key must be plain text")
            key = folded(self._text_of(key_node)).replace("-", "_")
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
