"""How a run differs from the checkpoint that it starts at, as far as that shows without running the model.

In each comparison, `then` is what the checkpoint stores and `now` describes this process.
"""

import dataclasses
import functools
import importlib.metadata
import json
import os
import platform
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

import elf
from elf import trees
from elf.config.schema import Section, show
from elf.data import batches, comparing, fingerprint
from elf.data.batches import DataState
from elf.data.comparing import Match
from elf.data.loader import DataLoader
from elf.errors import ConfigError, on_all_hosts
from elf.redaction import redacted
from elf.rundir import upgrade
from elf.rundir.checkpoints import checksums
from elf.rundir.manifest import Manifest, RunInfo
from elf.task import hook
from elf.trainer.config import Config
from elf.trainer.inputs import Inputs

REFUSAL_ADVICE = "Put it back, or use a new workdir with init.from set to this one, to start from its weights."
# A resume does not read these again. A fork may have other data, which would hide another tokenizer or encoder.
_ORIGINS_OF_A_RESUME = ("task.pretrained", "init.from")
_ORIGINS_OF_A_FORK = ("task.pretrained", "task.tokenizer", "task.encoder")
_INHERITED_KEYS = ("lora.alpha", "lora.rank", "data.rgb_fields", "task.pad_token", "task.truncate")


class Change(NamedTuple):
    """A change of the task or the data. It gets a place in the run's history, under its name."""

    name: str
    before: Any
    now: Any
    problem: str
    key: str = ""
    """The key of the config that it concerns, if there is one."""


class _Continued(NamedTuple):
    """A training source that the checkpoint had too."""

    old_name: str
    match: Match


@dataclasses.dataclass(frozen=True, kw_only=True)
class Comparison:
    """How a run differs from its checkpoint, and where its data goes on. A run without one has the defaults."""

    data_state: DataState
    eval_sets: Mapping[str, Mapping[str, Any]]
    """The fingerprints to store from now on. A set that is still the same one keeps its digest."""
    checkpoint: Manifest | None = None
    is_resume: bool = False
    matches: Sequence[Match] = ()
    """How each training source that goes on compares with the checkpoint's."""
    has_same_examples: bool = False
    """Whether all of the checkpoint's sources go on, with the same content and the same seed."""
    has_new_sources: bool = False
    is_sampled_only: bool = False
    """Whether any source could be compared only by its length and a few examples."""
    changes: Sequence[Change] = ()
    """The changes that the user has to accept."""
    corrections: Sequence[Change] = ()
    """Those that may be elf's own since the checkpoint's release."""
    changed_eval_sets: Sequence[Change] = ()

    @property
    def has_same_loss(self) -> bool:
        """Whether the losses to come can be compared with the earlier ones."""
        return self.has_same_examples and not (self.has_new_sources or self.changes or self.corrections)


def describe_run(config: Config, inputs: Inputs, mesh: Mesh) -> RunInfo:
    """Returns what a checkpoint stores of the config, the data and the machine, for a later start to compare."""
    return RunInfo(
        version=elf.__version__,
        platform=_platform(mesh),
        config=inputs.stored_config,
        class_names=inputs.class_names,
        data=comparing.fingerprints(inputs.train),
        eval_sets={prefix: comparing.fingerprints(loader)[""] for prefix, loader in inputs.evals.items()},
        described=inputs.described,
        origins=_origins(redacted(config.plain())),
        libraries=_libraries(),
    )


def digest_of_constants(constants: trees.Tree) -> str:
    return fingerprint.of_examples([checksums(trees.flatten(constants))])[:16]


def compare(
    config: Config, inputs: Inputs, now: RunInfo, checkpoint: Manifest | None, *, is_resume: bool
) -> Comparison:
    """Compares all that needs no device. A fork may have other data, and starts each such source anew."""
    first_state = functools.partial(batches.first_state, inputs.train, config.batch_size, is_fork=not is_resume)
    if not checkpoint:
        return Comparison(data_state=first_state(None, {}), eval_sets=now.eval_sets)
    then = checkpoint.run
    sources = _continued_sources(then, now, inputs) if then.config["seed"] == config.seed else {}
    same = {name: source for name, source in sources.items() if source.match is not Match.OTHER}
    has_same_examples = len(same) == len(then.data)

    found = _of_origins(then, now, _ORIGINS_OF_A_RESUME if is_resume else _ORIGINS_OF_A_FORK)
    found += _of_lora_scale(config, then)
    if has_same_examples and list(then.data) == list(now.data) and not inputs.is_described_at_random:
        found += _of_description(then, now, is_rounded=any(s.match is not Match.SAME for s in same.values()))

    corrections: list[Change] = []
    eval_sets = now.eval_sets
    if is_resume:
        may_be_ours = _may_be_corrected(then, now, sources, inputs)
        (corrections if may_be_ours else found).extend(_of_training_data(then, now, sources))
        eval_sets = _continued_eval_sets(then, now, inputs)
    else:
        sources = same

    pairs = [(then.data[source.old_name], now.data[name]) for name, source in sources.items()]
    return Comparison(
        data_state=first_state(checkpoint.state_dicts["data"], {s.old_name: name for name, s in sources.items()}),
        eval_sets=eval_sets,
        checkpoint=checkpoint,
        is_resume=is_resume,
        matches=[source.match for source in sources.values()],
        has_same_examples=has_same_examples,
        has_new_sources=len(sources) < len(now.data),
        is_sampled_only=not all(new["is_whole"] and comparing.are_comparable(old, new) for old, new in pairs),
        changes=found,
        corrections=corrections,
        changed_eval_sets=_of_eval_sets(then, eval_sets),
    )


