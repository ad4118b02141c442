"""Writes docs/config-keys.md from the docstrings of the config's fields."""

import ast
import dataclasses
import inspect
import itertools
import json
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from elf.cli.sweep.search import SweepConfig
from elf.config.schema import Section
from elf.data.config import SourceConfig
from elf.optim.config import PhaseConfig
from elf.optim.muon import MuonConfig
from elf.optim.schedules import PiecewiseConfig, ScheduleConfig, StepConfig, WsdConfig
from elf.recipes.classify.task import Classify
from elf.recipes.flow.options import Options, Sampler
from elf.recipes.lm import options as lm_options
from elf.trainer.config import Config

PAGE = Path(__file__).parents[1] / "docs" / "config-keys.md"


def docstrings(cls: type) -> dict[str, str]:
    body = ast.parse(inspect.getsource(cls)).body[0].body
    pairs = ((a, b) for a, b in itertools.pairwise(body) if isinstance(a, ast.AnnAssign) and isinstance(b, ast.Expr))
    return {field.target.id: " ".join(text.value.value.split()) for field, text in pairs}


def row(key: str, default: Any, kind: Any, text: str) -> str:
    if typing.get_origin(kind) is typing.Literal:
        text = f"{text} One of {', '.join(f'`{choice}`' for choice in typing.get_args(kind))}."
    shown = "required" if default is ... else f"`{default if isinstance(default, str) else json.dumps(default)}`"
    return f"| `{key}` | {shown} | {text.strip()} |"


def rows(section: type[Section], prefix: str = "") -> Iterator[str]:
    is_listed_above = issubclass(section.__base__, ScheduleConfig)
    texts = docstrings(section.__base__) | docstrings(section)
    for name, field in section.model_fields.items():
        if is_listed_above and name in section.__base__.model_fields:
            continue
        key, kinds = prefix + (field.alias or name), (field.annotation, *typing.get_args(field.annotation))
        inner = next((kind for kind in kinds if inspect.isclass(kind) and issubclass(kind, Section)), None)
        default = ... if field.is_required() else field.get_default(call_default_factory=True)
        if not inner:
            yield row(key, default, field.annotation, texts[name])
        elif name in texts:
            yield f"| `{key}` | {'' if default else '`null`'} | {texts[name]} |"
        yield from rows(inner, f"{key}.") if inner else ()


def options(task: type) -> Iterator[str]:
    texts = docstrings(task)
    return (row(f"task.{f.name}", f.default, f.type, texts[f.name]) for f in dataclasses.fields(task))


def tables() -> dict[str, Iterator[str]]:
    return {
        "The run": rows(Config),
        "A source of a mixture": rows(SourceConfig),
        "A phase": rows(PhaseConfig),
        "Optimizer: muon": rows(MuonConfig, "optimizer."),
        "A schedule": rows(ScheduleConfig),
        "A step schedule": rows(StepConfig),
        "A piecewise schedule": rows(PiecewiseConfig),
        "A wsd schedule": rows(WsdConfig),
        "A sweep": rows(SweepConfig),
        "Task: classify": options(Classify),
        "Task: lm": options(lm_options.Options),
        "Task: flow": options(Options),
        "A flow sampler": rows(Sampler),
    }


def page() -> str:
    parts = (
        f"## {title}\n\n| key | default | meaning |\n|---|---|---|\n" + "\n".join(t) for title, t in tables().items()
    )
    return "\n\n".join(["# Config keys", "<!-- Made by scripts/config_keys.py. -->", *parts]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
