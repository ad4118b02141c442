"""Writes a run's weights as one file of named arrays, or as a folder in a format that its task knows."""

import contextlib
import json
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors.numpy

from elf import trees
from elf.data.config import FROM_PYTHON
from elf.errors import ConfigError, listing, suggest
from elf.redaction import redacted
from elf.rundir import records
from elf.rundir.checkpoints import read_manifest
from elf.rundir.directory import RunDir, StepDir
from elf.rundir.manifest import Manifest
from elf.rundir.warm_start import ARRAY_SUFFIXES
from elf.rundir.weights import Step, default_name, read_step, read_unmerged, read_variables, resolve_name
from elf.runs import outputs
from elf.runs.stored import checked_choice, stored_config, task_of
from elf.storage import access, files, npz, paths
from elf.storage.paths import PathLike
from elf.task import Task, Variables, hook

_FOLDER_FORMATS = ("huggingface", "peft")
_LARGEST_HEADER = 10**8  # This is the limit of the safetensors format.
_INDEX = "elf_export.json"
"""It says where a folder came from, and lists its files. A later export replaces those and no others."""
_UNFINISHED = ".unfinished"


def export(
    workdir: PathLike,
    out: PathLike,
    *,
    task: Task | None = None,
    format: str | None = None,
    weights: str | None = None,
    step: Step = None,
) -> None:
    """Writes a run's weights to `out`, a file that ends in `.safetensors` or `.npz`.

    With the `format` `"huggingface"` or `"peft"`, `out` is a folder for that library. Only then is the run's task
    needed, and `task` takes its place.

    `workdir` is the run's directory. `weights` and `step` choose the weights, as in `elf.load`. `out` must be new, or
    an earlier export, and nothing that the run reads.
    """
    weights, step = checked_choice(weights, step)
    if format is None:
        export_file(workdir, paths.parse(out), weights, step)
    else:
        export_folder(workdir, paths.parse(out), format, weights, step, task=task)


def export_file(workdir: PathLike, out: Path, name: str | None, step: Step) -> tuple[str, int, int]:
    """Returns the name and the step of the weights, and how many arrays they are. It needs only the checkpoint."""
    if out.suffix.lower() not in ARRAY_SUFFIXES:
        raise ConfigError(f"{out} must end in {' or '.join(ARRAY_SUFFIXES)}. For a folder, give a format.", "out")
    outputs.check(out, outputs.Kind("an export", _is_export), [RunDir(paths.parse(workdir))])
    name = name or default_name(workdir, step)

    def read(folder: StepDir) -> tuple[str, int, Variables]:
        manifest = read_manifest(folder)
        return resolve_name(name, manifest), manifest.step, read_variables(folder, manifest, name)

    resolved, number, variables = read_step(workdir, step, read)
    arrays = _named(variables)
    _write_arrays(out, arrays, notes={"weights": resolved, "step": str(number)})
    return resolved, number, len(arrays)


def export_folder(
    workdir: PathLike,
    out: Path,
    format: str,
    name: str | None,
    step: Step,
    overrides: Sequence[tuple[str, str]] = (),
    task: Task | None = None,
) -> tuple[str, int]:
    """Returns the name and the step of the weights."""
    if format not in _FOLDER_FORMATS:
        raise ConfigError(
            f"{format!r} is not valid. {suggest(format, _FOLDER_FORMATS)} For one file, leave it out.", "format"
        )
    rundir = RunDir.open(workdir)
    replaced = _earlier_export(out)
    outputs.check(out, None, [rundir])
    name = name or default_name(workdir, step)

    def read(folder: StepDir) -> tuple[str, int, Mapping[str, Any]]:
        manifest = read_manifest(folder)
        config = stored_config(rundir, overrides, manifest)
        _check_same_model(stored_config(rundir, (), manifest).values, config.values, manifest)
        exporter = task_of(rundir, config, task)
        if format == "peft" and hook(exporter, "export"):
            _check_is_adapter(rundir, manifest)
        stored = read_unmerged(folder, manifest, name)
        params = {key.removeprefix("params/"): array for key, array in stored.items() if key.startswith("params/")}
        frozen = {key.removeprefix("raw/params/") for key in manifest.frozen.names} if manifest.frozen else set()
        return resolve_name(name, manifest), manifest.step, exporter.export(format, params, frozen)

    resolved, number, contents = read_step(rundir.path, step, read)
    _write_folder(out, contents, replaced, {"format": format, "weights": resolved, "step": number})
    return resolved, number


