"""Parses YAML and JSON into plain values, and writes plain values as YAML.

The parsers also return the line of each key, for messages, and enforce the limits on a config's size.
"""

import dataclasses
import io
import json
import numbers
import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from ruamel.yaml import YAML, events
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, ScalarNode, SequenceNode
from ruamel.yaml.reader import Reader
from ruamel.yaml.representer import SafeRepresenter
from ruamel.yaml.scanner import Scanner

from elf.config.schema import show
from elf.errors import ConfigError, first_line, under

MAX_BYTES = 1_000_000
MAX_VALUES = 50_000
MAX_DEPTH = 32
SIZE_ADVICE = "Put a large table in a file of its own, and give the task its path."

_STRING_TAG = "tag:yaml.org,2002:str"
_OLD_LINE_BREAKS = "\x85\u2028\u2029"  # Since YAML 1.2 they are plain characters, but ruamel still folds them.
_JSON_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*+"|[{}\[\]]|[^\s{}\[\],:"]+')


def plain(value: Any) -> Any:
    """Returns a copy of the value that is made only of what YAML can hold, since a run stores its config."""
    if hasattr(value, "to_dict"):  # This is a ConfigDict of ml_collections.
        value = value.to_dict()
    elif hasattr(value, "tolist"):  # This is a NumPy or JAX array.
        value = value.tolist()
    if isinstance(value, Mapping):
        mapping = {}
        for key, item in value.items():
            with under(plain(key)):
                mapping[key] = plain(item)
        return mapping
    if isinstance(value, list | tuple):
        items = []
        for index, item in enumerate(value):
            with under(index):
                items.append(plain(item))
        return items
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, int) and value.bit_length() > 1000:  # Python refuses to print very long integers.
        raise ConfigError(f"a number of {value.bit_length():,} bits is too large. Quote it, if it is text.")
    if value is None or isinstance(value, str | numbers.Real):
        return value
    raise ConfigError(f"{show(value)} cannot be stored in a config. Name code as text: 'module:function'.")


def parse_yaml(text: str, where: str) -> tuple[Any, dict[str, int]]:
    """Returns the value of a YAML 1.2 text, and the line of each dotted key."""
    yaml = yaml_parser()
    yaml.Constructor = _Constructor
    try:
        check_limits(text, where)
        node = yaml.compose(text)
        lines = _yaml_lines(node, "", where)
        value = None if node is None else yaml.constructor.construct_document(node)
        return plain(value), lines
    except MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        source_lines = text.split("\n")
        source = source_lines[line - 1] if line <= len(source_lines) else ""
        raise ConfigError(f"{where}:{line}: {error.problem}, in {show(source.strip())}. {_advice(source)}") from None
    except ConfigError:
        raise
    except (YAMLError, ValueError, TypeError, LookupError, AssertionError, OverflowError) as error:
        reason = first_line(error)
        raise ConfigError(f"{where} is not valid YAML: {reason}.") from None


def _advice(line: str) -> str:
    if line.startswith("```"):
        return "Delete the lines of Markdown around the config."
    if "\t" in line:
        return "Indent with spaces, not tabs."
    return "Check the indentation, commas and brackets, and quote any text with :, *, % or #."


def _yaml_lines(node: Any, prefix: str, where: str) -> dict[str, int]:
    """Returns the line of each dotted key below the node. A duplicate key is an error."""
    if isinstance(node, MappingNode):
        children = [(key.value, key, value) for key, value in node.value]
    elif isinstance(node, SequenceNode):
        children = [(index, item, item) for index, item in enumerate(node.value)]
    else:
        return {}
    lines: dict[str, int] = {}
    for name, start, child in children:
        key = f"{prefix}{name}"
        line = start.start_mark.line + 1
        if key in lines:
            raise duplicate_key(f"{where}:{line}", key, lines[key])
        lines[key] = line
        lines |= _yaml_lines(child, f"{key}.", where)
    return lines