def refuse(comparison: Comparison) -> None:
    """Raises for the first change that the user would have to accept, if there is any."""
    if not (comparison.checkpoint and comparison.changes):
        return
    flag = "give --accept_changes (accept_changes=True from Python)"
    advice = f"Put it back, or {flag} to fork with the change."
    if comparison.is_resume:
        advice = (
            f"Put it back, or use a new workdir; init.from starts that from these weights. To go on with the change, "
            f"{flag}. The checkpoint of step {comparison.checkpoint.step} is then kept for good."
        )
    change = comparison.changes[0]
    raise on_all_hosts(ConfigError(f"{change.problem} {advice}", change.key))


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


def with_inherited_keys(config: Config, then: RunInfo) -> Config:
    """Returns the config with the checkpoint's value for each key that gave the weights their meaning and is unset."""
    for key in _INHERITED_KEYS:
        section_name, _, name = key.partition(".")
        section, stored = getattr(config, section_name), then.config.get(section_name)
        if not (section and stored and stored.get("name") == getattr(section, "name", None)):
            continue
        if name in stored and name not in section.model_fields_set:
            config = config.model_copy(update={section_name: section.model_copy(update={name: stored[name]})})
    return config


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


def default_config(config: Config, now: RunInfo) -> dict[str, Any]:
    """Returns the `defaults` for `of_config`. Those of the task are the options that the config leaves out."""
    defaults = Config.model_construct().plain()
    for key, section in config:
        if isinstance(section, Section) and defaults.get(key) is None:  # It is switched off by default.
            defaults[key] = section.model_construct().plain()
    written = config.task.model_fields_set if config.task else set()
    options = json.loads(json.dumps(now.config["task"]))
    return defaults | {"task": {name: value for name, value in options.items() if name not in written}}


def has_moved(then: RunInfo, now: RunInfo) -> bool:
    """Returns whether the devices or the libraries are other ones, so that the same code may round otherwise."""
    is_upgraded = any(now.libraries.get(name, version) != version for name, version in then.libraries.items())
    before, after = ((run.config["mesh"], run.platform, run.version) for run in (then, now))
    return is_upgraded or before != after


def of_constants(then: RunInfo, now: RunInfo) -> list[Change]:
    """Where they may have been rounded otherwise, it is left to the probe."""
    may_be_rounded = has_moved(then, now) or then.config["precision"] != now.config["precision"]
    if then.constants in (None, now.constants) or may_be_rounded:
        return []
    problem = "the task's `constants` are not those that this run had before."
    return [Change("constants", then.constants, now.constants, problem)]


def _matches(then: RunInfo, now: RunInfo, inputs: Inputs, old: Any, new: Any, loader: DataLoader, name: str) -> Match:
    """Compares the `old` and the `new` fingerprint of one of the loader's sources."""
    is_prepared = bool(hook(inputs.task, "prepare"))
    match = comparing.compare(old, new, loader, name, is_prepared=is_prepared, has_moved=has_moved(then, now))
    if match is Match.SAME and upgrade.had_other_arrays(old, lambda: comparing.digest_of_arrays(loader, name)):
        return Match.OTHER
    return match


def _continued_sources(then: RunInfo, now: RunInfo, inputs: Inputs) -> dict[str, _Continued]:
    """Returns the sources that the checkpoint had, by their present names. A lone one may have joined a mixture."""

    def compared(old_name: str, name: str) -> _Continued:
        match = _matches(then, now, inputs, then.data[old_name], now.data[name], inputs.train, name)
        return _Continued(old_name, match)

    if "" in then.data and "" not in now.data:
        candidates = ((name, compared("", name)) for name in now.data)
        return next(({name: source} for name, source in candidates if source.match is not Match.OTHER), {})
    return {name: compared(name, name) for name in then.data if name in now.data}


