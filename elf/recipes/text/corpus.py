"""Turns a source's rows into token ids. It streams them, so a corpus need not fit in memory."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

import elf
from elf.recipes.text import long_text
from elf.recipes.text.tokenizers import Pretrained, Tokenizer

MOST_CUT = 0.01
"""The share of the examples that may lose their end without `task.truncate`."""
_GROUP_CHARACTERS = 2**18  # About this much text is encoded in one call, so that the tokenizer can use its threads.

Field = str | np.ndarray
"""Text, or ids that are already tokenised."""


def field(source: Any, index: int, row: Mapping[str, Any], names: Sequence[str], hint: str = "") -> Field:
    """Returns the text or ids in the first of the fields `names` that the row has."""
    for name in names:
        if name in row:
            break
    else:
        wanted = " or ".join(map(repr, names))
        raise elf.ConfigError(f"{source.where(index)} has no {wanted}, only {list(source[index])}. {hint}".strip())
    value = row[name]
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):  # TFDS gives text as bytes.
        return value.decode(errors="replace")
    if isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "iu":
        return value
    if isinstance(value, list) and all(map(_is_id, value)):
        return np.array(value, np.int32)
    raise elf.ConfigError(f"{source.where(index)} has {value!r:.80} as {name!r}. It must be text, or a list of ids.")


def checked(source: Any, names: Sequence[str], others: Sequence[str] = ()) -> Iterator[tuple[int, Mapping[str, Any]]]:
    """Yields a source's rows with their indices. It warns of bad bytes in the fields `names`.

    `others` are further fields that the caller reads.
    """
    has_warned = False
    for index, row in source.numbered([*names, *others]):
        for name in names:
            if isinstance(row.get(name), bytes) and not has_warned and _is_bad_utf_8(row[name]):
                has_warned = True
                warnings.warn(
                    f"{source.where(index)} has bytes as {name!r} that are not UTF-8. Here and in later rows, each bad "
                    "byte is read as U+FFFD. Convert the text to UTF-8.",
                    elf.ElfWarning,
                    stacklevel=1,
                )
        yield index, row


def encoded(source: Any, fields: Iterable[tuple[int, Field]], tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    """Yields the ids of each field. A field comes with its row's index, to which its ids are credited."""
    for group in _groups(fields):
        for (index, _), ids in zip(group, _encode_group(source, group, tokenizer), strict=True):
            source.credit(index)  # The rows were read well ahead.
            yield ids


def stream(source: Any, tokenizer: Tokenizer, dtype: Any = np.int32) -> Iterator[np.ndarray]:
    """Yields the ids of a source that is one text or a file of tokens, in pieces."""
    if source.is_tokens:
        fields = ((index, row["input_ids"]) for index, row in source.numbered(["input_ids"]))
        pieces = encoded(source, fields, tokenizer)
    else:
        pieces = _encode_long_text(source, tokenizer)
    return (ids.astype(dtype) for ids in pieces)


def ended(
    source: Any, fields: Iterable[tuple[int, Field]], tokenizer: Tokenizer, dtype: Any, beginning: Sequence[int] = ()
) -> Iterator[np.ndarray]:
    """Yields the ids of each field, with the tokenizer's ending. A text also gets the ids `beginning` before it."""
    for group in filter(None, _groups(fields)):
        all_ids = _encode_group(source, group, tokenizer)
        if beginning:
            pairs = zip(all_ids, group, strict=True)
            all_ids = [begun(ids, beginning) if isinstance(value, str) else ids for ids, (_, value) in pairs]
        # The tokenizer is so fast that a call of NumPy for each document would show.
        ending = np.array(tokenizer.ending, np.int64)
        endings = [ending[:0] if _has_end_token(ids, tokenizer) else ending for ids in all_ids]
        parts = [part for pair in zip(all_ids, endings, strict=True) for part in pair]
        joined = np.concatenate(parts, dtype=dtype, casting="unsafe")
        end = 0
        for (index, _), ids, its_ending in zip(group, all_ids, endings, strict=True):
            start, end = end, end + len(ids) + len(its_ending)
            source.credit(index)
            yield joined[start:end]


def begun(ids: np.ndarray, beginning: Sequence[int]) -> np.ndarray:
    """Returns the ids with `beginning` before them, unless they have it already."""
    if ids[: len(beginning)].tolist() == list(beginning):
        return ids
    return np.concatenate([np.array(beginning, np.int64), ids])


def missing_ending(ids: np.ndarray, tokenizer: Tokenizer) -> list[int]:
    """Returns the ids that `ended` puts after these."""
    return [] if _has_end_token(ids, tokenizer) else tokenizer.ending


def _has_end_token(ids: np.ndarray, tokenizer: Tokenizer) -> bool:
    """A newline does not count, since it is a part of the text."""
    return len(ids) > 0 and ids.item(-1) == tokenizer.end


def _encode_group(source: Any, group: list[tuple[int, Field]], tokenizer: Tokenizer) -> list[np.ndarray]:
    text_ids = iter(tokenizer.encode([value for _, value in group if isinstance(value, str)]))
    return [
        next(text_ids) if isinstance(value, str) else _known_ids(source, index, value, tokenizer)
        for index, value in group
    ]


def _known_ids(source: Any, index: int, ids: np.ndarray, tokenizer: Tokenizer) -> np.ndarray:
    out_of_range = ids[(ids < 0) | (ids >= tokenizer.size)]
    if len(out_of_range):
        raise elf.ConfigError(
            f"{source.where(index)} has the id {out_of_range[0]}, and the tokenizer has only {tokenizer.size}. "
            "Set task.tokenizer to the one that made these ids."
        )
    return ids


def _encode_long_text(source: Any, tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    def encode(texts: Iterable[str]) -> Iterator[np.ndarray]:
        for group in _groups(enumerate(texts)):
            yield from tokenizer.encode([str(text) for _, text in group])

    pieces = long_text.pieces(row["text"] for row in source)
    # Characters and bytes do not depend on their neighbours.
    return long_text.ids(pieces, encode) if isinstance(tokenizer, Pretrained) else encode(pieces)


def windows(pieces: Iterable[np.ndarray], size: int) -> Iterator[np.ndarray]:
    """Yields the joined pieces in consecutive windows of `size` ids. The last window may be shorter."""
    buffer = np.zeros(0, np.int32)
    for piece in pieces:
        buffer = np.concatenate([buffer, piece.astype(np.int32)])
        while len(buffer) >= size:
            yield buffer[:size]
            buffer = buffer[size:]
    if len(buffer):
        yield buffer


def padded(ids: np.ndarray, size: int, vocabulary: int, fill: int = 0) -> np.ndarray:
    """Returns the ids padded to `size` with `fill`, in the smallest dtype that holds the vocabulary."""
    row = np.full(size, fill, np.min_scalar_type(vocabulary - 1))
    row[: len(ids)] = ids
    return row


def _is_bad_utf_8(value: bytes) -> bool:
    return value.decode(errors="ignore").encode() != value


def _is_id(item: Any) -> bool:
    """Returns whether a value is a whole number within int32."""
    # Floats count, because one id that is written as 5.0 makes all of a .jsonl file's ids floats.
    is_whole = type(item) is int or (type(item) is float and item.is_integer())
    return is_whole and abs(item) < 2**31


def _groups(fields: Iterable[tuple[int, Field]]) -> Iterator[list[tuple[int, Field]]]:
    group = []
    size = 0
    for index, value in fields:
        group.append((index, value))
        size += len(value) + 1
        if size >= _GROUP_CHARACTERS:
            yield group
            group = []
            size = 0
    yield group
