"""How a run differs from the checkpoint that it starts at, as far as that shows without running the model.

In each comparison, `then` is what the checkpoint stores and `now` describes this process.
"""

import json
import math
import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from elf import console
from elf.config.schema import show
from elf.data.loader import DataLoader
from elf.diagnostics import fingerprints
from elf.diagnostics.fingerprints import Match
from elf.errors import ConfigError
from elf.optim import schedules
from elf.rundir import upgrade
from elf.rundir.manifest import Fingerprint, Manifest, RunInfo

REFUSAL_ADVICE = "Put it back, or use a new workdir with init.from set to this one, to start from its weights."


class Change(NamedTuple):
    """A change of the task or the data. It gets a place in the run's history, under its name."""

    name: str
    before: Any
    now: Any
    problem: str
    key: str = ""
    """The key of the config that it concerns, if there is one."""


class Continued(NamedTuple):
    """A training source that the checkpoint had too."""

    old: Fingerprint
    match: Match


def differences(old: Any, new: Any, key: str = "") -> dict[str, list[Any]]:
    """Returns [before, now] by dotted key."""
    if not (isinstance(old, Mapping) and isinstance(new, Mapping)):
        return {} if old == new else {key: [old, new]}
    result: dict[str, list[Any]] = {}
    for name in {**old, **new}:
        result |= differences(old.get(name), new.get(name), f"{key}.{name}".lstrip("."))
    return result


