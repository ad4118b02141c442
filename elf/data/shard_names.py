"""Decides by their names which files are a source's shards: those that a glob matches, or those in a folder."""

import collections
import re
import unicodedata
from collections.abc import Collection, Mapping

import bracex
from wcmatch import glob

from elf.data.formats import images
from elf.errors import ConfigError, listing, warn
from elf.storage.datafiles import DataFile, Place
from elf.storage.unpacking import CODECS

_KINDS = {
    ".jsonl": "jsonl",
    ".txt": "txt",
    ".parquet": "parquet",
    ".tar": "tar",
    ".bin": "tokens",
    ".npy": "tokens",
    ".npz": "npz",
}
_COMPRESSED_KINDS = {".jsonl": "jsonl", ".json": "jsonl", ".txt": "txt"}  # C4 and Dolma name JSON lines .json.gz.
_SUFFIXES = re.compile(rf"(.*?)(\.\w+)?({'|'.join(map(re.escape, CODECS))})?", re.DOTALL)
_STRAY = re.compile(r"(.*/)?(_.*|.*\.(crc|md|json|ya?ml)|(readme|licen[cs]e|notice)(\.txt|\.rst)?)", re.IGNORECASE)
_PACKED_ENDING = re.compile(r"\.(7z|br|bz2|gz|lz4|xz|zip|zstd?)$", re.IGNORECASE)
_MAGIC = re.compile(r"[*?\[{]")
_MOST_ALTERNATIVES = 10**6


def kind_of(name: str) -> str | None:
    """Returns the format of a file with this name, or None if elf does not read it."""
    _, suffix, codec = _parts(name)
    return (_COMPRESSED_KINDS if codec else _KINDS).get(suffix)


def is_shard(name: str) -> bool:
    return bool(kind_of(name)) and not _is_stray(name)


def is_glob(text: str) -> bool:
    return bool(_MAGIC.search(text))


def matching(text: str) -> dict[str, DataFile]:
    """Returns the files that a glob matches, by their relative names. Folders that exist are taken literally."""
    first, separator, rest = text.partition("::")  # Only the first part of a chain of addresses is a pattern.
    parts = first.split("/")

    def place(count: int) -> Place:
        folder = "/".join(parts[:count]) + "/" if count else "."
        return Place(folder + separator + rest)

    count = next((number for number, part in enumerate(parts) if is_glob(part)), len(parts) - 1)
    while count < len(parts) - 1 and place(count + 1).exists():
        count += 1
    pattern = "/".join(parts[count:])
    if not place(count).exists():
        return {}
    found = place(count).files_below(None if "**" in pattern else pattern.count("/") + 1)
    try:
        alternatives = bracex.expand(pattern, limit=_MOST_ALTERNATIVES)
    except bracex.ExpansionLimitException:
        raise ConfigError(f"the braces in {text!r} make over {_MOST_ALTERNATIVES:,} names. Use * instead.") from None
    named = [name for name in alternatives if not is_glob(name)]
    missing = [name for name in named if name not in found]
    if missing and len(missing) < len(named):
        raise ConfigError(f"{text!r} names files that are not there: {listing(missing)}. Add them, or narrow it.")
    patterns = [name for name in alternatives if is_glob(name)]
    matched = glob.globfilter(list(found), patterns, flags=glob.GLOBSTAR | glob.CASE, limit=0) if patterns else []
    return {name: found[name] for name in (*named, *matched) if name in found}


def is_image_folder(names: Collection[str]) -> bool:
    """Returns whether a folder with these files holds images, rather than shards.

    Captions, arrays and a table of metadata may lie beside images, and a figure may lie beside shards.
    """
    image_names = [name for name in names if images.is_image(name)]
    classes = {name.partition("/")[0] for name in image_names if "/" in name}
    beside = [name for name in names if name.partition("/")[0] not in classes and not name.startswith("metadata.")]
    kinds = [kind_of(name) for name in beside if not _is_stray(name)]
    if not classes and kinds.count("txt") > len(image_names):
        return False
    shards = [kind for kind in kinds if kind not in (None, "txt", "npz")]
    return len(classes) > 1 or len(image_names) > len(shards)


def shards_among(source: str, files: Mapping[str, DataFile], *, strict: bool) -> list[DataFile]:
    """Returns the shards in the order of their names. It warns of other files, unless they are the usual strays.

    With `strict`, a shard that would be left out because it is packed is an error.
    """
    by_kind = collections.defaultdict(list)
    for name in sorted(files, key=lambda name: unicodedata.normalize("NFC", name)):
        if not _is_stray(name):
            by_kind[kind_of(name)].append(name)
    others = by_kind.pop(None, [])
    if len(by_kind) > 1:
        others += by_kind.pop("txt", [])
    if len(by_kind) > 1:
        firsts = [names[0] for names in by_kind.values()]
        suffix = "".join(_parts(firsts[0])[1:])
        raise ConfigError(
            f"{source} has files of several formats, such as {listing(firsts)}. "
            f"Choose one with a glob, as in *{suffix}."
        )
    if not by_kind:
        return []
    (names,) = by_kind.values()
    if strict:
        _refuse_packed_shards(source, names, others)
    if others:
        warn(f"{source}: left out files that are not shards like {names[0]}: {listing(others)}.")
    _refuse_duplicates(source, names)
    return [files[name] for name in names]


def _is_stray(name: str) -> bool:
    return bool(_STRAY.fullmatch(name))


def _parts(name: str) -> tuple[str, str, str]:
    """Returns the stem, the suffix of the format and that of any compression."""
    match = _SUFFIXES.fullmatch(name.lower())
    assert match
    return name[: match.end(1)], match[2] or "", match[3] or ""


def _refuse_duplicates(source: str, names: list[str]) -> None:
    """Raises if a shard is there both plain and compressed. zstd keeps the file that it has compressed."""
    seen: dict[tuple[str, str], str] = {}
    for name in names:
        other = seen.setdefault(_parts(name)[:2], name)
        if other != name:
            raise ConfigError(f"{source} has both {other} and {name}, so their rows would count twice. Use a glob.")


def _refuse_packed_shards(source: str, names: list[str], others: list[str]) -> None:
    shards = {_parts(name)[:2] for name in names}
    suffixes = {suffix for _, suffix in shards}
    for other in others:
        stem, suffix, _ = _parts(_PACKED_ENDING.sub("", other))
        if suffix in suffixes and (stem, suffix) not in shards:
            raise ConfigError(
                f"{source} has {other}, which elf cannot read, so its rows would be missing. Unpack it, "
                f"or leave it out with a glob, as in *{''.join(_parts(names[0])[1:])}."
            )