def _may_be_corrected(then: RunInfo, now: RunInfo, sources: Mapping[str, _Continued], inputs: Inputs) -> bool:
    """Returns whether each source that differs may do so only because the checkpoint's release read it otherwise."""
    is_prepared = bool(hook(inputs.task, "prepare"))
    return len(sources) == len(then.data) and all(
        upgrade.may_read_otherwise(then.version, then.config, then.data[old], now.data[name]["examples"], is_prepared)
        for name, (old, match) in sources.items()
        if match is Match.OTHER
    )


def _of_training_data(then: RunInfo, now: RunInfo, sources: Mapping[str, _Continued]) -> list[Change]:
    found = []
    if len(sources) < len(then.data):
        lost = next(name for name in then.data if name not in sources)
        problem = f"this run has a source {lost!r}, which the list lacks. Weight 0 would keep it unused."
        if not lost:
            problem = "none of these sources is the one that this run was started on."
        found.append(Change("train/sources", list(then.data), list(now.data), problem, "data.train"))
    for name, (old_name, match) in sources.items():
        old, new = then.data[old_name], now.data[name]
        if match is not Match.OTHER:
            continue
        problem = "the training examples are not those that this run was started with."
        if old["examples"] != new["examples"]:
            problem = f"this run was started with {old['examples']} examples, not {new['examples']}."
        key = f"data.train.{list(now.data).index(name)}.source" if name else "data.train"
        found.append(Change("train/examples", old["digest"], new["digest"], problem, key))
    return found


def _continued_eval_sets(then: RunInfo, now: RunInfo, inputs: Inputs) -> dict[str, dict[str, Any]]:
    continued = {prefix: dict(new) for prefix, new in now.eval_sets.items()}
    for prefix, new in continued.items():
        old = then.eval_sets.get(prefix)
        if old and _matches(then, now, inputs, old, new, inputs.evals[prefix], "") is not Match.OTHER:
            new["digest"] = old["digest"]
    return continued


def _of_eval_sets(then: RunInfo, eval_sets: Mapping[str, Mapping[str, Any]]) -> list[Change]:
    changes = []
    for prefix, new in eval_sets.items():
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


def _of_description(then: RunInfo, now: RunInfo, *, is_rounded: bool) -> list[Change]:
    """Compares what `describe` gave for the same data. A run keeps its first `info`, so rounding does no harm."""
    if then.described in (None, now.described) or is_rounded or has_moved(then, now):
        return []
    problem = "the task's `describe` gives other values than before, and a run keeps the `info` that it began with."
    return [Change("describe", then.described, now.described, problem)]


def _origins(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keys that name what a run's weights are made from, where the config has them."""
    keys = (("init", "from"), ("task", "pretrained"), ("task", "tokenizer"), ("task", "encoder"))
    values = {f"{section}.{name}": (config.get(section) or {}).get(name) for section, name in keys}
    return {key: value for key, value in values.items() if value is not None}


def _of_origins(then: RunInfo, present: RunInfo, keys: Iterable[str]) -> list[Change]:
    """Compares these of the `_origins`. One that has been accepted before is no change."""
    found = []
    for key in keys:
        before, now = _origins(then.config).get(key), present.origins.get(key)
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


def _of_lora_scale(config: Config, then: RunInfo) -> list[Change]:
    before = then.config.get("lora")
    if not (config.lora and before) or config.lora.alpha == before["alpha"]:
        return []
    problem = f"the adapters were trained with {before['alpha']:g}, and {config.lora.alpha:g} would rescale them."
    return [Change("lora.alpha", before["alpha"], config.lora.alpha, problem, "lora.alpha")]


def _with_later_keys(stored: Any, now: Any, defaults: Any) -> Any:
    """Returns a stored config with the default of each key that elf has gained since."""
    if not all(isinstance(section, Mapping) for section in (stored, now, defaults)):
        return stored
    filled = {key: _with_later_keys(value, now.get(key), defaults.get(key)) for key, value in stored.items()}
    return filled | {key: defaults[key] for key in now if key not in stored and key in defaults}


def _platform(mesh: Mesh) -> dict[str, str]:
    versions = {name: importlib.metadata.version(name) for name in ("jax", "jaxlib", "flax", "optax")}
    return versions | {
        "devices": f"{mesh.size} x {mesh.devices.flat[0].device_kind}",
        "hosts": str(jax.process_count()),
    }


def _libraries() -> dict[str, str]:
    """Returns the version of each imported library, and the kind of processor. Any of them may change the rounding."""
    # Asking a lazy module for an attribute would import it.
    top_level = {name: module for name, module in list(sys.modules.items()) if "." not in name}
    versions = {name: getattr(module, "__dict__", {}).get("__version__") for name, module in top_level.items()}
    instructions = np.show_config(mode="dicts")["SIMD Extensions"].get("found", ())
    processor = " ".join([platform.machine(), *instructions])
    return {name: version for name, version in versions.items() if isinstance(version, str)} | {"processor": processor}
