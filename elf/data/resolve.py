"""Resolves a source string, which says where the data is and which of its rows to use, to its shards."""

import functools
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from elf.config.imports import find_function, keywords
from elf.data import leaks, preparing, shards
from elf.data.cache.blocks import RangeFile
from elf.data.cache.store import Identity
from elf.data.config import DataConfig
from elf.data.formats import arrow, images, lines, tar, tokens
from elf.data.shards import WHOLE, Bounds, Origin, Shard, ShardSet
from elf.data.source import Columns, Source, name_row
from elf.errors import ConfigError, suggest
from elf.redaction import redacted
from elf.storage import access, npz, paths, staging
from elf.storage.datafiles import DataFile, Place

_BOUND = r"\s*(-?\d{1,18}(?:\.\d{1,18})?\s*%|-?\d{1,18})?\s*"
_SLICE = re.compile(rf"(.+)\[{_BOUND}:{_BOUND}\]", re.ASCII | re.DOTALL)
_KINDS = (
    "A source is a .parquet, .jsonl, .txt, .tar, .bin, .npy or .npz file, a glob or a folder of them, "
    "a folder of images, a saved Hugging Face table, tfds:NAME@SPLIT, or python:module:function."
)


def from_python(data: Any, name: str, bounds: Bounds = WHOLE, origins: Sequence[Origin] = ()) -> ShardSet:
    source = lines.source_of(data)
    identity = None
    if (key := getattr(data, "cache_key", None)) is not None:
        text = preparing.as_text(key, "the source's")
        identity = Identity(f"{name} {type(data).__qualname__} {text}", len(source))
    shard = Shard(
        name, "python", lambda: source, identity, class_names=source.class_names, origins=origins, where=source.where
    )
    return ShardSet(name, identity.address if identity else name, [shard], bounds)


def resolve(
    text: str,
    config: DataConfig,
    classes: tuple[str, ...] | None = None,
    rgb_fields: Collection[str] = ("image",),
    *,
    is_new_training_data: bool = False,
) -> ShardSet:
    """Finds the data that a source string names.

    `classes` are the training data's, for a folder of images. Images in `rgb_fields` are turned into RGB bytes. With
    `is_new_training_data`, a folder is refused if it holds several splits, or if data in it would be left out.
    """
    if text.startswith("tfds:"):
        return ShardSet(text, text, [_tfds_shard(text, config)])
    where, bounds = _split_slice(text)
    if where.startswith("python:"):
        function = find_function(where.removeprefix("python:"))
        for name, parameter in keywords(function).items():
            if parameter.default is parameter.empty:
                raise ConfigError(f"{where} is called with no arguments, but it needs {name!r}. Give that a default.")
        return from_python(function(), text, bounds, [Origin(where)])
    place = Place(where)
    if not place.exists():
        files = _glob(where, place, strict=is_new_training_data)
    elif file := place.as_file():
        files = [file] if shards.kind_of(file.name) else []
    else:
        found = place.files_below()
        if is_new_training_data:
            _check_training_folder(where.rstrip("/"), found)
        if shard := _folder_shard(place, found, classes, rgb_fields):
            return ShardSet(redacted(text), place.address, [shard], bounds)
        files = shards.shards_among(where, found, strict=is_new_training_data)
    if not files:
        raise ConfigError(f"elf cannot read {where!r}. {_KINDS}")
    return ShardSet(redacted(text), place.address, _file_shards(files, config, rgb_fields), bounds)


def _split_slice(text: str) -> tuple[str, Bounds]:
    """Returns the string without its slice, and the slice's bounds. An existing file's name is never split."""
    match = _SLICE.fullmatch(text)
    if match and (text.startswith("python:") or "::" in match[1] or not Place(text).exists()):
        return match[1], (match[2], match[3])
    return text, WHOLE


def _glob(where: str, place: Place, *, strict: bool) -> list[DataFile]:
    found = shards.matching(where) if shards.is_glob(where) else {}
    if not found:
        what = "no file matches" if "*" in where or "{" in where else "there is no file or folder"
        raise ConfigError(f"{what} {where!r}. {_hint(place)}")
    if all(map(images.is_image, found)):
        raise ConfigError(f"{where!r} matches images. Give their folder, without a glob.")
    return shards.shards_among(where, found, strict=strict)


def _hint(place: Place) -> str:
    if place.address.endswith("]"):
        return "A slice is written as in [:90%] or [100:200]."
    suggestion = suggest(place.path.name, paths.neighbours(place.path)) if place.path else ""
    return suggestion if suggestion.startswith("Did") else _KINDS


