"""Finds the tokens that belong to spans of a text. Release 1 of `tokenizers` gives no offsets, so they are counted.

The text is cut at the spans' bounds, and each piece is tokenised behind the end of the text before it, its lead-in.
The pieces' ids must add up to those of the whole text, or else the lead-ins are made longer.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from elf.recipes.text.chat_template import Span
from elf.recipes.text.tokenizers import Tokenizer

_LEAD_IN_CHARACTERS = (32, 1024)


def token_spans(text: str, ids: np.ndarray, spans: Sequence[Span], tokenizer: Tokenizer) -> list[Span]:
    """Returns the spans of the text's `ids` that overlap these spans of its characters, sorted and joined."""
    spans = sorted(span for span in spans if span[0] < span[1])
    bounds = sorted({0, len(text), *itertools.chain(*spans)})
    for lead_in in (*_LEAD_IN_CHARACTERS, len(text)):
        places, counted_ids = _count(text, bounds, lead_in, tokenizer)
        if np.array_equal(counted_ids, ids):
            break
    joined: list[Span] = []
    for start, stop in spans:
        (first, _), (_, last) = places[start], places[stop]
        if joined and first <= joined[-1][1]:
            first, earlier_last = joined.pop()
            last = max(last, earlier_last)
        joined.append((first, last))
    return joined


def shared_length(ids: np.ndarray, other: np.ndarray) -> int:
    size = min(len(ids), len(other))
    unequal = np.flatnonzero(ids[:size] != other[:size])
    return int(unequal[0]) if len(unequal) else size


def _count(text: str, bounds: list[int], lead_in: int, tokenizer: Tokenizer) -> tuple[dict[int, Span], list[int]]:
    """Returns how many tokens end by each bound and how many start before it, and the ids of all the pieces."""
    places = {}
    counted: list[int] = []
    for bound, stop in itertools.pairwise(bounds):
        start = max(bound - lead_in, 0)
        before, through = tokenizer.encode([text[start:bound], text[start:stop]])
        shared = shared_length(before, through)
        # The piece may change the last tokens before it, which are then taken back.
        del counted[max(len(counted) - (len(before) - shared), 0) :]
        ended, begun = _tokens_within(before[shared:].tolist(), through[shared:].tolist(), tokenizer)
        places[bound] = len(counted) + ended, len(counted) + begun
        counted += through[shared:].tolist()
    places[len(text)] = len(counted), len(counted)
    return places, counted


def _tokens_within(replaced: list[int], ids: list[int], tokenizer: Tokenizer) -> Span:
    """Returns how many of the `ids` lie within the text of the tokens that they replace, wholly and in part."""
    length = sum(len(tokenizer.token_of(number)) for number in replaced)
    count = covered = 0
    while covered < length and count < len(ids):
        covered += len(tokenizer.token_of(ids[count]))
        count += 1
    return count - (covered > length), count
