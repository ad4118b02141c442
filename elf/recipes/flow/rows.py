"""Turns a source into rows of ids, and trims generated ids for decoding. All of it runs on the host."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

import elf
from elf.recipes.flow.options import Options
from elf.recipes.text import corpus, masks
from elf.recipes.text.tokenizers import Pretrained, Tokenizer

Batch = dict[str, Any]
PAD, EOS = 0, 1  # These are T5's ids.
NOTHING = np.zeros(0, np.int32)
_CONDITION_FIELDS = ("condition_input_ids", "input")
_TARGET_FIELDS = ("input_ids", "output", "target", "text")
_REFERENCE_FIELDS = ("target", "output")


def end_of(tokenizer: Pretrained) -> int:
    """Returns the id that ends an output: the tokenizer's own end token, or else T5's."""
    return EOS if tokenizer.declared_end is None else tokenizer.declared_end


def first_condition(source: Any, tokenizer: Tokenizer) -> str | None:
    """Returns the first example's condition as text, or None if the source has no conditions."""
    row = source[0]
    is_conditional = "condition_input_ids" in row or ("input" in row and "input_ids" not in row)
    if not is_conditional:
        return None
    condition, _ = next(pairs(source, tokenizer, 0, conditional=True))
    return tokenizer.decode(condition.tolist())


def pairs(
    source: Any, tokenizer: Tokenizer, length: int, *, conditional: bool
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Returns each example's condition and target. A source that is one text is cut into targets of `length` ids."""
    if source.is_one_text and not conditional:
        windows = corpus.windows(corpus.stream(source, tokenizer), length)
        return zip(itertools.repeat(NOTHING), windows)

    def fields() -> Iterator[tuple[int, corpus.Field]]:
        for index, row in corpus.checked(source, _CONDITION_FIELDS + _TARGET_FIELDS, masks.FIELDS):
            condition = corpus.field(source, index, row, _CONDITION_FIELDS) if conditional else NOTHING
            yield index, condition
            yield index, _target(source, index, row)

    # Conditions and targets alternate, so zipping the iterator with itself pairs them up.
    ids = corpus.encoded(source, fields(), tokenizer)
    return zip(ids, ids, strict=True)


def _target(source: Any, index: int, row: Mapping[str, Any]) -> corpus.Field:
    """Returns a row's target without its padding. The loss cannot leave out other tokens, so it refuses their masks."""
    target = corpus.field(source, index, row, _TARGET_FIELDS)
    wanted = masks.that_matter(row)
    try:
        if wanted == ["attention_mask"] and isinstance(target, np.ndarray):
            return masks.applied(row, target)[0]
        if wanted:
            raise ValueError(f"flow cannot obey its {wanted[0]!r}. Give what is only read as `condition_input_ids`")
    except ValueError as error:
        raise elf.ConfigError(f"{source.where(index)} cannot be used: {error}.") from None
    return target


def row(options: Options, tokenizer: Pretrained, condition: np.ndarray, target: np.ndarray, fill: int) -> Batch:
    """Returns one padded row. Its `given` counts the condition's ids, and its `length` all ids before the padding."""
    condition = condition[: options.max_input_length or options.max_length]
    ids = np.concatenate([condition, target])[: options.max_length]
    padded = corpus.padded(ids, options.max_length, tokenizer.size, fill)
    return {"ids": padded, "given": np.int32(len(condition)), "length": np.int32(len(ids))}


def batches(examples: Iterator[Batch], size: int) -> Iterator[tuple[list[Batch], Batch]]:
    """Yields up to `size` rows together with their batch. The last batch repeats rows, so that all have one shape."""
    while batch_rows := list(itertools.islice(examples, size)):
        filled = [batch_rows[index % len(batch_rows)] for index in range(size)]
        batch = {name: np.stack([row[name] for row in filled]) for name in ("ids", "given", "length")}
        yield batch_rows, batch


def reference(example: dict[str, Any], tokenizer: Tokenizer, target: np.ndarray) -> str:
    """Returns the text to score an output against: the example's original target text, or else its decoded ids."""
    texts = (example[name] for name in _REFERENCE_FIELDS if isinstance(example.get(name), str))
    return next(texts, None) or tokenizer.decode(target.tolist())


def frequent(
    examples: Iterator[tuple[np.ndarray, np.ndarray]], tokenizer: Pretrained, most: int, *, pads_with_end: bool
) -> list[int]:
    """Returns up to `most` of the targets' most frequent ids, sorted. The padding and end ids are always included."""
    counts = np.zeros(tokenizer.size)
    for _, target in examples:
        np.add.at(counts, target, 1)
    end = end_of(tokenizer) if pads_with_end else EOS
    counts[[PAD, end]] = np.inf
    by_frequency = np.argsort(-counts, kind="stable")
    num_kept = min(most, np.count_nonzero(counts))
    return sorted(by_frequency[:num_kept].tolist())


def output(options: Options, ids: list[int], given: int, end: int = EOS) -> list[int]:
    """Returns the generated ids that come after the condition and before the first `end`."""
    generated = ids[given:]
    if given:
        max_output_length = options.max_length - (options.max_input_length or 0)
        generated = generated[:max_output_length]
    return list(itertools.takewhile(lambda token_id: token_id != end, generated))
