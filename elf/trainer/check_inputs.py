"""Checks a run's config and data against the checkpoint that it starts at, before anything is compiled."""

import dataclasses
from collections.abc import Sequence

from elf.diagnostics import changes, fingerprints
from elf.diagnostics.changes import Change
from elf.diagnostics.fingerprints import Match
from elf.errors import ConfigError, on_all_hosts
from elf.rundir import upgrade
from elf.rundir.manifest import Manifest, RunInfo
from elf.task import hook
from elf.trainer.config import Config
from elf.trainer.inputs import Inputs

# A resume does not read these again. A fork may have other data, which would hide another tokenizer or encoder.
_ORIGINS_OF_A_RESUME = ("task.pretrained", "init.from")
_ORIGINS_OF_A_FORK = ("task.pretrained", "task.tokenizer", "task.encoder")
_INHERITED_KEYS = ("lora.alpha", "lora.rank", "data.rgb_fields", "task.pad_token", "task.truncate")


@dataclasses.dataclass(frozen=True)
class Comparison:
    """What is known so far of how a job differs from its checkpoint. A job without one has the defaults."""

    run: RunInfo | None = None
    """What that checkpoint says of its run."""
    sources: dict[str, changes.Continued] = dataclasses.field(default_factory=dict)
    """The training sources that go on from the checkpoint, by their names."""
    has_same_examples: bool = False
    """Whether those are all of the checkpoint's sources, with the same content and the same seed."""
    changes: Sequence[Change] = ()
    """The changes that the user has to accept."""
    corrections: Sequence[Change] = ()
    """Those that may be elf's own since the checkpoint's release."""

    def has(self, match: Match) -> bool:
        return any(source.match is match for source in self.sources.values())


def compare(config: Config, inputs: Inputs, now: RunInfo, then: RunInfo, *, is_resume: bool) -> Comparison:
    """Compares all that needs no device. A fork may have other data, and starts each such source anew."""
    is_prepared = bool(hook(inputs.task, "prepare"))
    has_same_seed = then.config["seed"] == config.seed
    sources = changes.continued_sources(then, now, inputs.train, is_prepared=is_prepared) if has_same_seed else {}
    same = {name: source for name, source in sources.items() if source.match is not Match.OTHER}
    has_same_examples = len(same) == len(then.data)
    found = changes.of_origins(then, now, _ORIGINS_OF_A_RESUME if is_resume else _ORIGINS_OF_A_FORK)
    found += _of_lora_scale(config, then)
    if has_same_examples and list(then.data) == list(now.data) and not inputs.is_described_at_random:
        found += changes.of_description(then, now, is_rounded=any(s.match is not Match.SAME for s in same.values()))
    if not is_resume:
        return Comparison(then, same, has_same_examples, found)

    def may_be_corrected(name: str) -> bool:
        examples = now.data[name]["examples"]
        return upgrade.may_read_otherwise(then.version, then.config, sources[name].old, examples, is_prepared)

    of_data = changes.of_training_data(then, now, sources)
    if len(sources) == len(then.data) and all(map(may_be_corrected, sources.keys() - same.keys())):
        return Comparison(then, sources, has_same_examples, found, corrections=of_data)
    return Comparison(then, sources, has_same_examples, [*found, *of_data])


def refuse(found: Sequence[Change], manifest: Manifest, *, is_resume: bool) -> None:
    """Raises for the first of these changes, if there is any."""
    if not found:
        return
    flag = "give --accept_changes (accept_changes=True from Python)"
    advice = f"Put it back, or {flag} to fork with the change."
    if is_resume:
        advice = (
            f"Put it back, or use a new workdir; init.from starts that from these weights. To go on with the change, "
            f"{flag}. The checkpoint of step {manifest.step} is then kept for good."
        )
    raise on_all_hosts(ConfigError(f"{found[0].problem} {advice}", found[0].key))


def is_sampled_only(comparison: Comparison, now: RunInfo) -> bool:
    """Returns whether any source could be compared only by its length and a few examples."""
    pairs = [(source.old, now.data[name]) for name, source in comparison.sources.items()]
    return not all(new["is_whole"] and fingerprints.are_comparable(old, new) for old, new in pairs)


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


def _of_lora_scale(config: Config, then: RunInfo) -> list[Change]:
    before = then.config.get("lora")
    if not (config.lora and before) or config.lora.alpha == before["alpha"]:
        return []
    problem = f"the adapters were trained with {before['alpha']:g}, and {config.lora.alpha:g} would rescale them."
    return [Change("lora.alpha", before["alpha"], config.lora.alpha, problem, "lora.alpha")]
