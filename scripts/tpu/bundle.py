"""The archive that each worker gets: elf, the current directory, and the scripts that install and start them."""

from __future__ import annotations

import io
import os
import shlex
import subprocess
import tarfile
from pathlib import Path

from scripts.tpu.console import Refusal
from scripts.tpu.options import Options

NAME = "elf-run.tgz"
_ELF = Path(__file__).resolve().parents[2]


def scripts(options: Options) -> dict[str, str]:
    """Returns the text of each script, by its name. They run in ~/elf-run, and hold no variable's value."""
    train = shlex.join(options.train)
    return {
        "install.sh": f"{options.install}\n",
        "start.sh": f"""\
cd project || exit
../venv/bin/python ../elf/train.py {train} &
echo $! >../pid
wait $!
echo $? >../exit.new
mv ../exit.new ../exit
kill -s KILL 0 # Whatever the run left behind might hold on to the TPU.
""",
        "is_worth_restarting.sh": f"""\
cd project || exit
PYTHONPATH=../elf${{PYTHONPATH:+:$PYTHONPATH}} ../venv/bin/python -m elf.cli.restart "$1" {train}
""",
    }


def pack(options: Options, folder: Path) -> Path:
    """Writes the archive into the folder and returns its path. It is made once, so every restart runs the same code."""
    path = folder / NAME
    path.touch(0o600)  # It may hold secrets, and scp gives its copy the same mode.
    variables = "".join(f"export {name}={shlex.quote(os.environ[name])}\n" for name in options.env)
    with tarfile.open(path, "w:gz", compresslevel=1) as archive:
        for name, source in (("elf", _ELF), ("project", Path.cwd())):
            archive.add(source, name, recursive=False)
            for entry in _entries(source):
                try:
                    archive.add(source / entry, f"{name}/{entry}")
                except OSError as error:
                    raise Refusal(f"cannot ship {source / entry}: {error}. Fix that, or move it away.") from None
        for name, text in {**scripts(options), "variables.sh": variables}.items():
            _add_private_file(archive, name, os.fsencode(text))
    return path


def _entries(folder: Path) -> list[str]:
    """Returns the files that git does not ignore. Without git, it returns all but hidden entries and runs/."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    try:
        listing = subprocess.check_output(command, cwd=folder, stderr=subprocess.DEVNULL)
    except (FileNotFoundError, subprocess.CalledProcessError):
        return [name for name in os.listdir(folder) if not name.startswith(".") and name != "runs"]
    return [name for name in os.fsdecode(listing).split("\0") if name and (folder / name).exists()]


def _add_private_file(archive: tarfile.TarFile, name: str, content: bytes) -> None:
    header = tarfile.TarInfo(name)
    header.size = len(content)
    header.mode = 0o600
    header.mtime = 24 * 3600  # tar warns about a time of 0.
    archive.addfile(header, io.BytesIO(content))
