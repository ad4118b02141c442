"""public.txt pins every public name, argument, config key and flag.

A line there may be added, and a required argument may gain a default. Any other change needs its upgrade step in
CHANGELOG.md, and an entry in CHANGED.
releases/ holds the file as each release had it. `python -m tests.test_public` prints today's lines.
"""

import contextlib
import dataclasses
import hashlib
import inspect
import io
import re
import subprocess

import pytest

import elf
from elf import selectors
from elf.cli.main import COMMANDS
from elf.config.layers import PRESETS
from elf.data.parallel import Prefetcher
from elf.data.source import FlatArray, Source
from elf.optim import rules, schedules
from elf.recipes import lm
from elf.recipes.flow.task import Flow
from elf.recipes.lm import LanguageModel
from elf.trainer.log import Record
from scripts import config_keys
from tests import runs

PINNED = runs.ROOT / "tests/public.txt"
CHANGED = {
    "The run: deterministic = false": "`deterministic: false`",
    "The run: accumulation.mode = fused": "`mode: fused`",
    "The run: ema.collections = null": "`collections: null`",
    "The run: optimizer.freeze_statistics = false": "`freeze_statistics: false`",
    "Task: lm: task.packing = windows": "`packing: windows`",
    "Task: flow: task.pad_token = pad": "`pad_token: pad`",
    "elf.Task.data_options": "`data_options`",
}
"""Each released line that no longer holds, and words of its upgrade step."""
# The digests keep a released line from being deleted there and in public.txt together.
RELEASES = {
    "0.1.txt": "1a5f07c119dcc76da651b975097dddb1035034476e7b6cb2397832df9332d598",
    "0.2.txt": "38eb19f8da0a4968d42271514974f77eaa5c071480534c1a93d3a262bacc3e23",
}
MADE_BY_ELF = (elf.ConfigError, elf.ElfWarning, elf.RunError, elf.Stopped, elf.Context, elf.TrainState, elf.Task)


def arguments(name, function):
    """With the place of each one that may be given by place, and its default."""
    yield name
    for place, p in enumerate(p for p in inspect.signature(function).parameters.values() if p.name != "self"):
        bare = p.replace(annotation=p.empty)
        if not p.name.startswith("_"):
            yield f"{name}({place}: {bare})" if p.kind is p.POSITIONAL_OR_KEYWORD else f"{name}({bare})"


def members(name, cls, only=None):
    fields = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    for member in only or sorted(m for m in {*vars(cls), *fields} if not m.startswith("_")):
        value = getattr(cls, member, None)
        yield from arguments(f"{name}.{member}", value) if inspect.isroutine(value) else [f"{name}.{member}"]


def python(module=elf):
    for name in module.__all__:
        value, whole = getattr(module, name), f"{module.__name__}.{name}"
        if inspect.ismodule(value):
            yield from python(value)
        elif value in MADE_BY_ELF:
            yield f"{whole} extends {value.__base__.__name__}"
        else:
            yield from arguments(whole, value)
        yield from members(whole, value) if inspect.isclass(value) else ()


def config():
    for title, rows in config_keys.tables().items():
        for row in rows:
            key, default, meaning = (cell.strip(" `") for cell in row.split(" | ", 2))
            key = f"{title}: {key.strip('| `')}"
            yield f"{key} = {default}".strip(" =")
            yield from (f"{key} may be {word}" for word in re.findall("`(.*?)`", meaning.partition("One of ")[2]))
    yield from (f"selector {key}" for key in selectors.KEYS)
    yield from (f"schedule {kind}" for kind in schedules.KINDS)
    yield from (line for line in arguments("layer_decay", rules.layer_decay) if ":" not in line)
    yield from (f"preset {path.stem}" for path in sorted(PRESETS.glob("*.yaml")))


def flags():
    helps = {}
    for command in COMMANDS:
        with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
            runs.command(command, "--help")
        helps[f"elf {command}"] = text.getvalue()
    for script in sorted(runs.ROOT.glob("scripts/launch_*.sh")):
        helps[script.name] = subprocess.check_output([script, "--help"], text=True)
    return (f"{name} {flag}" for name, text in helps.items() for flag in re.findall(r"^  (--\w+)", text, re.M))


def surface():
    return [
        *python(),
        *(["elf.__version__"] if elf.__version__ else []),
        *members("record", Record),
        *members("source", Source, ["classes", "is_one_text", "where", "streams"]),
        *members("stream", FlatArray, ["ends", "where"]),
        *members("prefetcher", Prefetcher, ["close"]),
        *members("lm", LanguageModel, ["sample", "token_losses"]),
        *(f"elf.recipes.lm.{name}" for name in lm.__all__),
        *members("flow", Flow, ["sample"]),
        *config(),
        *flags(),
    ]


def test_the_public_interface_is_as_pinned():
    pinned, now = set(PINNED.read_text().splitlines()), set(surface())
    assert not sorted(pinned - now), "this breaks users' programs"
    assert not sorted(now - pinned), "if this is to be public for good, add it to tests/public.txt"


def broken(released, pinned):
    """Returns the released lines that are gone, apart from required arguments that have gained a default."""
    without_defaults = {re.sub(r"^([\w.]+\((?:\d+: )?\w+)=.*\)$", r"\1)", line) for line in pinned}
    return [line for line in released if line not in pinned and line not in without_defaults]


@pytest.mark.parametrize("name", RELEASES)
def test_a_released_line_changes_only_with_an_upgrade_step(name):
    content = (runs.ROOT / "tests/releases" / name).read_bytes()
    assert hashlib.sha256(content).hexdigest() == RELEASES[name], "the record of a release never changes"
    changed = broken(content.decode().splitlines(), PINNED.read_text().splitlines())
    assert set(changed) <= CHANGED.keys(), "this breaks users' programs"
    assert all(CHANGED[line] in (runs.ROOT / "CHANGELOG.md").read_text() for line in changed)


@pytest.mark.parametrize(
    ("released", "now", "is_kept"),
    [
        ("elf.f(inputs)", "elf.f(inputs=None)", True),
        ("elf.f(0: x)", "elf.f(0: x=(1, 2))", True),
        ("elf.f(inputs)", "elf.g(inputs)", False),
        ("elf.f(0: x)", "elf.f(1: x=None)", False),
        ("elf.f(size=2)", "elf.f(size=3)", False),
        ("elf.f(size=2)", "elf.f(size)", False),
        ("ema: decay = 0.999", "ema: decay = 0.99", False),
    ],
)
def test_a_released_line_may_only_gain_a_default(released, now, is_kept):
    assert (not broken([released], [now])) == is_kept


if __name__ == "__main__":
    print(*surface(), sep="\n")
