"""What commands write: a new file, or a replacement of their own earlier one, and never anything that a run reads."""

import contextlib
import glob
import json
import os
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

from wcmatch import glob as wcglob

from elf.config.schema import texts_in
from elf.errors import ConfigError
from elf.redaction import redacted
from elf.rundir import records, upgrade
from elf.rundir.directory import RunDir
from elf.storage import access, files, paths

_SOURCE_KEY = re.compile(r"data|data\.train|data\.train\.\d+\.source|data\.eval(\..+)?")
_FOLDER_KEYS = ("data.tfds_dir", "init.from", "task.pretrained", "task.tokenizer", "task.encoder", "task.scorer")
_SLICE = re.compile(r"\[[^\[\]]*:[^\[\]]*\]$")
_MAGIC = re.compile(r"[*?\[{]")
_LARGEST_JSON = 2**28
_UNRECOGNISED = (PermissionError, ValueError, KeyError, TypeError, AttributeError, RecursionError, zipfile.BadZipFile)


class Kind(NamedTuple):
    name: str
    """What a message calls it, as in `a report`."""
    recognises: Callable[[IO[bytes]], bool]
    """Says whether an open file is such an output. It may raise on any other."""


def json_kind(name: str, keys: Iterable[str]) -> Kind:
    """Returns the kind of the JSON files that have these keys, among others."""
    return Kind(name, lambda file: json.loads(file.read(_LARGEST_JSON)).keys() >= set(keys))


def check(out: Path, kind: Kind | None, runs: list[RunDir], configs: Iterable[Mapping[str, Any]] = ()) -> None:
    """Refuses to write over, or into, anything of these runs and anything that they or these configs read.

    It also refuses to replace a file of another kind. For a folder, `kind` is None, and its writer checks that.
    """
    configs = list(configs)
    for run in runs:
        _check_not_in_run(out, run)
        if files.exists(run.config_file):  # A checkpoint alone can be exported, and a plan's run need not exist yet.
            stored = run.read_config().values
            starts = upgrade.history(list(records.read(run.history_file)), stored)
            configs += [stored, *(start["config"] for start in starts)]
    for key, text in dict.fromkeys(item for config in configs for item in texts_in(config)):
        _check_not_read(out, key, text, runs)
    if kind and not _may_replace(out, kind):
        raise ConfigError(f"cannot write {out}: it exists and is not {kind.name}. Write somewhere else, or remove it.")


@contextlib.contextmanager
def writing(out: Path) -> Iterator[Path]:
    """Yields a local file to write. It replaces `out` only once the block has succeeded."""
    try:
        with files.atomic_write(out) as unfinished:
            yield unfinished
    except OSError as error:
        raise ConfigError(f"cannot write {out}: {error.strerror or error}.") from None


def write_json(out: Path, content: Any) -> None:
    """JSON has no NaN or infinity, so such a value becomes null."""
    strict = json.loads(json.dumps(redacted(content)), parse_constant=lambda _: None)
    with writing(out) as unfinished:
        unfinished.write_text(json.dumps(strict, indent=2) + "\n")


def _check_not_in_run(out: Path, run: RunDir) -> None:
    """Other names in a run's directory are free, and so is its report's."""
    folders = (run.checkpoints.path, run.snapshots.path, run.frozen.path)
    for entry in (*folders, *vars(run).values()):
        is_own = isinstance(entry, os.PathLike) and entry not in (run.path, run.report_file)
        if is_own and _is_inside(out, entry):
            raise ConfigError(f"cannot write {out}: {entry} belongs to the run. Write somewhere else.")


def _check_not_read(out: Path, key: str, text: str, runs: list[RunDir]) -> None:
    """Refuses an output that this value of a config names. Any option of a task may be a path."""
    is_read_whole = key in _FOLDER_KEYS or bool(_SOURCE_KEY.fullmatch(key))
    if not (is_read_whole or (key.startswith("task.") and key != "task.name")):
        return
    for path in _places(text, out, runs, may_be_new=is_read_whole):
        if key == "init.from" and _is_inside(out, path) and files.exists(RunDir(path).history_file):
            _check_not_in_run(out, RunDir(path))
        elif (_is_inside(path, out) and files.exists(path)) or (is_read_whole and _takes_in(path, out)):
            raise ConfigError(f"cannot write {out}: `{key}` reads it, as {text}. Write somewhere else.")


def _places(text: str, out: Path, runs: list[RunDir], *, may_be_new: bool) -> Iterator[Path]:
    """Yields the paths or globs that a config's text may mean.

    A run does not say from which folder it was started. So a relative path is also tried from the folders above the
    run. If there is nothing at it here, it is tried from those above the output too.
    """
    for spelling in {text.strip(), _SLICE.sub("", text.strip())}:
        name = spelling.rpartition("::")[2].removeprefix("file://")  # An archive is the last part of its address.
        try:
            here = paths.parse(name)
        except ConfigError:
            continue
        is_absolute = "://" in name or name.startswith(("/", "~"))
        is_here = "://" in name or _exists(here)
        if is_here or may_be_new:
            yield here
        if not is_absolute:
            below = [run.path for run in runs] + ([] if is_here else [out])
            above = {folder for path in below if paths.nearest_existing(path) for folder in path.parents}
            yield from filter(_exists, (folder / name for folder in above))


def _exists(path: Path) -> bool:
    return os.path.exists(path) or bool(glob.has_magic(str(path)) and next(glob.iglob(str(path)), None))


def _takes_in(source: Path, out: Path) -> bool:
    """Returns whether a file, a folder or a glob has `out` in it, or would have once that is written."""
    root = next(path for path in (source, *source.parents) if os.path.exists(path) or not _MAGIC.search(str(path)))
    pattern = "/".join(source.parts[len(root.parts) :]) or "**"
    flags = wcglob.GLOBSTAR | wcglob.BRACE | wcglob.CASE
    names = _names_below(root, out)
    for link in _links_in(root):  # A data set is often a folder of links, and so is a model in the hub's cache.
        names += [f"{link.name}/{name}".rstrip("/") for name in _names_below(link, out)]
    return any(not name or wcglob.globmatch(name, pattern, flags=flags, limit=0) for name in names)


def _links_in(folder: Path) -> list[Path]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        return [folder / entry.name for entry in entries if entry.is_symlink()]
    return []


def _is_inside(path: Path, folder: Path) -> bool:
    """Returns whether the path is the folder, or lies below it."""
    return bool(_names_below(folder, path))


def _names_below(folder: Path, path: Path) -> list[str]:
    """Returns the path's names relative to a folder, as a link and as what that leads to. The folder's own is empty."""
    start = f"{paths.follow_links(folder)}/".replace("//", "/")
    spellings = (paths.follow_links(path), paths.follow_links(path.parent) / path.name)
    texts = (f"{spelling}/".replace("//", "/") for spelling in spellings)
    return [text.removeprefix(start).rstrip("/") for text in texts if text.startswith(start)]


def _may_replace(out: Path, kind: Kind) -> bool:
    """An empty file holds nothing to lose, and `mktemp` makes one."""
    if not files.exists(out):
        return True
    with access.accessing(out):
        if out.is_dir() or (os.path.exists(out) and not os.path.isfile(out)):
            return False
        with contextlib.suppress(*_UNRECOGNISED), out.open("rb") as file:
            is_empty = not file.read(1)
            file.seek(0)
            return is_empty or kind.recognises(file)
    return False
