"""`elf export`."""

from collections.abc import Sequence
from typing import Any

from elf import console
from elf.cli import outputs
from elf.cli.flags import Flags
from elf.errors import ConfigError, suggest
from elf.rundir.directory import RunDir, StepDir
from elf.storage import paths

USAGE = """Usage: elf export --workdir=runs/a --out=model.safetensors [--weights=posthoc:0.07] [--step=best]
       elf export --workdir=runs/a --format=huggingface --out=FOLDER"""
_FOLDER_FORMATS = ("huggingface", "peft")


def main(arguments: Sequence[str]) -> None:
    flags = Flags(USAGE)
    flags.text("workdir", "The run to read. Its data is not needed, nor for one file its task's code.", required=True)
    flags.text("out", "The .safetensors or .npz file to write, or with --format the folder.", required=True)
    flags.text("format", "For an lm: huggingface gives a folder that transformers loads, and peft a LoRA adapter.")
    flags.weights_and_step()
    values = flags.parse(arguments)
    if values.overrides and not values.format:
        raise ConfigError(f"without --format no config is read, so --config.{values.overrides[0][0]} would do nothing.")
    if values.format not in (None, *_FOLDER_FORMATS):
        hint = suggest(values.format, _FOLDER_FORMATS)
        raise ConfigError(f"--format is {values.format!r}. {hint} For one file, leave it out.")

    import jax

    from elf.rundir import export, weights
    from elf.rundir.manifest import read_manifest

    jax.config.update("jax_platforms", "cpu")  # Orbax starts a backend, and a live run may hold the accelerators.
    out = paths.parse(values.out)
    rundir = RunDir.open(values.workdir) if values.format else RunDir(paths.parse(values.workdir))
    values.weights = values.weights or weights.default_name(values.workdir, values.step)
    if values.format:
        from elf.cli.export import folders

        name, step = folders.export(rundir, values.format, out, values.weights, values.step, values.overrides)
        console.say(f"Wrote the weights {name} of step {step} to {out}, in the format {values.format}.")
        return

    def read(folder: StepDir) -> tuple[str, int, dict[str, Any]]:
        manifest = read_manifest(folder)
        name = weights.resolve_name(values.weights, manifest)
        return name, manifest.step, weights.read_variables(folder, manifest, name)

    if out.suffix.lower() not in export.SUFFIXES:
        suffixes = " or ".join(export.SUFFIXES)
        raise ConfigError(f"--out is {values.out!r}. It must end in {suffixes}. For a folder, give --format.")
    outputs.check(out, outputs.Kind("an export", export.is_export), [rundir])
    name, step, variables = weights.read_step(values.workdir, values.step, read)
    arrays = export.named(variables)
    export.write(out, arrays, notes={"weights": name, "step": str(step)})
    console.say(f"Wrote {console.count_text(len(arrays), 'array')}, the weights {name} of step {step}, to {out}.")
