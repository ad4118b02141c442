"""Exports a language model as a folder for transformers or for peft."""

import contextlib
import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from elf.cli import outputs
from elf.cli.flags import Overrides
from elf.cli.stored_run import stored_task
from elf.config.layers import Layers
from elf.config.schema import validate
from elf.errors import ConfigError, listing
from elf.redaction import redacted
from elf.rundir import export as arrays_file
from elf.rundir import records, weights
from elf.rundir.directory import RunDir, StepDir
from elf.rundir.manifest import Manifest, read_manifest
from elf.storage import files
from elf.trainer.config import TaskConfig
from elf.trainer.datasets import FROM_PYTHON

_RECORD = "elf_export.json"
"""It says where the export came from, and lists its files. A later export replaces those and no others."""
_UNFINISHED = ".unfinished"


def export(
    rundir: RunDir, form: str, out: Path, name: str | None, step: weights.Step, overrides: Overrides
) -> tuple[str, int]:
    """Writes the folder, and returns the name and the step of the weights."""
    replaced = _earlier_export(out)
    outputs.check(out, None, [rundir])

    def read(folder: StepDir) -> tuple[str, int, Mapping[str, Any]]:
        manifest = read_manifest(folder)
        config = _config_of(rundir, manifest, overrides)
        with config.in_use():
            task, _ = stored_task(validate(TaskConfig, config.values["task"]), folder.rundir)
        if form == "peft":
            _check_is_adapter(rundir, manifest)
        resolved = weights.resolve_name(name, manifest)
        stored = weights.read_unmerged(folder, manifest, resolved)
        params = {key.removeprefix("params/"): array for key, array in stored.items()}
        frozen = {key.removeprefix("raw/params/") for key in manifest.frozen.names} if manifest.frozen else set()
        return resolved, manifest.step, task.export(form, params, frozen)

    name, number, contents = weights.read_step(rundir.path, step, read)
    _write(out, contents, replaced, {"format": form, "weights": name, "step": number})
    return name, number


def _config_of(rundir: RunDir, manifest: Manifest, overrides: Overrides) -> Layers:
    """Returns the checkpoint's config. A language model that was passed from Python has left its options in the run."""
    values = manifest.run.config
    options_file = rundir.task_files / "task.json"
    if values["task"]["name"] == FROM_PYTHON and files.exists(options_file):
        values = values | {"task": json.loads(options_file.read_bytes())}
    config = dataclasses.replace(rundir.read_config(), values=values).overridden(overrides)
    if values["task"]["name"] == FROM_PYTHON:  # Only the flags can say what it was.
        values = values | {"task": config.values["task"]}
    if redacted(config.values) != redacted(values):
        raise ConfigError("an export is the run's own model, so a --config flag can only give a value of it again.")
    return config


def _check_is_adapter(rundir: RunDir, manifest: Manifest) -> None:
    config = manifest.run.config
    if not config.get("lora"):
        raise ConfigError("--format=peft writes adapters, and this run has no `lora`. Use --format=huggingface.")
    starts = [config, *(start.get("config", {}) for start in records.read(rundir.history_file))]
    if "init.from" in manifest.run.origins or any(start.get("init") for start in starts):
        raise ConfigError(
            "peft would put the adapters on the weights of task.pretrained, and this run took its weights from "
            "init.from. Use --format=huggingface, which merges the adapters in."
        )


def _earlier_export(out: Path) -> list[str]:
    """Returns the files of the export that is in the folder. It refuses a folder that holds anything but one."""
    if out.suffix.lower() in arrays_file.SUFFIXES or (files.exists(out) and not out.is_dir()):
        raise ConfigError(f"--out is {out}, but with --format it must be a folder.")
    present = {name for name in files.names_in(out) if not name.startswith(".")}
    if not present:
        return []
    try:
        return [name for name in json.loads((out / _RECORD).read_bytes())["files"] if (out / name).exists()]
    except (OSError, ValueError, KeyError, TypeError):
        problem = f"{out} holds {listing(sorted(present), 3)}, which elf did not export. Give --out a new folder."
        raise ConfigError(problem) from None


def _write(out: Path, contents: Mapping[str, Any], replaced: list[str], origin: Mapping[str, Any]) -> None:
    """Writes all files aside, and only then swaps them in. So a failure leaves the earlier export whole."""
    if foreign := sorted(files.names_in(out).intersection(contents).difference(replaced)):
        raise ConfigError(f"{out} holds {listing(foreign, 3)}, which elf did not export. Give --out a new folder.")
    record = json.dumps({**origin, "files": list(contents)}, indent=2).encode()
    contents = {_RECORD: record, **contents}
    aside = out / _UNFINISHED
    try:
        for name, content in contents.items():
            if isinstance(content, bytes):
                with files.atomic_write(aside / name) as unfinished:
                    unfinished.write_bytes(content)
            else:
                arrays_file.write(aside / name, content, notes={"format": "pt"})  # transformers asks for this note.
        # The config goes first and comes last, so that a kill leaves no folder that loads a mix of two exports.
        with files.accessing(out):
            for name in reversed(replaced):
                (out / name).unlink()
            for name in contents:
                (out / name).parent.mkdir(parents=True, exist_ok=True)
                (aside / name).rename(out / name)
    except OSError as error:
        raise ConfigError(f"cannot write {out}: {error.strerror}.") from None
    finally:
        with contextlib.suppress(OSError), files.accessing(aside, passing=FileNotFoundError):
            files.remove_tree(aside)
