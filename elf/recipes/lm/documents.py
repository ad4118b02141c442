"""Packs whole documents and fine-tuning examples into a model's rows."""

import bisect
import concurrent.futures
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

import elf
from elf.recipes.lm.marks import Marks
from elf.recipes.lm.packing import Row, Rows, rows_needed, worst_part
from elf.recipes.text import corpus
from elf.recipes.text.tokenizers import Tokenizer

_SHARDS_AT_ONCE = 32
_SHOWN_CHARACTERS = 400


class Documents(Rows):
    """Rows of whole documents. `starts` marks their first tokens, and `trained` the tokens that are predicted.

    A text that is longer than a row goes on in another, and a fine-tuning example loses its end.
    The packing is best-fit decreasing (Ding et al., 2024). It needs every document's length, at each start.
    """

    def __init__(
        self,
        streams: Sequence[Any],
        context: int,
        vocabulary: int,
        tokenizer: Tokenizer,
        mark_streams: Sequence[Any],
        *,
        is_one_text: bool,
        truncate: bool,
    ) -> None:
        super().__init__(streams, context + 1, vocabulary, tokenizer)
        self._truncate = truncate
        self._offsets = np.cumsum([0, *self._lengths])  # The shards count as one stream here.

        def document_ends(stream: Any) -> np.ndarray:
            return np.asarray([len(stream)] if is_one_text else stream.ends(), np.int64)

        with concurrent.futures.ThreadPoolExecutor(_SHARDS_AT_ONCE) as pool:  # They may be in a bucket.
            ends_by_shard = list(pool.map(document_ends, streams))
        all_ends = np.concatenate([offset + ends for offset, ends in zip(self._offsets, ends_by_shard, strict=False)])
        sizes = np.diff(all_ends, prepend=0)
        firsts = all_ends - sizes
        first_rows = np.cumsum([0, *map(len, ends_by_shard)]).tolist()
        marks = Marks.read(mark_streams, first_rows)
        untrained_tokens = self._cut_examples(marks, firsts, sizes)

        starts, lengths = _pieces(firsts, sizes, context)
        rows = _best_fit(lengths, self._size)
        order = np.argsort(rows, kind="stable")
        self._starts = starts[order]
        self._piece_lengths = lengths[order]
        self._first_pieces = np.concatenate([[0], np.bincount(rows).cumsum()])
        self._tokens = int(lengths.sum()) - len(lengths)
        self._trained_tokens = self._tokens - untrained_tokens

    def __len__(self) -> int:
        return len(self._first_pieces) - 1

    def where(self, index: int) -> str:
        starts = self._starts[self._pieces_of(index)]
        more = f" and {len(starts) - 1} more" if len(starts) > 1 else ""
        return self._where_token(int(starts[0])) + more

    def read_batch(self, indices: np.ndarray) -> Row:
        ids = np.zeros((len(indices), self._size), self._dtype)
        starts = np.zeros(ids.shape, bool)
        trained = np.zeros(ids.shape, bool)
        lengths = np.zeros(len(indices), np.int32)
        for row, index in enumerate(indices.tolist()):
            pieces = self._pieces_of(index)
            filled = 0
            for start, length in zip(self._starts[pieces].tolist(), self._piece_lengths[pieces].tolist(), strict=True):
                ids[row, filled : filled + length] = self._read_piece(start, length)
                starts[row, filled] = True
                trained[row, filled + 1 : filled + length] = self._are_trained(start + 1, start + length)
                filled += length
            lengths[row] = filled
        return {"ids": ids, "length": lengths, "starts": starts, "trained": trained}

    def explain_row(self, index: int, losses: np.ndarray) -> tuple[str, str]:
        """Returns the place and the text of the document that adds most to the row's loss."""
        pieces = self._pieces_of(index)
        starts = self._starts[pieces]
        lengths = self._piece_lengths[pieces]
        worst = worst_part(losses, np.cumsum([0, *lengths])) if len(losses) == self._size - 1 else 0
        ids = self._read_piece(int(starts[worst]), int(lengths[worst]))
        return self._where_token(int(starts[worst])), self._tokenizer.decode(ids.tolist())

    def show_example(self) -> str | None:
        if not self._first_example:
            return None
        start, length = self._first_example
        ids = self._read_piece(start, length)
        trained = self._are_trained(start, start + length)
        changes = np.flatnonzero(np.diff(trained)) + 1
        parts = []
        for number, part in enumerate(np.split(ids, changes)):  # The first token is never trained on.
            text = self._tokenizer.decode(part.tolist())
            if len(text) > 2 * _SHOWN_CHARACTERS:
                text = f"{text[:_SHOWN_CHARACTERS]} ... {text[-_SHOWN_CHARACTERS:]}"
            parts.append(f"[[{text}]]" if number % 2 else text)
        heading = f"{self._where_token(start)} has {length} tokens. The {trained.sum()} in [[ ]] are trained on:"
        return f"{heading}\n{''.join(parts)}"

    def _cut_examples(self, marks: Marks, firsts: np.ndarray, sizes: np.ndarray) -> int:
        """Ends each fine-tuning example in `sizes` at its last trained token that fits a row.

        It returns how many tokens, besides each example's first, are read without being trained on.
        """
        limits = np.minimum(sizes[marks.span_rows], self._size)
        spans = marks.spans.clip(1, limits[:, None])  # An example's first token is never a target.
        is_kept = spans[:, 0] < spans[:, 1]
        spans, span_rows = spans[is_kept], marks.span_rows[is_kept]
        sizes[marks.rows] = 0
        np.maximum.at(sizes, span_rows, spans[:, 1])
        self._report_cuts(marks, firsts, sizes)

        kept = marks.rows[sizes[marks.rows] > 0]
        self._first_example = (int(firsts[kept[0]]), int(sizes[kept[0]])) if len(kept) else None
        # Training stops at the first of these positions, starts at the second, and so on in turn.
        bounds = [firsts[kept], (firsts[span_rows, None] + spans).ravel(), firsts[kept] + sizes[kept]]
        self._switches = np.sort(np.concatenate(bounds))
        return int(sizes[kept].sum() - len(kept) - np.diff(spans).sum())

    def _report_cuts(self, marks: Marks, firsts: np.ndarray, sizes: np.ndarray) -> None:
        """Refuses to cut many examples, or to be left with none. It warns of a few, and of those without a reply."""
        long = np.unique(marks.span_rows[marks.spans[:, 1] > self._size])
        untrained = np.setdiff1d(marks.rows[sizes[marks.rows] == 0], long)
        messages = []
        if len(long) and not (self._truncate and sizes.any()):
            emptied = int((sizes[long] == 0).sum())
            left_out = f" That leaves {emptied:,} with no token to train on, which are left out." if emptied else ""
            messages.append(
                f"{len(long):,} of {len(marks.rows):,} examples are longer than the context of {self._size - 1:,} "
                f"tokens, and would lose their end. The first is {self._where_token(firsts[long[0]])}.{left_out} "
                f"A task.context of {marks.spans.max() - 1:,} would hold them all."
            )
            if len(long) > corpus.MOST_CUT * len(marks.rows) and not self._truncate:
                raise elf.ConfigError(f"{messages[0]} To cut them all the same, set task.truncate to true.")
        if len(untrained):
            messages.append(
                f"{len(untrained):,} of {len(marks.rows):,} examples have no token to train on, and are left out. "
                f"The first is {self._where_token(firsts[untrained[0]])}. A chat needs a turn with the role "
                "`assistant`, and labels need one that is not -100."
            )
        if messages and not sizes.any():
            raise elf.ConfigError(" ".join(messages))
        for message in messages:
            warnings.warn(message, elf.ElfWarning, stacklevel=1)

    def _pieces_of(self, index: int) -> slice:
        return slice(self._first_pieces[index], self._first_pieces[index + 1])

    def _locate(self, position: int) -> tuple[int, int]:
        """Returns the shard that holds a position of the joined stream, and the position within that."""
        shard = int(self._offsets.searchsorted(position, "right")) - 1
        return shard, int(position - self._offsets[shard])

    def _where_token(self, position: int) -> str:
        shard, within = self._locate(position)
        return self._streams[shard].where(within)

    def _read_piece(self, start: int, length: int) -> np.ndarray:
        shard, within = self._locate(start)
        return self._read(shard, within, within + length)

    def _are_trained(self, start: int, stop: int) -> np.ndarray:
        """Returns whether each position is trained on, which it is after an even number of switches."""
        return self._switches.searchsorted(np.arange(start, stop), "right") % 2 == 0


