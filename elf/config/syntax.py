"""Parses YAML and JSON into plain values, and writes plain values as YAML.

The parsers also return the line of each key, for messages, and enforce the limits on a config's size.
"""

import contextlib
import io
import json
import numbers
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.reader import Reader
from ruamel.yaml.representer import SafeRepresenter
from ruamel.yaml.scanner import Scanner

from elf.config.schema import show
from elf.errors import ConfigError, first_line, under

MAX_BYTES = 1_000_000
_MAX_VALUES = 50_000
MAX_DEPTH = 32
_SIZE_ADVICE = "Put a large table in a file of its own, and give the task its path."

_STRING_TAG = "tag:yaml.org,2002:str"
_OLD_LINE_BREAKS = "\x85\u2028\u2029"  # Since YAML 1.2 they are plain characters, but ruamel still folds them.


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
    with _explaining_errors(text, where):
        yaml = _parser()
        root = yaml.compose(text)
        if root is None:
            return None, {}
        lines = _key_lines(root, where)  # This checks the limits, before any value is built.
        return plain(yaml.constructor.construct_document(root)), lines


def parse_json(text: str, where: str) -> tuple[Any, dict[str, int]]:
    """Returns the value of a .json file's text, and the line of each dotted key."""
    # A JSON string cannot span lines, so a line that starts with // is never part of a value.
    text = "\n".join("" if line.lstrip().startswith("//") else line for line in text.split("\n"))
    try:
        value = json.loads(text, strict=False)  # An editor leaves tabs in a string as they are.
    except json.JSONDecodeError as error:
        rest = text[error.pos :].partition("\n")[0]
        if rest.startswith(("//", "/*")):  # YAML would take it for part of a value.
            raise ConfigError(
                f"{where}:{error.lineno}: {show(rest)} is not JSON. Put a comment on a line of its own, after //."
            ) from None
        return parse_yaml(text, where)  # It allows # comments, single quotes and trailing commas.
    except RecursionError:
        return parse_yaml(text, where)  # It names the line that nests too deep.
    except ValueError:
        raise ConfigError(f"{where} holds a number that is too large. Quote it, if it is text.") from None
    # YAML's parser knows the lines, and checks the limits. It takes no tab, control character or break before a colon.
    as_yaml = Reader.NON_PRINTABLE.sub(lambda match: f"?{ord(match[0])}", text.replace("\t", " "))
    _, lines = parse_yaml(re.sub(r'"(\s+):', r'":\1', as_yaml), where)
    return plain(value), lines


def dump_yaml(value: Any) -> str:
    yaml = YAML(typ="safe", pure=True)
    yaml.Representer = _Representer
    yaml.width = 10 * MAX_BYTES  # Text that ruamel folds over lines can read back with other spaces.
    yaml.default_flow_style = False
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    text = io.StringIO()
    yaml.dump(value, text)
    return text.getvalue()


def check_storable(config: Any) -> None:
    """Raises a ConfigError if the config could not be read back once it is stored.

    That can happen to layers that are each within the limits, and to a config from Python.
    """
    text = dump_yaml(config)
    if len(text.encode()) > MAX_BYTES:
        raise ConfigError(f"stored, the config would be larger than {MAX_BYTES:,} bytes. {_SIZE_ADVICE}")
    parse_yaml(text, "the config as stored")


def _key_lines(root: Node, where: str) -> dict[str, int]:
    """Returns the line of each dotted key. A duplicate key is an error, and so is passing a limit.

    A few lines of aliases can stand for billions of values. The walk follows each alias, and so stops at the limit.
    """
    lines: dict[str, int] = {}
    values = characters = last_line = 0

    def visit(node: Node, prefix: str, depth: int) -> None:
        nonlocal values, characters, last_line
        values += 1
        characters += len(node.value) if isinstance(node, ScalarNode) else 0
        last_line = max(last_line, _line(node))  # An alias has the earlier line of its anchor.
        if depth > MAX_DEPTH:
            raise _too_deep(f"{where}:{last_line}")
        if values > _MAX_VALUES or characters > MAX_BYTES:
            raise ConfigError(
                f"{where}:{last_line}: with its aliases written out, a config may hold {_MAX_VALUES:,} keys and "
                f"values, and {MAX_BYTES:,} characters. {_SIZE_ADVICE}"
            )
        if isinstance(node, SequenceNode):
            for index, item in enumerate(node.value):
                lines[f"{prefix}{index}"] = _line(item)
                visit(item, f"{prefix}{index}.", depth + 1)
        elif isinstance(node, MappingNode):
            seen = set()
            for name, item in node.value:
                visit(name, prefix, depth + 1)
                key = f"{prefix}{name.value}"
                if key in seen:
                    problem = f"duplicate key, also on line {lines[key]}. Keep one."
                    raise ConfigError(f"{where}:{_line(name)}: {key}: {problem}")
                seen.add(key)
                lines[key] = _line(name)
                visit(item, f"{key}.", depth + 1)

    visit(root, "", 1)
    return lines


def _line(node: Node) -> int:
    return int(node.start_mark.line) + 1


def _too_deep(where: str) -> ConfigError:
    return ConfigError(f"{where}: a config may nest {MAX_DEPTH} levels deep, and this goes deeper. Flatten it.")


@contextlib.contextmanager
def _explaining_errors(text: str, where: str) -> Iterator[None]:
    try:
        yield
    except MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        if isinstance(error, MaxDepthExceededError):
            raise _too_deep(f"{where}:{line}") from None
        source_lines = text.split("\n")
        source = source_lines[line - 1] if line <= len(source_lines) else ""
        raise ConfigError(f"{where}:{line}: {error.problem}, in {show(source.strip())}. {_advice(source)}") from None
    except ConfigError:
        raise
    except (YAMLError, ValueError, TypeError, LookupError, AssertionError, OverflowError) as error:
        raise ConfigError(f"{where} is not valid YAML: {first_line(error)}.") from None


def _advice(line: str) -> str:
    if line.startswith("```"):
        return "Delete the lines of Markdown around the config."
    if "\t" in line:
        return "Indent with spaces, not tabs."
    return "Check the indentation, commas and brackets, and quote any text with :, *, % or #."


def _parser() -> YAML:
    yaml = YAML(typ="safe", pure=True)
    yaml.Reader = _Reader
    yaml.Scanner = _Scanner
    yaml.Constructor = _Constructor
    yaml.max_depth = MAX_DEPTH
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
