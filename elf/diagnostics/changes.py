"""How a resumed run differs from the one that made its checkpoint: in its config, its data or its code.

In each comparison, `then` is what the checkpoint stores and `now` describes this process.
"""

import contextlib
import dataclasses
import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from elf import console
from elf.cluster import hosts
from elf.data import fingerprint
from elf.data.loader import DataLoader
from elf.diagnostics import fingerprints
from elf.errors import ConfigError, listing
from elf.optim import schedules
from elf.rundir import upgrade
from elf.rundir.manifest import (
    DataFingerprint,
    EvalSetFingerprint,
    LossFingerprint,
    Manifest,
    RunInfo,
    ValuesFingerprint,
)
from elf.task import Batch, Task

REFUSAL_ADVICE = "Put it back, or use a new workdir with init.from set to this one, to start from its weights."
_KEEP = "Keep each source in the list under its name, and give weight 0 to one that is not to be used any more."
_IF_NOT_MEANT = "If that is not meant, stop the run and put it back."
# Any of these keys changes the loss of a batch by more than rounding, though the code is the same.
_MOVES_THE_PROBE = ("accumulation.", "precision", "matmul_precision", "steps", "epochs", "ema.", "phases")


class Change(NamedTuple):
    """A change that the config does not show. It gets a warning, and a place in the run's history."""

    key: str
    before: Any
    now: Any
    message: str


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


def check_resume(then: RunInfo, now: RunInfo, task: Task, loader: DataLoader, *, is_jsonl: bool) -> list[Change]:
    """Refuses a change that would make it another run. Returns any change of the training data that is allowed."""
    for key in ("seed", "batch_size"):
        if then.config[key] != now.config[key]:
            raise ConfigError(
                f"this run was started with {then.config[key]}, not {now.config[key]}. {REFUSAL_ADVICE}", key
            )
    if "sources" not in now.data and "sources" not in then.data:
        return _check_source(then, now, task, loader, "data.train", is_jsonl=is_jsonl)
    if "sources" not in now.data:
        raise ConfigError(
            f"this run was started on a mixture of {listing(then.data['sources'])}. {_KEEP}", "data.train"
        )
    found = []
    singles = dict(zip(loader.names, loader.singles(), strict=True))
    for name, old in continued_sources(then.data, now.data, is_resume=True).items():
        pair = dataclasses.replace(then, data=old), dataclasses.replace(now, data=now.data["sources"][name])
        found += _check_source(*pair, task, singles[name], f"data.train.{loader.names.index(name)}.source")
    return found


def has_other_data(then: RunInfo, now: RunInfo) -> bool:
    """Returns whether a training source that both have gives other examples now."""
    old, new = (run.data.get("sources", {"": run.data}) for run in (then, now))
    return any(not _is_same_data(old[name], new[name]) for name in old.keys() & new.keys())


def continued_sources(old: DataFingerprint, new: DataFingerprint, *, is_resume: bool) -> dict[str, DataFingerprint]:
    """Returns the earlier fingerprint of each source of a mixture that goes on from a checkpoint, by its name."""
    sources = new["sources"]
    if "sources" not in old:
        same = [name for name, source in sources.items() if _is_same_or_rounded(old, source)]
        if is_resume and not same:
            raise ConfigError(f"none of these sources is the one that this run was started on. {_KEEP}", "data.train")
        return dict.fromkeys(same[:1], old)
    if not is_resume:
        kept = {name: source for name, source in old["sources"].items() if name in sources}
        return {name: source for name, source in kept.items() if _is_same_or_rounded(source, sources[name])}
    if missing := [name for name in old["sources"] if name not in sources]:
        raise ConfigError(f"this run has a source {missing[0]!r}, which the list lacks. {_KEEP}", "data.train")
    return old["sources"]


def _check_source(
    then: RunInfo, now: RunInfo, task: Task, loader: DataLoader, key: str, *, is_jsonl: bool = False
) -> list[Change]:
    old, new = then.data, now.data
    if _is_same_data(old, new):
        return []
    if warning := _why_other_data_is_allowed(then, now, task, loader, is_jsonl=is_jsonl):
        return [Change("train/examples", _short_digest(old), _short_digest(new), warning)]
    if old["examples"] != new["examples"]:
        problem = f"this run was started with {old['examples']} examples, not {new['examples']}."
    else:
        problem = "the training examples are not those that this run was started with."
    raise ConfigError(f"{problem} {REFUSAL_ADVICE}", key)


def fork_offset(manifest: Manifest, batch_size: int, task: Task, loader: DataLoader, sample: list[Batch]) -> int:
    """Returns the loader's offset with which a fork of the same data and seed goes on at the next unseen example."""
    then = manifest.run
    if "sources" in then.data:
        return 0
    old_batch_size = then.config["batch_size"]
    old = then.data
    new = fingerprints.of_training_data(task, loader, sample, old_batch_size)
    is_same = _is_same_or_rounded(old, new) or _is_random(old, new, loader, batch_size)
    if not is_same or then.config["seed"] != loader.readers[0].seed:
        return 0
    return int(old.get("offset", 0) + manifest.step * (old_batch_size - batch_size))


