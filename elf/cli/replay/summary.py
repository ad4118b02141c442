"""What `elf replay` prints."""

import linecache
import math
from collections.abc import Iterator, Sequence

from elf import console
from elf.cli.replay import forking
from elf.cli.replay.examining import Examination
from elf.rundir.directory import RunDir

_SHOWN = 5
_SHOWN_CHARACTERS = 200


def lines(found: Examination, rundir: RunDir, overrides: Sequence[tuple[str, str]]) -> Iterator[str]:
    yield f"\nStep {found.step} has a loss of {found.loss:.8g}."
    if found.skip_reason:
        yield f"It is skipped: {found.skip_reason}."
    yield from _row_lines(found)
    yield from _parameter_lines(found)
    if origin := found.not_finite:
        yield f"\n{origin}"
        if code := linecache.getline(origin.file or "", origin.line or 0).strip():
            yield f"    {code}"
    yield from forking.lines(found, rundir, overrides)


def _row_lines(found: Examination) -> Iterator[str]:
    median = found.rows[len(found.rows) // 2].loss
    phase = f" in the phase {found.phase}" if found.phase else ""
    yield f"\nThe worst of its {len(found.rows):,} rows{phase}, where the median has {median:.4g}:"
    for row in found.rows[:_SHOWN]:
        source = f" ({row.source})" if row.source else ""
        yield f"  {row.loss:>10.4g}  {row.where}{source}"
        if row.text is not None:  # `repr` keeps a corrupt text from sending commands to the terminal.
            yield f"{'':14}{row.text[:_SHOWN_CHARACTERS]!r}{' ...' if row.text[_SHOWN_CHARACTERS:] else ''}"


def _parameter_lines(found: Examination) -> Iterator[str]:
    def growth(name: str) -> float:
        """Returns how many times larger the gradient is than on the batch before."""
        before = found.grad_norms_before.get(name, math.nan)
        return found.parameters[name]["grad_norm"] / before if before > 0 else math.nan

    def rank(name: str) -> tuple[bool, float, float]:
        norm = found.parameters[name]["grad_norm"]
        if not math.isfinite(norm):
            return True, 0, 0
        return False, 0 if math.isnan(growth(name)) else growth(name), norm

    rows = []
    for name in sorted(found.parameters, key=rank, reverse=True)[:_SHOWN]:
        norms = found.parameters[name]
        grown = "" if math.isnan(growth(name)) else f"{growth(name):.3g} x"
        rows.append([name, f"{norms['grad_norm']:.4g}", grown, f"{norms['norm']:.4g}", f"{norms['update_norm']:.4g}"])
    yield "\nThe parameters whose gradients stand out:"
    yield console.table(["parameter", "gradient", "against the batch before", "norm", "update"], rows)
