"""`elf export`."""

from collections.abc import Sequence
from typing import Any

from elf import console
from elf.cli.flags import Flags
from elf.errors import ConfigError
from elf.rundir.directory import StepDir
from elf.storage import paths

USAGE = "Usage: elf export --workdir=runs/a --out=model.safetensors [--weights=posthoc:0.07] [--step=best]"


def main(arguments: Sequence[str]) -> None:
    flags = Flags(USAGE)
    flags.text("workdir", "The run to read. Neither its task's code nor its data is needed.", required=True)
    flags.text("out", "The .safetensors or .npz file to write.", required=True)
    flags.weights_and_step()
    values = flags.parse(arguments, takes_overrides=False)

    import jax

    from elf.rundir import export, weights
    from elf.rundir.manifest import read_manifest

    jax.config.update("jax_platforms", "cpu")  # Orbax starts a backend, and a live run may hold the accelerators.

    def read(folder: StepDir) -> tuple[str, int, dict[str, Any]]:
        manifest = read_manifest(folder)
        name = weights.resolve_name(values.weights, manifest)
        return name, manifest.step, weights.read_variables(folder, manifest, name)

    out = paths.parse(values.out)
    if out.suffix.lower() not in export.SUFFIXES:
        raise ConfigError(f"--out is {values.out!r}. It must end in {' or '.join(export.SUFFIXES)}.")
    name, step, variables = weights.read_step(values.workdir, values.step, read)
    arrays = export.named(variables)
    export.write(out, arrays, notes={"weights": name, "step": str(step)})
    console.say(f"Wrote {len(arrays)} arrays, the weights {name} of step {step}, to {out}.")
