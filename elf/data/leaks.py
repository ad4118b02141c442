"""Finds test data among the training data: rows that two sources share, and folders that hold several splits."""

import collections
import dataclasses
import itertools
import os
import posixpath
import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from elf.data.dataset import WHOLE, Bounds, Dataset, Origin, Shard, slice_range
from elf.errors import ConfigError, listing

_TRAINING_WORDS = {"train", "training"}
_HELD_OUT_WORDS = {"test", "testing", "val", "valid", "validation", "dev", "eval"}
_SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(sorted(_TRAINING_WORDS | _HELD_OUT_WORDS))})(?=set|data|[^a-z]|$)")
_ANY_LENGTH = 10**18


class _Use(NamedTuple):
    origin: Origin
    shard: Shard
    bounds: Bounds


def refuse_shared_rows(trained: Dataset, evaluated: Dataset) -> None:
    if shared := _shared_rows(trained.shards, evaluated.shards):
        raise ConfigError(
            f"{evaluated.name} is trained on: it shares {shared} with the training source {trained.name}. "
            "Keep the two apart, with a narrower glob or with slices such as [:90%] and [90%:]. To score "
            "training data, give the set a name that starts with train, as in data.eval: {train: SOURCE}."
        )


def _shared_rows(first: Sequence[Shard], second: Sequence[Shard]) -> str | None:
    """Returns words that name some rows which two sources share, or None."""
    by_stamp = collections.defaultdict(list)
    for use in _uses(second):
        by_stamp[use.origin.stamp].append(use)
    # A folder may have a million images, so the disk is asked only about those that could be the same file.
    candidates = [use for use in _uses(first) if use.origin.stamp in by_stamp]
    by_file = collections.defaultdict(list)
    for stamp in {use.origin.stamp for use in candidates}:
        for use in by_stamp[stamp]:
            by_file[_file_key(use.origin.address)].append(use)
    for use in candidates:
        for other in by_file.get(_file_key(use.origin.address), ()):
            if shared := _shared(use, other):
                return shared
    return None


def refuse_split_files(folder: str, names: Collection[str]) -> None:
    """Refuses a folder of shards whose names tell of both a training split and a held-out one."""
    words = {name: set(_SPLIT_WORD.findall(name.lower())) for name in sorted(names)}
    training = [name for name, found in words.items() if found & _TRAINING_WORDS]
    held_out = [name for name, found in words.items() if found and not found & _TRAINING_WORDS]
    if training and held_out:
        raise ConfigError(
            f"{folder} holds several splits, so {listing(held_out, 3)} would be trained on beside {training[0]}. "
            f"Name the training files, with a glob if there are several. To train on all, write {folder}/**."
        )


def refuse_split_folders(root: str, image_names: Collection[str]) -> None:
    """Refuses a folder of images that holds splits, such as train/ and test/, where it should hold classes.

    A class may well be called `train` or `test tube`. So two folders count only if that word is all they differ in.
    """
    innermost = {posixpath.dirname(name) for name in image_names} - {""}
    folders = {folder for path in innermost for folder in itertools.accumulate(path.split("/"), posixpath.join)}
    alike = collections.defaultdict(list)
    for folder in sorted(folders):
        alike[_SPLIT_WORD.sub("*", folder.lower())].append(folder)
    classes = sorted(folder for folder in folders if "/" not in folder)
    groups = [group for group in alike.values() if len(group) > 1]
    if classes and all(_SPLIT_WORD.fullmatch(name.lower()) for name in classes):
        groups.append(classes)
    if groups:
        splits = groups[0]
        training = next((name for name in splits if "train" in name.lower()), splits[0])
        raise ConfigError(
            f"{root} holds splits ({listing(splits)}), which would be read as classes or trained on together. "
            f"Name the folder of one split, such as {root}/{training}. If these are classes, rename their folders."
        )


def _uses(shards: Sequence[Shard]) -> Iterator[_Use]:
    for shard in shards:
        if shard.kind == "images":  # Each row is a file, so the slice chooses among the files.
            for row in slice_range(shard.bounds, "row", len(shard.origins)):
                yield _Use(shard.origins[row], shard, WHOLE)
        else:
            yield from (_Use(origin, shard, shard.bounds) for origin in shard.origins)


def _file_key(address: str) -> object:
    """Returns a value that is the same for every path and every link to one file."""
    first, _, archive = address.partition("::")
    protocol, is_url, path = first.partition("://")
    if is_url:
        return protocol, posixpath.normpath(f"/{path.lstrip('/')}"), archive and _file_key(archive)
    if not os.path.exists(address):
        return address
    status = os.stat(address)
    return (status.st_dev, status.st_ino) if status.st_ino else os.path.realpath(address)


def _shared(first: _Use, second: _Use) -> str | None:
    """Returns words that name the rows which two uses of one file share, or None."""
    address, unit = first.origin.address, first.shard.unit
    if first.origin.rows is not None and second.origin.rows is not None:
        rows = _common(first.origin.rows, second.origin.rows)
    elif WHOLE in (first.bounds, second.bounds):
        return address
    else:

        def common(length: int) -> range:
            return _common(slice_range(first.bounds, unit, length), slice_range(second.bounds, unit, length))

        # Counting may take a pass over a corpus. Slices that are written alike, as [:90%] and [90%:] are, need none.
        bounds = [bound for bound in (*first.bounds, *second.bounds) if bound]
        forms = {"%" if bound.endswith("%") else int(bound) < 0 for bound in bounds}
        if len(forms) == 1 and not common(_ANY_LENGTH):
            return None
        rows = common(dataclasses.replace(first.shard, bounds=WHOLE).whole.units)
    return f"{unit}s {rows.start:,} to {rows.stop - 1:,} of {address}" if rows else None


def _common(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))