def with_offset(data: DataFingerprint, offset: int) -> DataFingerprint:
    """elf 0.1 knows no offset and would read the wrong examples. The altered `sample` makes it refuse instead."""
    if not offset:
        return data
    altered = data.copy()
    altered["offset"] = offset
    altered["sample"] += f"{offset:+}"
    return altered


def continued_eval_sets(
    then: RunInfo, now: RunInfo, task: Task, loaders: Mapping[str, DataLoader]
) -> dict[str, EvalSetFingerprint]:
    """Returns the fingerprints to store from now on. A set that is still the same one keeps its old digest."""
    continued = dict(now.eval_sets)
    for prefix, new in now.eval_sets.items():
        old = then.eval_sets.get(prefix)
        if not old or old["digest"] == new["digest"] or _length(old) != _length(new):
            continue
        is_rounded = fingerprints.is_same_to_rounding(old.get("rough"), new.get("rough"))
        has_only_moved = old.get("covered") != new.get("covered") and old.get("sample") == new.get("sample")
        # A source with random values gives another fingerprint each time.
        if is_rounded or has_only_moved or fingerprints.of_eval_set(task, loaders[prefix], prefix) != new:
            continued[prefix] = old
    return continued


def of_eval_sets(then: RunInfo, now: RunInfo) -> list[Change]:
    changes = []
    for prefix, new in now.eval_sets.items():
        old = then.eval_sets.get(prefix, new)
        if old["digest"] != new["digest"]:
            sizes = "" if _length(old) == _length(new) else f" ({_length(old)} examples then, {_length(new)} now)"
            message = (
                f"the evaluation data of {prefix}/ is not what this run had before{sizes}, so later scores cannot be "
                "compared with earlier ones. A best checkpoint is kept for each."
            )
            changes.append(Change(f"{prefix}/examples", old["digest"], new["digest"], message))
    return changes


def of_transform(then: RunInfo, now: RunInfo, loader: DataLoader) -> list[Change]:
    old, new = then.transform, now.transform
    if not then.version or old == new or (old and new and fingerprints.is_sketch_near(old, new)):
        return []
    if old and new and _first_source(then) != _first_source(now):  # It was tried on other examples.
        return []
    if loader.global_generators.are_used and not then.checks_values:  # The run began without seeding them.
        return []
    if fingerprints.of_transform(loader) != new:
        message = (
            "the task's `transform` gives other values each time that it is called, so the resume is not exact. "
            "Draw random numbers from its `rng`."
        )
    else:
        message = f"the task's `transform` gives other examples than it did earlier in this run. {_IF_NOT_MEANT}"
    return [Change("transform", _digest(old), _digest(new), message)]


def of_constants(then: RunInfo, now: RunInfo) -> list[Change]:
    old, new = then.constants, now.constants
    if not then.version or _digest(old) == _digest(new):
        return []
    may_be_rounded = not _is_same_platform(then, now) or then.config["precision"] != now.config["precision"]
    if may_be_rounded and old and new and fingerprints.is_sketch_near(old, new):
        return []
    message = f"the task's `constants` are not those that this run had before. {_IF_NOT_MEANT}"
    return [Change("constants", _digest(old), _digest(new), message)]


def of_loss(
    manifest: Manifest,
    now: RunInfo,
    changed_keys: Sequence[str],
    trace: Callable[[int, str], LossFingerprint],
    probe: Callable[[], Sequence[float] | None],
) -> list[Change]:
    """Compares the traced model and loss. Where those differ, the numbers that they give decide.

    `trace` takes a number of rows and a precision. `probe` runs a step, so every host must call this.
    """
    old, new = manifest.run.loss, now.loss
    if not (old and new):
        return []
    if (old["rows"], old["precision"]) != (new["rows"], new["precision"]):
        with contextlib.suppress(Exception):  # Code that cannot run with the old settings is other code.
            new = trace(old["rows"], old["precision"])
    if hosts.broadcast(old["digest"] == new["digest"]):
        return []
    is_same_platform = _is_same_platform(manifest.run, now)
    before = manifest.probe
    after = probe() if before else None
    numbers = ""
    if before and after and len(before) == len(after):
        if _is_same_probe(before, after, tolerance=loss_tolerance(is_same_platform=is_same_platform)):
            if is_same_platform:
                console.say(
                    "  The code of the model or the loss has changed. On the last batch it gives the same numbers."
                )
            return []
        if not any(key.startswith(_MOVES_THE_PROBE) for key in changed_keys):
            numbers = _describe_probes(before, after)
    if not (is_same_platform or numbers):  # Other libraries and devices trace the same code in other ways.
        console.say("  elf cannot tell here whether the model and the loss are still the same.")
        return []
    message = f"the model or the loss is not the one that this run had before.{numbers} {_IF_NOT_MEANT}"
    return [Change("loss", old["digest"], new["digest"], message)]


