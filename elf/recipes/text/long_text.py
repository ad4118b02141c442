"""Tokenises a text of any length in pieces, and gives the same ids as tokenising it whole.

A tokenizer treats the start of a text specially, for example by adding a space, and a token may span any cut. So each
piece is tokenised behind the end of the text before it, its lead-in, whose ids are then dropped. Where the lead-in's
ids show that the cut matters, the two sides are tokenised again as one.
"""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator

import numpy as np

_PIECE_CHARACTERS = 2**14
_LEAD_IN_CHARACTERS = 2**8
_LAST_GAP = re.compile(r".*\S(?= \S)", re.DOTALL)


Encode = Callable[[Iterable[str]], Iterator[np.ndarray]]
"""Gives the ids of each text. It may read ahead, to work on many at once."""


def pieces(lines: Iterable[str]) -> Iterator[str]:
    """Yields the text in pieces. Each ends before a lone space if it can, since few tokens span one."""
    text = ""
    for line in lines:
        text += line
        if len(text) >= _PIECE_CHARACTERS:
            gap = _LAST_GAP.match(text, len(text) - _PIECE_CHARACTERS // 2)
            cut = gap.end() if gap else len(text)
            yield text[:cut]
            text = text[cut:]
    yield text


def ids(texts: Iterable[str], encode: Encode) -> Iterator[np.ndarray]:
    """Yields arrays that, joined, are the ids of the joined pieces in `texts`."""
    cuts, ahead = itertools.tee(_with_lead_ins(texts))
    encoded = encode(text for lead_in, piece in ahead for text in (lead_in, lead_in + piece))
    # These hold the text since the last safe cut, its ids if they are known, and how many of those are its lead-in's.
    pending: list[str] = []
    pending_ids: np.ndarray | None = np.zeros(0, np.int32)
    num_lead_in_ids = 0
    # `encoded` appears twice because it gives two arrays for each cut.
    for (lead_in, piece), lead_in_ids, piece_ids in zip(cuts, encoded, encoded, strict=True):
        lead_in_is_unchanged = np.array_equal(piece_ids[: len(lead_in_ids)], lead_in_ids)
        if lead_in_is_unchanged and not _is_in_a_run(lead_in, piece):
            if pending_ids is None:
                pending_ids = next(encode(["".join(pending)]))
            if _end_alike(pending_ids, lead_in_ids):
                yield pending_ids[num_lead_in_ids:]
                pending = [lead_in, piece]
                pending_ids = piece_ids
                num_lead_in_ids = len(lead_in_ids)
                continue
        pending.append(piece)
        pending_ids = None
    if pending_ids is None:
        pending_ids = next(encode(["".join(pending)]))
    yield pending_ids[num_lead_in_ids:]


def _is_in_a_run(lead_in: str, piece: str) -> bool:
    """Returns whether the cut is inside a run such as "ababab", where a lead-in cannot show where tokens start."""
    is_at_a_gap = piece.startswith(" ") and not lead_in.endswith(" ")
    middle = len(lead_in) // 2
    return not is_at_a_gap and lead_in.find(lead_in[middle:]) < middle


def _end_alike(pending_ids: np.ndarray, lead_in_ids: np.ndarray) -> bool:
    """Returns whether both end in the same ids. Only the lead-in's later half counts, since it may start mid-token."""
    later_half = lead_in_ids[len(lead_in_ids) // 2 :]
    return np.array_equal(pending_ids[len(pending_ids) - len(later_half) :], later_half)


def _with_lead_ins(texts: Iterable[str]) -> Iterator[tuple[str, str]]:
    lead_in = ""
    for text in texts:
        yield lead_in, text
        lead_in = text[-_LEAD_IN_CHARACTERS:]
