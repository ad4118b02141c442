"""`elf export`."""

from collections.abc import Sequence
from typing import Any

from elf import console
from elf.cli.flags import Flags
from elf.errors import ConfigError, suggest
from elf.rundir.directory import StepDir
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
    values = flags.parse(arguments, takes_overrides=False)
    if values.format not in (None, *_FOLDER_FORMATS):
        hint = suggest(values.format, _FOLDER_FORMATS)
        raise ConfigError(f"--format is {values.format!r}. {hint} For one file, leave it out.")

    import jax

    from elf.rundir import export, weights
    from elf.rundir.manifest import read_manifest

    jax.config.update("jax_platforms", "cpu")  # Orbax starts a backend, and a live run may hold the accelerators.
    out = paths.parse(values.out)
    if values.format:
        from elf.cli.export import folders

        name, step = folders.export(values.workdir, values.format, out, values.weights, values.step)
        console.say(f"Wrote the weights {name} of step {step} to {out}, in the format {values.format}.")
        return

    def read(folder: StepDir) -> tuple[str, int, dict[str, Any]]:
        manifest = read_manifest(folder)
        name = weights.resolve_name(values.weights, manifest)
        return name, manifest.step, weights.read_variables(folder, manifest, name)

    if out.suffix.lower() not in export.SUFFIXES:
        suffixes = " or ".join(export.SUFFIXES)
        raise ConfigError(f"--out is {values.out!r}. It must end in {suffixes}. For a folder, give --format.")
    name, step, variables = weights.read_step(values.workdir, values.step, read)
    arrays = export.named(variables)
    export.write(out, arrays, notes={"weights": name, "step": str(step)})
    console.say(f"Wrote {len(arrays)} arrays, the weights {name} of step {step}, to {out}.")