def of_config(then: RunInfo, now: RunInfo, defaults: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Returns [before, now] by dotted key. A key that elf has gained since the checkpoint had its default then."""
    config = json.loads(json.dumps(now.config))
    stored = upgrade.config_to_compare(then.config, then.version, config)
    return differences(_with_later_keys(stored, config, defaults), config)


def show_config(changes: Mapping[str, list[Any]]) -> None:
    for key, (old, new) in changes.items():
        console.say(f"  {key}: {json.dumps(old, ensure_ascii=False)} -> {json.dumps(new, ensure_ascii=False)}")


def show_rate(manifest: Manifest, rate: schedules.Value) -> None:
    """Says so if the schedule would not have given the rate that the checkpoint's last step applied."""
    last = manifest.accumulator.hyperparameters.get("train/learning_rate")
    if last is not None and not math.isclose(last, float(schedules.at(rate, manifest.step - 1)), rel_tol=1e-4):
        console.say(f"  The learning rate jumps from {last:.4g} to {float(schedules.at(rate, manifest.step)):.4g}.")


def show_platform(then: RunInfo, now: RunInfo) -> None:
    if changed := differences(then.platform, now.platform):
        listed = ", ".join(f"{name}: {old} -> {new}" for name, (old, new) in changed.items())
        console.say(f"  {listed}. The run goes on the same to rounding, not to the bit.")


def has_moved(then: RunInfo, now: RunInfo) -> bool:
    """Returns whether the devices or the libraries are other ones, so that the same code may round otherwise."""
    is_upgraded = any(now.libraries.get(name, version) != version for name, version in then.libraries.items())
    before, after = ((run.config["mesh"], run.platform, run.version) for run in (then, now))
    return is_upgraded or before != after


def check_order(then: RunInfo, now: RunInfo) -> None:
    """Refuses a resume in which the steps that are done would have had other examples."""
    for key in ("seed", "batch_size"):
        if then.config[key] != now.config[key]:
            problem = f"this run was started with {then.config[key]}, not {now.config[key]}."
            raise ConfigError(f"{problem} {REFUSAL_ADVICE}", key)
    if "" in now.data and "" not in then.data:
        raise ConfigError(
            f"this run was started on a mixture of {', '.join(then.data)}. Keep each source in the list under its "
            "name, and give weight 0 to one that is not to be used any more.",
            "data.train",
        )


def continued_sources(then: RunInfo, now: RunInfo, loader: DataLoader, *, is_prepared: bool) -> dict[str, Continued]:
    """Returns the sources that the checkpoint had, by their present names. A lone one may have joined a mixture."""
    loaders = fingerprints.by_name(loader)

    def compared(old: Fingerprint, name: str) -> Continued:
        options = {"is_prepared": is_prepared, "has_moved": has_moved(then, now)}
        return Continued(old, fingerprints.compare(old, now.data[name], loaders[name], **options))

    if "" in then.data and "" not in now.data:
        candidates = ((name, compared(then.data[""], name)) for name in now.data)
        return next(({name: source} for name, source in candidates if source.match is not Match.OTHER), {})
    return {name: compared(old, name) for name, old in then.data.items() if name in now.data}


def of_training_data(then: RunInfo, now: RunInfo, sources: Mapping[str, Continued]) -> list[Change]:
    """`sources` are those of `continued_sources`."""
    found = []
    if len(sources) < len(then.data):
        lost = next(name for name in then.data if name not in sources)
        problem = f"this run has a source {lost!r}, which the list lacks. Weight 0 would keep it unused."
        if not lost:
            problem = "none of these sources is the one that this run was started on."
        found.append(Change("train/sources", list(then.data), list(now.data), problem, "data.train"))
    for name, (old, match) in sources.items():
        new = now.data[name]
        if match is not Match.OTHER:
            continue
        problem = "the training examples are not those that this run was started with."
        if old["examples"] != new["examples"]:
            problem = f"this run was started with {old['examples']} examples, not {new['examples']}."
        key = f"data.train.{list(now.data).index(name)}.source" if name else "data.train"
        found.append(Change("train/examples", old["digest"], new["digest"], problem, key))
    return found


def continued_eval_sets(
    then: RunInfo, now: RunInfo, loaders: Mapping[str, DataLoader], *, is_prepared: bool
) -> dict[str, Fingerprint]:
    """Returns the fingerprints to store from now on. A set that is still the same one keeps its digest."""
    continued = {prefix: new.copy() for prefix, new in now.eval_sets.items()}
    options = {"is_prepared": is_prepared, "has_moved": has_moved(then, now)}
    for prefix, new in continued.items():
        old = then.eval_sets.get(prefix)
        if old and fingerprints.compare(old, new, loaders[prefix], **options) is not Match.OTHER:
            new["digest"] = old["digest"]
    return continued


def of_eval_sets(then: RunInfo, now: RunInfo) -> list[Change]:
    changes = []
    for prefix, new in now.eval_sets.items():
        old = then.eval_sets.get(prefix, new)
        if old["digest"] != new["digest"]:
            counts = old["examples"], new["examples"]
            sizes = "" if counts[0] == counts[1] else " ({} examples then, {} now)".format(*counts)
            problem = (
                f"the evaluation data of {prefix}/ is not what this run had before{sizes}, so later scores cannot be "
                "compared with earlier ones. A best checkpoint is kept for each."
            )
            changes.append(Change(f"{prefix}/examples", old["digest"], new["digest"], problem))
    return changes


def of_constants(then: RunInfo, now: RunInfo) -> list[Change]:
    """Where they may have been rounded otherwise, it is left to the probe."""
    may_be_rounded = has_moved(then, now) or then.config["precision"] != now.config["precision"]
    if then.constants in (None, now.constants) or may_be_rounded:
        return []
    problem = "the task's `constants` are not those that this run had before."
    return [Change("constants", then.constants, now.constants, problem)]


def of_description(then: RunInfo, now: RunInfo, *, is_rounded: bool) -> list[Change]:
    """Compares what `describe` gave for the same data. A run keeps its first `info`, so rounding does no harm."""
    if then.described in (None, now.described) or is_rounded or has_moved(then, now):
        return []
    problem = "the task's `describe` gives other values than before, and a run keeps the `info` that it began with."
    return [Change("describe", then.described, now.described, problem)]


def origins(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keys that name what a run's weights are made from, where the config has them."""
    keys = (("init", "from"), ("task", "pretrained"), ("task", "tokenizer"), ("task", "encoder"))
    values = {f"{section}.{name}": (config.get(section) or {}).get(name) for section, name in keys}
    return {key: value for key, value in values.items() if value is not None}


def of_origins(then: RunInfo, present: RunInfo, keys: Iterable[str]) -> list[Change]:
    """Compares these of the `origins`. One that has been accepted before is no change."""
    found = []
    for key in keys:
        before, now = origins(then.config).get(key), present.origins.get(key)
        if now not in (None, before, then.origins.get(key)) and not _is_same_place(before, now):
            problem = f"it is {show(now)}, but the checkpoint's weights were made with {show(before)}."
            found.append(Change(key, before, now, problem, key))
    return found


def _is_same_place(before: Any, now: Any) -> bool:
    """Returns whether both are paths of one file or folder, which may have been moved, as to a job's own disk."""
    if not (isinstance(before, str) and isinstance(now, str) and os.path.exists(now)):
        return False
    if os.path.exists(before):
        return os.path.samefile(before, now)
    return os.path.basename(os.path.normpath(before)) == os.path.basename(os.path.normpath(now))


def _with_later_keys(stored: Any, now: Any, defaults: Any) -> Any:
    """Returns a stored config with the default of each key that elf has gained since."""
    if not all(isinstance(section, Mapping) for section in (stored, now, defaults)):
        return stored
    filled = {key: _with_later_keys(value, now.get(key), defaults.get(key)) for key, value in stored.items()}
    return filled | {key: defaults[key] for key in now if key not in stored and key in defaults}