def _tfds_shard(text: str, config: DataConfig) -> Shard:
    from elf.data.formats import tfds  # It is slow to import.

    split = tfds.find(text.removeprefix("tfds:"), config.tfds_root)
    identity = Identity(f"{config.tfds_root} {text}", split.identity())
    files = [Path(part.filename) for part in split.parts]
    origins = [Origin(str(part.filename), rows=tfds.rows_of(part)) for part in split.parts]
    watched = [] if split.copy else [file for path in files if (file := Place(str(path)).as_file())]
    return Shard(
        text,
        "tfds",
        split.read,
        identity,
        class_names=split.class_names,
        origins=origins,
        where="example {}".format,
        watched=watched,
    )


def _check_training_folder(where: str, found: Collection[str]) -> None:
    if _is_table(found):
        return
    if shards.is_image_folder(found):
        image_names = list(filter(images.is_image, found))
        leaks.refuse_split_folders(where, image_names)
        images.refuse_loose_images(where, image_names)
    else:
        leaks.refuse_split_files(where, list(filter(shards.is_shard, found)))


def _is_table(found: Collection[str]) -> bool:
    return "dataset_dict.json" in found or arrow.is_table(found)


def _folder_shard(
    place: Place, found: Mapping[str, DataFile], classes: tuple[str, ...] | None, rgb_fields: Collection[str]
) -> Shard | None:
    """Returns the saved table or the images in a folder, or None if it holds neither."""
    is_table = _is_table(found)
    if not (is_table or shards.is_image_folder(found)):
        return None

    def local_folder() -> Path:
        """A remote folder is downloaded only when its rows are read, which the cache may make needless."""
        return place.path or staging.Copy(place.address, found).fetch()

    stamps = sorted((name, *file.stamp) for name, file in found.items())
    if is_table:
        return Shard(
            place.address,
            "table",
            lambda: arrow.read_table(local_folder(), rgb_fields),
            Identity(place.address, stamps, rgb_fields),
            class_names=arrow.table_class_names(found),
            # The first file stands for the whole table, since a slice counts across all of them.
            origins=[_origin(found[name]) for name in sorted(found) if name.endswith(".arrow")][:1],
            where=functools.partial(name_row, place.address),
            watched=[file for name, file in found.items() if file.is_local and name.endswith(".arrow")],
        )
    folder = images.arrange(place, found.keys(), classes)
    identity = Identity(place.address, [stamp for stamp in stamps if images.is_image(stamp[0])], folder.classes)
    return Shard(
        place.address,
        "images",
        lambda: folder.read(local_folder()),
        identity,
        class_names=folder.class_names,
        origins=[_origin(found[name]) for name, _ in folder.files],
        where=functools.partial(folder.where, str(place)),
        watched=[found[name] for name, _ in folder.files] if place.path else [],
    )


def _origin(file: DataFile) -> Origin:
    return Origin(file.address, file.stamp if file.is_local else file.size)  # A store's listing may lack the version.


def _file_shards(files: Sequence[DataFile], config: DataConfig, rgb_fields: Collection[str]) -> list[Shard]:
    """Returns files of one format. Only the first is opened, and only if it is Parquet."""
    kind = shards.kind_of(files[0].name)
    assert kind
    first = arrow.Parquet(files[0]) if kind == "parquet" else None
    image_features = first.image_features if first is not None else {}
    class_names = first.class_names if first is not None else {}
    limit = config.max_cache_bytes

    def shard(file: DataFile) -> Shard:
        identity = Identity(file.address, file.stamp, rgb_fields if kind == "tar" or image_features else None)
        where: Any = functools.partial(name_row, file.address)
        reader: Any
        with_index: Any = None
        match kind:
            case "jsonl" | "txt":
                reader = functools.partial(lines.JsonLines if kind == "jsonl" else lines.TextFile, file)
                where = None
            case "npz":
                reader = functools.partial(_read_npz, file)
                if file.is_local:
                    identity = Identity(file.address, npz.identity(Path(file.address)))
            case "tokens":
                reader = functools.partial(tokens.TokenFile, RangeFile(file, limit))
            case "tar":
                reader = functools.partial(tar.index, file)
                with_index = functools.partial(tar.Tar, RangeFile(file, limit), rgb_fields)
            case "parquet" if image_features:
                reader = functools.partial(arrow.ImageIndex, file)
                with_index = functools.partial(arrow.WithImages, RangeFile(file, limit), image_features, rgb_fields)
            case _:
                reader = functools.partial(arrow.Parquet, file)
        return Shard(
            str(file),
            kind,
            reader,
            identity,
            class_names=class_names,
            origins=[_origin(file)] if file.size else [],
            size=file.size,
            is_remote=not file.is_local,
            with_index=with_index,
            where=where,
            watched=[file] if file.is_local and kind in ("npz", "tar") else [],
        )

    return list(map(shard, files))


def _read_npz(file: DataFile) -> Source:
    path = Path(file.address) if file.is_local else staging.Copy(file.address, {"": file}).fetch()
    return Columns(access.retrying(path, lambda: npz.read(path)), where=functools.partial(name_row, file.address))