def _check_same_model(stored: dict[str, Any], with_flags: dict[str, Any], manifest: Manifest) -> None:
    is_from_python = manifest.run.config["task"]["name"] == FROM_PYTHON
    if is_from_python and stored["task"]["name"] != with_flags["task"].get("name"):  # Only flags can say what it was.
        stored = stored | {"task": with_flags["task"]}
    if redacted(with_flags) != redacted(stored):
        raise ConfigError("an export is the run's own model, so a --config flag can only give a value of it again.")


def _check_is_adapter(rundir: RunDir, manifest: Manifest) -> None:
    config = manifest.run.config
    if not config.get("lora"):
        raise ConfigError("the format peft holds adapters, and this run has no `lora`. Use the format huggingface.")
    starts = [config, *(start.get("config", {}) for start in records.read(rundir.history_file))]
    if "init.from" in manifest.run.origins or any(start.get("init") for start in starts):
        raise ConfigError(
            "peft would put the adapters on the weights of task.pretrained, and this run took its weights from "
            "init.from. Use the format huggingface, which merges the adapters in."
        )


def _named(variables: Variables) -> dict[str, np.ndarray]:
    """Returns the arrays by name. A parameter's name leaves out `params`, and other collections are a prefix."""
    others = {name: tree for name, tree in variables.items() if name != "params"}
    if clashes := sorted(others.keys() & variables["params"].keys()):
        raise ConfigError(f"{clashes[0]!r} names both a collection and a layer, which an export cannot tell apart.")
    arrays = trees.flatten(variables["params"]) | trees.flatten(others)
    return {name: np.asarray(array, order="C") for name, array in arrays.items()}


def _write_arrays(path: Path, arrays: Mapping[str, np.ndarray], notes: dict[str, str]) -> None:
    """Writes the file atomically. An `.npz` file has the notes as the archive's comment."""
    with outputs.writing(path) as unfinished:
        if path.suffix.lower() == ".npz":
            npz.write(unfinished, arrays, json.dumps(notes).encode())
            return
        try:
            safetensors.numpy.save_file(dict(arrays), unfinished, notes)
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from None
        unfinished.chmod(unfinished.parents[1].stat().st_mode & 0o644)  # safetensors lets only the owner read it.


def _is_export(file: IO[bytes]) -> bool:
    """Returns whether `elf export` wrote this file. Its notes then say which weights and step it holds."""
    start = file.read(8)
    if start.startswith(b"PK\3\4"):
        notes = json.loads(zipfile.ZipFile(file).comment)
    else:
        header = file.read(min(int.from_bytes(start, "little"), _LARGEST_HEADER))
        notes = json.loads(header)["__metadata__"]
    return set(notes) == {"weights", "step"}


def _earlier_export(out: Path) -> list[str]:
    """Returns the files of the export that is in the folder. It refuses a folder that holds anything but one."""
    if out.suffix.lower() in ARRAY_SUFFIXES or (files.exists(out) and not out.is_dir()):
        raise ConfigError(f"with a format it must be a folder, and {out} names a file.", "out")
    present = {name for name in files.names_in(out) if not name.startswith(".")}
    if not present:
        return []
    try:
        return [name for name in json.loads((out / _INDEX).read_bytes())["files"] if (out / name).exists()]
    except (OSError, ValueError, KeyError, TypeError):
        raise _foreign_files(out, present) from None


def _foreign_files(out: Path, names: set[str]) -> ConfigError:
    return ConfigError(f"{out} holds {listing(sorted(names), 3)}, which elf did not export. Give a new folder.")


def _write_folder(out: Path, contents: Mapping[str, Any], replaced: list[str], origin: Mapping[str, Any]) -> None:
    """Writes all files aside, and only then swaps them in. So a failure leaves the earlier export whole."""
    if foreign := files.names_in(out).intersection(contents).difference(replaced):
        raise _foreign_files(out, foreign)
    index = json.dumps({**origin, "files": list(contents)}, indent=2).encode()
    contents = {_INDEX: index, **contents}
    aside = out / _UNFINISHED
    try:
        for name, content in contents.items():
            if isinstance(content, bytes):
                with files.atomic_write(aside / name) as unfinished:
                    unfinished.write_bytes(content)
            else:
                _write_arrays(aside / name, content, notes={"format": "pt"})  # transformers asks for this note.
        # The config goes first and comes last, so that a kill leaves no folder that loads a mix of two exports.
        with access.accessing(out):
            for name in reversed(replaced):
                (out / name).unlink()
            for name in contents:
                (out / name).parent.mkdir(parents=True, exist_ok=True)
                (aside / name).rename(out / name)
    except OSError as error:
        raise ConfigError(f"cannot write {out}: {error.strerror}.") from None
    finally:
        with contextlib.suppress(OSError), access.accessing(aside, passing=FileNotFoundError):
            files.remove_tree(aside)
