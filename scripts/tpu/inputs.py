"""Checks that the local files which a run names will be on the workers, before a TPU is paid for.

The launcher has no YAML library. It reads only plain `key: value` pairs, which look alike in YAML, JSON and Python.
"""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from scripts.tpu.console import Refusal
from scripts.tpu.options import Options, is_on_own_disk

_PRESETS = Path(__file__).resolve().parents[2] / "configs"
_TOKEN = re.compile(
    r"""
      (?: ^ | (?<=\s) ) \# .*
    | ["']? (?P<key> [\w.-]+ ) (?: ["']: | :(?=\s) ) [ \t]*
      (?: (?P<quote> ["'] ) (?P<quoted> .*? ) (?P=quote)
        | (?P<plain> [^\s"'\[{\#&*|>!] (?: [^\s,{}] | \{\S*?\} | [ ](?![\s\#}]) )* ) )?
    | (?P<open> [\[{] ) | (?P<close> [\]}] ) | ^ [ ]* (?P<item> - ) (?=\s)
    """,
    re.VERBOSE | re.MULTILINE,
)
_SOURCE_KEY = re.compile(r"data\.(train|train\.source|eval|eval\..+)")
_MODEL_KEYS = ("data.tfds_dir", "init.from", "task.pretrained", "task.tokenizer", "task.encoder", "task.scorer")
_NOT_A_PATH = re.compile(r"\w+:|(null|None|~)$")  # It is an address, tfds:NAME, python:CODE or nothing.
_SLICE = re.compile(r"\[[^\[\]]*:[^\[\]]*\]$")

Pairs = list[tuple[str, str]]
"""Dotted keys with their values. The items of a list share its key."""


def check(options: Options, shipped: Collection[str]) -> None:
    """Refuses a config that names a local file which the workers would lack. `shipped` has the project's files."""
    pairs = _read(options.flag("config"), "--config", ())
    for name, text in options.train_flags:
        if name.startswith("config."):
            key = name.removeprefix("config.")
            is_item = re.search(r"\.\d+\b", key)
            key = re.sub(r"\.\d+\b", "", key)
            given = list(_pairs(f"{key}: {text}\n")) if is_item or text.startswith(("{", "[")) else [(key, text)]
            pairs = [pair for pair in pairs if not f"{pair[0]}.".startswith(f"{key}.")] + given
    for key, source in pairs:
        text = source if os.path.exists(source) else _SLICE.sub("", source)
        if not _NOT_A_PATH.match(text) and not options.is_on_workers(text):
            _check_path(key, text, shipped, options)


def _read(name: str, key: str, seen: tuple[str, ...]) -> Pairs:
    """Returns a config's pairs over those that it extends, and one for the file itself, unless that is a preset."""
    path = os.path.expanduser(name)
    preset = _PRESETS / f"{os.path.basename(name)}.yaml"
    if not os.path.isfile(path) and preset.is_file():
        return [pair for pair in _read(str(preset), key, seen) if not pair[1].startswith(str(_PRESETS))]
    if not os.path.isfile(path) or os.path.realpath(path) in seen:
        return [(key, name)] if os.path.splitext(name)[1] else []
    text = Path(path).read_text("utf-8", "replace")
    own = list(_pairs(text, only_quoted=path.endswith(".py")))
    parent = dict(own).get("extends")
    inherited = []
    if parent:
        parent = os.path.join(os.path.dirname(path), os.path.expanduser(parent))
        inherited = _read(parent, f"`extends` in {name}", (*seen, os.path.realpath(path)))
    kept = [pair for pair in inherited if not any(_overlap(pair[0], other) for other, _ in own)]
    return [(key, name), *kept, *own]


def _overlap(key: str, other: str) -> bool:
    return f"{key}.".startswith(f"{other}.") or other.startswith(f"{key}.")


def _pairs(text: str, *, only_quoted: bool = False) -> Iterator[tuple[str, str]]:
    open_keys: list[tuple[int, int, str]] = []  # Each has its depth in brackets and, outside them, its column.
    depth = 0
    for token in _TOKEN.finditer(text):
        if token["open"]:
            depth += 1
        elif token["close"]:
            depth = max(depth - 1, 0)
            open_keys = [entry for entry in open_keys if entry[0] <= depth]
        elif token["item"] and not depth:
            open_keys = [entry for entry in open_keys if entry[1] <= len(token[0])]
        elif token["key"] and (depth or not only_quoted):
            column = 0 if depth else token.start() - text.rfind("\n", 0, token.start())
            open_keys = [entry for entry in open_keys if entry[:2] < (depth, column)]
            open_keys.append((depth, column, token["key"]))
            if value := token["quoted"] or (not only_quoted and token["plain"]):
                yield ".".join(entry[2] for entry in open_keys), value


def _check_path(key: str, text: str, shipped: Collection[str], options: Options) -> None:
    is_required = bool(_SOURCE_KEY.fullmatch(key)) or key.startswith(("--config", "`extends`"))
    looks_like_path = key.startswith("task.") and re.search(r"\w[./]|[./]\w", text)
    if not (is_required or key in _MODEL_KEYS or looks_like_path):
        return
    path = os.path.expanduser(text)
    found = [path] if os.path.exists(path) else glob.glob(re.sub(r"\{.*?\}", "*", path), recursive=True)
    if os.path.isabs(path):
        is_missing = bool(found or is_required) and is_on_own_disk(path)
        missing = text if is_missing else None
    elif found:
        missing = next((file for match in found for file in _files(match) if not _goes(file, shipped, options)), None)
    else:
        missing = text if is_required else None
    if missing:
        raise Refusal(
            f"{key} is {text}, and the workers would not have {missing}. They get the current directory, without what "
            "git ignores, and without untracked runs, keys and hidden files. Put it in a bucket, or there and in git. "
            f"If they get it in another way, add --on_workers={text}."
        )


def _files(path: str) -> Iterator[str]:
    if not os.path.isdir(path):
        yield path
    for folder, folders, names in os.walk(path, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(".")]
        yield from (os.path.join(folder, name) for name in names if not name.startswith("."))


def _goes(file: str, shipped: Collection[str], options: Options) -> bool:
    """A link goes as a link, so what it leads to must be there too."""
    real = os.path.realpath(file)
    is_link_shipped = any(os.path.normpath(path) in shipped for path in (Path(file), *Path(file).parents))
    is_shared = options.is_on_workers(real) or (os.path.relpath(real).startswith("..") and not is_on_own_disk(real))
    return is_link_shipped and (os.path.relpath(real) in shipped or is_shared)
