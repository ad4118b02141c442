"""Turns what earlier releases stored into today's form, as it is read. No other file knows of those releases."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from elf.redaction import redacted

_BEFORE_0_3 = ("0.1.0", "0.2.0")
_SAMPLED_BY_0_2 = 32
_CHANGED_DEFAULTS: dict[str, tuple[Any, Any]] = {
    "deterministic": (False, "auto"),
    "accumulation.mode": ("fused", "auto"),
    "optimizer.freeze_statistics": (False, True),
    "ema.collections": (None, ["batch_stats"]),
}
"""The default before 0.3 and since, by the dotted key."""


def facts(stored: Mapping[str, Any], file_format: int) -> Mapping[str, Any]:
    """Returns the `facts` of a manifest as format 3 has them."""
    if file_format >= 3:
        return stored
    config, data = stored["config"], stored["data"]
    sources = data.get("sources", {"": data})
    devices = stored["platform"].get("devices", "")
    return {
        **dict.fromkeys(("literal_keys", "row", "total_steps")),
        "version": "0.1.0",
        "divergence": {},
        "deterministic": bool(config.get("deterministic")) or "cpu" in devices or "TPU" in devices,
        **stored,
        "class_names": stored.get("class_names") or {"label": stored.get("classes")},
        "libraries": {},
        "data": {name: _training_source(source, config["batch_size"]) for name, source in sources.items()},
        "offset": data.get("offset", 0),
        "eval_sets": {prefix: _eval_set(each) for prefix, each in stored.get("eval_sets", {}).items()},
        "constants": None,
        "described": None,
        "origins": {},
        "kept_steps": [],
        "checks_values": False,
        "mixes_rows": None,
        "config": redacted(config_of_old_run(config)),
    }


def config_of_old_run(stored: dict[str, Any]) -> dict[str, Any]:
    """Returns a stored config with the value that a run from before 0.3 had for each key that it lacks."""
    data = stored.get("data")
    if not isinstance(data, Mapping) or "rgb_fields" in data:
        return stored
    config = stored | {"data": {**data, "rgb_fields": ["*"]}}
    if _is_text_recipe(config.get("task")):
        config["task"] = {"truncate": True, **config["task"]}
    return config


def config_to_compare(stored: dict[str, Any], version: str, now: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a checkpoint's config, in which a default that has changed since does not count as the user's change."""
    if version not in _BEFORE_0_3:
        return stored
    config = copy.deepcopy(stored)
    for key, (old_default, new_default) in _CHANGED_DEFAULTS.items():
        *sections, name = key.split(".")
        then, present = config, now
        for section in sections:
            then, present = then.get(section) or {}, present.get(section) or {}
        if (then.get(name, old_default), present.get(name)) == (old_default, new_default) and then:
            then[name] = new_default
    return config


def may_compute_otherwise(version: str, config: Mapping[str, Any], *, is_affected: bool) -> bool:
    """Returns whether a correction since that release may change this run's loss, although nobody has touched it.

    `is_affected` says that it has frozen statistics, or draws from a global generator.
    """
    has_corrected_step = is_affected or config["precision"] != "float32"
    return version in _BEFORE_0_3 and has_corrected_step


def may_read_otherwise(
    version: str, config: Mapping[str, Any], source: Mapping[str, Any], examples_now: int, is_prepared: bool
) -> bool:
    """Returns whether that release may have made other examples of the same files. `source` is their fingerprint.

    0.1 could reuse a stale result of `prepare`, and guessed a .jsonl file's types. 0.2 decoded some fields otherwise.
    Both could double a tokenizer's first and last tokens, and found other replies in some chats.
    """
    task = config["task"]
    if version in _BEFORE_0_3 and _is_text_recipe(task) and task["tokenizer"] not in (None, "characters", "bytes"):
        return True
    has_same_count = source["examples"] == examples_now
    if version == "0.1.0" and (is_prepared or (has_same_count and ".jsonl" in str(config["data"]["train"]))):
        return True
    return version in _BEFORE_0_3 and has_same_count and not source["whole"]


def lacks_scores(version: str) -> bool:
    """Returns whether that release stored neither a checkpoint's scores nor the data that they were measured on."""
    return version == "0.1.0"


def had_other_arrays(fingerprint: Mapping[str, Any], digest_now: Callable[[], str | None]) -> bool:
    """Returns whether the one digest that an earlier release had of a source's arrays differs from theirs now."""
    then = fingerprint.get("whole") or ""
    now = digest_now() if then else None
    return bool(now and not now.startswith(then))


def checksum_terms(words: Any, indices: Any) -> list[Any]:
    """Formats 1 and 2 store the sum of these as an array's checksum, which is a number there."""
    return [words * (np.uint32(2) * indices + np.uint32(1))]


def _is_text_recipe(task: Any) -> bool:
    """Returns whether a stored `task` section has the options of `lm` or of `flow`, as a subclass's has too."""
    names = task.keys() if isinstance(task, Mapping) else set()
    return {"tokenizer", "text_key", "loss_chunk"} <= names or {"tokenizer", "pad_token", "latent_std"} <= names


def _training_source(stored: Mapping[str, Any], batch_size: int) -> dict[str, Any]:
    """0.1 sampled one batch at most. A fork's offset follows the digest of that."""
    sample, sampled = stored["sample"], min(batch_size, _SAMPLED_BY_0_2)
    if "wide_sample" in stored:
        sample, sampled = stored["wide_sample"], _SAMPLED_BY_0_2
    digest = f"{stored['examples']}-{(stored['whole'] or sample)[:16]}"
    return _fingerprint(digest, sample, sampled, stored["whole"])


def _eval_set(stored: Mapping[str, Any]) -> dict[str, Any]:
    whole = stored["digest"].partition("-")[2] if stored.get("covered") is None else None
    return _fingerprint(stored["digest"], stored["sample"], 8, whole)


def _fingerprint(digest: str, sample: str, sampled: int, whole: str | None) -> dict[str, Any]:
    examples = int(digest.partition("-")[0])
    unknown: dict[str, Any] = {"basis": None, "is_whole": False, "fields": {}, "sizes": {}}
    return {"digest": digest, "examples": examples, "sample": sample[:16], "sampled": sampled, "whole": whole} | unknown
