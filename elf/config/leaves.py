"""The texts in a config, and the flags that set them."""

import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from elf.errors import ConfigError
from elf.redaction import is_redacted


def texts_in(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Yields each text in a nest of mappings and lists, with its dotted key."""
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, Mapping | list | tuple):
        for name, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from texts_in(item, f"{key}.{name}" if key else str(name))


def flag(key: str, text: str) -> str:
    return shlex.quote(f"--config.{key}={text}")


def check_not_redacted(value: Any, key: str) -> None:
    """Refuses to use an address of a stored config that has lost its password or signature."""
    for inner_key, text in texts_in(value, key):
        if is_redacted(text):
            raise ConfigError(
                f"a run stores no password or signature, so {text} cannot be opened. "
                f"Give the whole address again, with {flag(inner_key, 'ADDRESS')}."
            )