def _pieces(firsts: np.ndarray, sizes: np.ndarray, context: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the start and the length of each piece of a document. Consecutive pieces share one token."""
    counts = rows_needed(sizes, context)
    first_pieces = counts.cumsum() - counts
    number_in_document = np.arange(counts.sum()) - np.repeat(first_pieces, counts)
    starts = np.repeat(firsts, counts) + number_in_document * context
    document_ends = np.repeat(firsts + sizes, counts)
    lengths = np.minimum(document_ends - starts, context + 1)
    return starts, lengths.astype(np.int32)


def _best_fit(lengths: np.ndarray, capacity: int) -> np.ndarray:
    """Returns each piece's row. From the longest down, it goes to the fullest row that it fits, or else to a new one.

    Pieces of one length are placed together, so the time depends far more on the capacity than on their number.
    """
    rows = np.empty(len(lengths), np.int64)
    if not len(lengths):
        return rows
    order = np.argsort(-lengths, kind="stable")
    length_changes = np.flatnonzero(np.diff(lengths[order])) + 1
    rows_by_room: dict[int, list[np.ndarray]] = {}  # A row's room is the number of tokens that it can still take.
    rooms: list[int] = []  # These are the keys of `rows_by_room`, sorted.
    row_count = 0
    for same_length in np.split(order, length_changes):
        length = int(lengths[same_length[0]])
        unplaced = same_length
        while len(unplaced):
            place = bisect.bisect_left(rooms, length)
            room = rooms[place] if place < len(rooms) else capacity
            per_row = min(room // length, len(unplaced))
            rows_wanted = len(unplaced) // per_row
            if room == capacity:
                chosen = np.arange(row_count, row_count + rows_wanted)
                row_count += rows_wanted
            else:
                candidates = rows_by_room[room].pop()
                chosen = candidates[:rows_wanted]
                if len(candidates) > rows_wanted:
                    rows_by_room[room].append(candidates[rows_wanted:])
                elif not rows_by_room[room]:
                    del rows_by_room[room]
                    del rooms[place]
            placed = len(chosen) * per_row
            rows[unplaced[:placed]] = np.repeat(chosen, per_row)
            unplaced = unplaced[placed:]
            room_left = room - per_row * length
            if room_left not in rows_by_room:
                bisect.insort(rooms, room_left)
            rows_by_room.setdefault(room_left, []).append(chosen)
    return rows
