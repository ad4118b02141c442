"""Commands that train a preset and do nothing else, for a race."""

import sys
import tempfile

from scripts.reproduce._shared import data


def train_command(preset: str, folder: str, *flags: str) -> list[str]:
    """Returns a command that trains in a new run directory in `folder`, without evaluations, samples or saves."""
    keys = ["data.eval=null", "checkpoint.every=null", "sample=null"]
    if preset == "shakespeare":
        keys.append(f"data.train={data('tinyshakespeare') / 'input.txt'}")
    command = [sys.executable, "train.py", f"--config={preset}", f"--workdir={tempfile.mkdtemp(dir=folder)}"]
    return [*command, *(f"--config.{key}" for key in keys), *flags]