def of_release(then: RunInfo, now: RunInfo, task: Task) -> list[Change]:
    """Returns the corrections that change how a run of elf 0.1 goes on."""
    if then.version or not (corrections := task._step_corrections()):
        return []
    message = f"this run was saved by elf 0.1, and goes on with a correction. {' '.join(corrections)}"
    return [Change("version", "0.1", now.version, message)]


def _why_other_data_is_allowed(
    then: RunInfo, now: RunInfo, task: Task, loader: DataLoader, *, is_jsonl: bool
) -> str | None:
    """Returns the warning with which the run may go on, although its training examples differ."""
    old, new = then.data, now.data
    if _is_random(old, new, loader, now.config["batch_size"]):
        return (
            "the training data gives other values each time that it is read, so the resume is not exact. "
            "Draw random numbers from the `rng` of the task's `transform`."
        )
    if _is_rounded(old, new):
        return "the task's `prepare` now gives slightly other numbers, so the run goes on the same to rounding only."
    if not then.version:
        reasons = list(task._data_corrections())
        if is_jsonl and old["examples"] == new["examples"] and then.element_spec != now.element_spec:
            reasons.append("elf 0.1 took the types of a .jsonl file's fields from its first rows.")
        if reasons:
            return f"this run goes on with other training examples than elf 0.1 gave it. {' '.join(reasons)}"
    return None


def _first_source(run: RunInfo) -> str | None:
    sources = run.config["data"]["train"]
    return sources[0]["name"] if isinstance(sources, list) else None


def _is_same_data(old: DataFingerprint, new: DataFingerprint) -> bool:
    if old["examples"] != new["examples"]:
        return False
    for before, after in ((old["whole"], new["whole"]), (old.get("rows"), new.get("rows"))):
        if before and after and before != after:
            return False
    if _are_wide(old, new):
        return old["wide_sample"] == new["wide_sample"]
    return old["sample"].removesuffix(f"{old.get('offset', 0):+}") == new["sample"]


def _is_rounded(old: DataFingerprint, new: DataFingerprint) -> bool:
    if old["examples"] != new["examples"]:
        return False
    if _are_wide(old, new):
        return fingerprints.is_same_to_rounding(old.get("wide_rough"), new.get("wide_rough"))
    return fingerprints.is_same_to_rounding(old.get("rough"), new.get("rough"))


def _is_same_or_rounded(old: DataFingerprint, new: DataFingerprint) -> bool:
    return _is_same_data(old, new) or _is_rounded(old, new)


def _are_wide(old: DataFingerprint, new: DataFingerprint) -> bool:
    return "wide_sample" in old and "wide_sample" in new


def _is_random(old: DataFingerprint, new: DataFingerprint, loader: DataLoader, batch_size: int) -> bool:
    if old["examples"] != new["examples"] or "wide_sample" not in new:
        return False
    return new["wide_sample"] != fingerprint.of_examples(fingerprints.training_sample(loader, batch_size))


def _with_later_keys(stored: Any, now: Any, defaults: Any) -> Any:
    """Returns a stored config with the default of each key that elf has gained since."""
    if not all(isinstance(section, Mapping) for section in (stored, now, defaults)):
        return stored
    filled = {key: _with_later_keys(value, now.get(key), defaults.get(key)) for key, value in stored.items()}
    return filled | {key: defaults[key] for key in now if key not in stored and key in defaults}


def _is_same_platform(then: RunInfo, now: RunInfo) -> bool:
    """Returns whether the same code would give the same bits as it did then."""
    is_same = (then.config["mesh"], then.platform, then.version) == (now.config["mesh"], now.platform, now.version)
    return is_same and then.is_deterministic and now.is_deterministic


def loss_tolerance(*, is_same_platform: bool) -> float:
    """Returns by what share rounding may move a loss. Other libraries or devices move it more."""
    return 1e-5 if is_same_platform else 2e-2


def _is_same_probe(before: Sequence[float], after: Sequence[float], tolerance: float) -> bool:
    # Near a minimum both numbers are mostly rounding errors, so a small difference never counts.
    pairs = zip(before, after, strict=True)
    return all(math.isclose(old, new, rel_tol=tolerance, abs_tol=tolerance / 100) for old, new in pairs)


def _describe_probes(before: Sequence[float], after: Sequence[float]) -> str:
    """Each phase has two numbers. It gives those of the first phase that differs."""
    starts = range(0, len(before), 2)
    at = next(at for at in starts if not _is_same_probe(before[at : at + 2], after[at : at + 2], 1e-5))
    return (
        f" On the last batch, the loss goes from {before[at]:.6g} to {after[at]:.6g}, "
        f"and the gradient's norm from {before[at + 1]:.6g} to {after[at + 1]:.6g}."
    )


def _digest(values: ValuesFingerprint | None) -> str | None:
    return values["digest"] if values else None


def _short_digest(data: DataFingerprint) -> str:
    return f"{data['examples']}-{(data['whole'] or data.get('wide_sample') or data['sample'])[:16]}"


def _length(eval_set: EvalSetFingerprint) -> int:
    return int(eval_set["digest"].partition("-")[0])
