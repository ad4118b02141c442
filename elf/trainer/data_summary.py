"""What a run and `elf plan` say of the training data: each source's share and epochs, and the tokens."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from elf import console
from elf.data.views import View
from elf.trainer import mixture
from elf.trainer.build import Job


class _Use(NamedTuple):
    """How much of one source the whole run takes."""

    name: str
    size: int
    drawn: float
    view: Any
    """The task's view, if it knows its tokens, as those of `lm` do."""

    @property
    def epochs(self) -> float:
        return self.drawn / self.size

    @property
    def tokens(self) -> float:
        return self.epochs * self.view._tokens


def lines(job: Job) -> Iterator[str]:
    uses = _uses(job)
    has_tokens = all(use.view for use in uses)
    if job.config.data.mixture:
        yield _table(uses, has_tokens=has_tokens)
    if not has_tokens:
        return
    corpus = sum(use.view._corpus_tokens for use in uses)
    yield f"Tokens: {round(sum(use.tokens for use in uses)):,} in the run, from {corpus:,} in the data."
    if any(use.view._trained_tokens not in (None, use.view._tokens) for use in uses):
        trained = sum(use.epochs * use.view._trained_tokens for use in uses)
        yield f"The run trains on {round(trained):,} of them, and only reads the others."
    if all(use.view._has_random_starts for use in uses):
        seen = sum(use.view._corpus_tokens * use.view._share_seen(use.epochs) for use in uses) / corpus
        in_order = sum(use.view._corpus_tokens * min(use.epochs, 1) for use in uses) / corpus
        advice = f" With task.packing: stream it would see {in_order:.0%}." if in_order - seen >= 0.005 else ""
        yield f"With windows at random offsets, the run will see {seen:.0%} of the tokens.{advice}"


def marked_example(job: Job) -> Iterator[str]:
    """Yields the first fine-tuning example of each source that has any."""
    for use in _uses(job):
        if use.view and (text := use.view._marked_example()):
            yield f"\n{text}"


def _uses(job: Job) -> list[_Use]:
    loader, config, last = job.feed.loader, job.config, job.timeline.total_steps
    if config.data.mixture:
        done = [source.count for source in mixture.progress(loader, loader.sampler.first_step).values()]  # type: ignore[attr-defined]
        drawn = done + mixture.expected_counts(config, job.timeline, range(loader.sampler.first_step, last))  # type: ignore[attr-defined]
    else:
        drawn = [last * config.batch_size + job.info.offset]
    uses = []
    for name, reader, count in zip(loader.names or [""], loader.readers, drawn, strict=True):
        view = reader.source.view if isinstance(reader.source, View) else None
        uses.append(_Use(name, len(reader.source), float(count), view if hasattr(view, "_tokens") else None))
    return uses


def _table(uses: list[_Use], *, has_tokens: bool) -> str:
    total = sum(use.drawn for use in uses) or 1
    rows = []
    for use in uses:
        row = [use.name, f"{use.size:,}", f"{use.drawn / total:.1%}", f"{round(use.drawn):,}", f"{use.epochs:.3g}"]
        rows.append([*row, f"{round(use.tokens):,}"] if has_tokens else row)
    header = ["source", "examples", "share", "drawn", "epochs"]
    return console.table([*header, "tokens"] if has_tokens else header, rows)