def duplicate_key(where: str, key: str, other_line: int) -> ConfigError:
    return ConfigError(f"{where}: {key}: duplicate key, also on line {other_line}. Keep one.")


def parse_json(text: str, where: str) -> tuple[Any, dict[str, int]]:
    """Returns the value of a .json file's text, and the line of each dotted key."""
    # A JSON string cannot span lines, so a line that starts with // is never part of a value.
    text = "\n".join("" if line.lstrip().startswith("//") else line for line in text.split("\n"))
    try:
        value = json.loads(text, strict=False)  # An editor leaves tabs in a string as they are.
    except json.JSONDecodeError as error:
        return _parse_as_yaml(error, where)
    except RecursionError:
        _json_lines(text, where)  # This raises a ConfigError that names the line that nests too deep.
        raise
    except ValueError:
        raise ConfigError(f"{where} holds a number that is too large. Quote it, if it is text.") from None
    lines = _json_lines(text, where)
    return plain(value), lines


def _parse_as_yaml(error: json.JSONDecodeError, where: str) -> tuple[Any, dict[str, int]]:
    """Reads what YAML allows and JSON does not, such as # comments, single quotes and trailing commas."""
    rest = error.doc[error.pos :].partition("\n")[0]
    if rest.startswith(("//", "/*")):  # YAML would take it for part of a value.
        raise ConfigError(
            f"{where}:{error.lineno}: {show(rest)} is not JSON. Put a comment on a line of its own, after //."
        )
    return parse_yaml(error.doc, where)


@dataclasses.dataclass
class _Container:
    """A JSON object or array that is still open."""

    prefix: str
    is_object: bool
    items: int = 0  # In an object, keys and values both count.


def _json_lines(text: str, where: str) -> dict[str, int]:
    """Returns the line of each key of valid JSON, which json.loads does not tell. It checks the limits on the way."""
    lines: dict[str, int] = {}
    unclosed: list[_Container] = []
    key = ""
    line = 1
    position = 0
    values = 0
    for match in _JSON_TOKEN.finditer(text):
        token = match[0]
        line += text.count("\n", position, match.start())
        position = match.start()
        if token in ("}", "]"):
            unclosed.pop()
            continue
        values += 1
        refuse_past(Size(values=values, depth=len(unclosed) + 1), f"{where}:{line}")
        if unclosed:
            parent = unclosed[-1]
            if not parent.is_object:
                key = f"{parent.prefix}{parent.items}"
                lines[key] = line
            elif parent.items % 2 == 0:
                key = parent.prefix + json.loads(token, strict=False)
                if key in lines:
                    raise duplicate_key(f"{where}:{line}", key, lines[key])
                lines[key] = line
            parent.items += 1
        if token in ("{", "["):
            prefix = f"{key}." if unclosed else ""
            unclosed.append(_Container(prefix, is_object=token == "{"))
    return lines


def dump_yaml(value: Any) -> str:
    yaml = YAML(typ="safe", pure=True)
    yaml.Representer = _Representer
    yaml.width = 10 * MAX_BYTES  # Text that ruamel folds over lines can read back with other spaces.
    yaml.default_flow_style = False
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    text = io.StringIO()
    yaml.dump(value, text)
    return text.getvalue()


class Size(NamedTuple):
    """The size of a YAML node with its aliases written out. Keys count as values."""

    values: int = 1
    characters: int = 0
    depth: int = 0


def check_storable(config: Any) -> None:
    """Raises a ConfigError if the config would be too large to read back once it is stored.

    That can happen to layers that are each within the limits, and to a config from Python.
    """
    text = dump_yaml(config)
    if len(text.encode()) > MAX_BYTES:
        raise ConfigError(f"stored, the config would be larger than {MAX_BYTES:,} bytes. {SIZE_ADVICE}")
    check_limits(text, "the config as stored")


