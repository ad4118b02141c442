"""Takes passwords and signatures out of addresses, before these are stored, shown or sent."""

import re
from collections.abc import Mapping
from typing import Any

_REDACTED = "<redacted>"
# The user's name goes too, since some services take their token as the name. A password may hold `/` and `@`.
_LOGIN = re.compile(
    r"""
      (?<=://) [^\s/:\[]* : (?! : | \d*[/\s] ) [^\s@]{0,4096} @ (?: [^\s/@]* @ )*  # name:password@, but not host:port/
    | (?: (?<=http://) | (?<=https://) ) [^\s/@?]+ @                              # token@
    """,
    re.VERBOSE | re.IGNORECASE,
)
# A query ends before a slice, a line's number, or the punctuation of a sentence.
_QUERY = re.compile(r"""(://[^\s?]{1,4096}\?)([^\s"<>\[\\]+?)(?=(?::\d+)?[.,:;)']*(?:[\s"<>\[\\]|$))""")
_SECRET_PARAMETER = re.compile(
    r"""
      (?: ^ | [&;] ) [^&;=]{0,40}
      (?: sig | token | key | secret | pass | pwd | cred | auth | hmac | jwt | x-amz | x-goog ) [^&;=]{0,40} =
    | (?: ^ | [&;] ) code =
    | = (?= [a-z_-]* \d ) [\w%+-]{20}  # A long random value, under any name.
    """,
    re.VERBOSE | re.IGNORECASE,
)


def redacted(value: Any) -> Any:
    """Returns a text, or a nest of mappings and lists, without the secrets of any address in it.

    A signed query goes as a whole, so an address gives the same text once its signature has been renewed.
    """
    if isinstance(value, Mapping):
        return {key: redacted(item) for key, item in value.items()}
    if isinstance(value, list):
        return [redacted(item) for item in value]
    if type(value) is tuple:
        return tuple(map(redacted, value))
    if not isinstance(value, str) or "://" not in value:
        return value
    return _QUERY.sub(_without_signature, _LOGIN.sub(f"{_REDACTED}@", value))


def is_redacted(text: str) -> bool:
    """Returns whether the text has an address that has lost its secret, and so cannot be opened."""
    return f"://{_REDACTED}@" in text or f"?{_REDACTED}" in text


def _without_signature(match: re.Match[str]) -> str:
    start, query = match.groups()
    return start + _REDACTED if _SECRET_PARAMETER.search(query) else match[0]