def check_limits(text: str, where: str) -> None:
    """Raises a ConfigError at the first line of a YAML text that passes a limit.

    A few lines of aliases can stand for billions of values. So this builds no values, and counts each alias as if it
    were written out.
    """
    anchors: dict[str | None, Size] = {}
    # This holds the anchor and the size so far of each collection that is still open, below an entry for the root.
    unclosed: list[tuple[str | None, Size]] = [(None, Size(values=0))]
    values = characters = 0
    for event in yaml_parser().parse(text):
        if isinstance(event, events.CollectionEndEvent):
            anchor, size = unclosed.pop()
        elif isinstance(event, events.NodeEvent):
            anchor = event.anchor
            size = Size(characters=len(getattr(event, "value", "")))
            if isinstance(event, events.AliasEvent):
                size = anchors.get(anchor, size)
                anchor = None  # An alias refers to an anchor, and defines none.
            values += size.values
            characters += size.characters
            total = Size(values, characters, depth=len(unclosed) + size.depth)
            refuse_past(total, f"{where}:{event.start_mark.line + 1}")
        else:
            continue

        if isinstance(event, events.CollectionStartEvent):
            unclosed.append((anchor, size))
            anchors[anchor] = Size(depth=MAX_DEPTH)  # An alias inside its own anchor would nest without end.
        else:
            anchors[anchor] = size
            parent_anchor, parent_size = unclosed[-1]
            unclosed[-1] = (parent_anchor, _with_child(parent_size, size))


def _with_child(parent: Size, child: Size) -> Size:
    return Size(
        values=parent.values + child.values,
        characters=parent.characters + child.characters,
        depth=max(parent.depth, child.depth + 1),
    )


def refuse_past(size: Size, where: str) -> None:
    """Raises a ConfigError if the size is past a limit."""
    if size.depth > MAX_DEPTH:
        raise ConfigError(f"{where}: a config may nest {MAX_DEPTH} levels deep, and this goes deeper. Flatten it.")
    if size.values > MAX_VALUES or size.characters > MAX_BYTES:
        raise ConfigError(
            f"{where}: with its aliases written out, a config may hold {MAX_VALUES:,} keys and values, "
            f"and {MAX_BYTES:,} characters. {SIZE_ADVICE}"
        )


def yaml_parser() -> YAML:
    yaml = YAML(typ="safe", pure=True)
    yaml.Reader = _Reader
    yaml.Scanner = _Scanner
    return yaml


class _Reader(Reader):
    """Reads a no-break space as a space, except inside quotes.

    Text that is pasted from a web page has no-break spaces where it was indented. Strict YAML would read them as part
    of a key, so a nested key would move to the top level.
    """

    is_quoted = False

    def peek(self, index: int = 0) -> str:
        """Returns the character by which the scanner finds the structure. Values are copied from the unchanged text."""
        character = super().peek(index)
        if self.is_quoted:
            return "?" if character in _OLD_LINE_BREAKS else character
        return " " if character == "\xa0" else character


class _Scanner(Scanner):
    """Tells the reader when it is inside quotes."""

    def scan_flow_scalar(self, style: str) -> Any:
        self.reader.is_quoted = True
        token = super().scan_flow_scalar(style)
        self.reader.is_quoted = False
        return token


class _Constructor(SafeConstructor):
    def construct_text(self, node: ScalarNode) -> str:
        """Returns the node's string with its surrogate pairs joined."""
        # JSON escapes a character beyond 16 bits as two surrogates, which ruamel leaves apart.
        text = self.construct_yaml_str(node)
        return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "surrogatepass")


_Constructor.add_constructor(_STRING_TAG, _Constructor.construct_text)
# In a config, text that looks like a date is a name, so it stays a string.
_Constructor.add_constructor("tag:yaml.org,2002:timestamp", _Constructor.construct_text)


class _Representer(SafeRepresenter):
    def represent_text(self, text: str) -> ScalarNode:
        # Only double quotes keep every character as it is, such as a line break or a no-break space.
        return self.represent_scalar(_STRING_TAG, text, style=None if text.isprintable() else '"')


_Representer.add_representer(str, _Representer.represent_text)
