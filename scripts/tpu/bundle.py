"""The archive that each worker gets: elf, the current directory, and the scripts that install and start them."""

from __future__ import annotations

import collections
import io
import os
import re
import shlex
import subprocess
import tarfile
from collections.abc import Iterator
from pathlib import Path

from scripts.tpu.console import Refusal, say
from scripts.tpu.options import WORKDIR_PROBLEM, Options

NAME = "elf-run.tgz"
_ELF = Path(__file__).resolve().parents[2]
_SECRET_NAME = re.compile(
    r".*\.(env|pem|key|p12|pfx|jks|ppk|keytab)|id_(rsa|dsa|ecdsa|ed25519).*"
    r"|(.*[._-])?(credentials|secrets?)(\.(json|ya?ml|toml))?",
    re.IGNORECASE,
)
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY-----")  # A service account's JSON file has one too.
_LARGEST_KEY_BYTES = 2**14
_MOST_LISTED = 30


def scripts(options: Options) -> dict[str, str]:
    """Returns the text of each script, by its name. They run in ~/elf-run, and hold no variable's value."""
    train = shlex.join(options.train)
    return {
        "install.sh": f"{options.install}\n",
        "start.sh": f"""\
cd project || exit
{_workdir_check(options)}../venv/bin/python ../elf/train.py {train} &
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


def _workdir_check(options: Options) -> str:
    """Returns lines that end the start with 2 if the workdir is on the worker's own disk. Only a worker can tell."""
    workdir = options.flag("workdir")
    if not workdir.startswith("/") or options.is_on_workers(workdir):
        return ""
    return f"""\
folder={shlex.quote(workdir)}
until [ -e "$folder" ]; do folder=$(dirname "$folder"); done
if [ "$(stat -L -c %d "$folder")" = "$(stat -c %d /)" ]; then
  echo {shlex.quote(f"error: nothing is mounted at {workdir}, {WORKDIR_PROBLEM}")}
  echo 2 >../exit
  exit
fi
"""


def pack(options: Options, project: list[str], folder: Path) -> Path:
    """Writes the archive into the folder and returns its path. It is made once, so every restart runs the same code."""
    path = folder / NAME
    path.touch(0o600)  # It may hold secrets, and scp gives its copy the same mode.
    variables = "".join(f"export {name}={shlex.quote(os.environ[name])}\n" for name in options.env)
    with tarfile.open(path, "w:gz", compresslevel=1) as archive:
        for name, source, entries in (("elf", _ELF, files_to_ship(_ELF)), ("project", Path.cwd(), project)):
            archive.add(source, name, recursive=False)
            for entry in entries:
                try:
                    archive.add(source / entry, f"{name}/{entry}", recursive=False)
                except OSError as error:
                    raise Refusal(f"cannot ship {source / entry}: {error}. Fix that, or move it away.") from None
        for name, text in {**scripts(options), "variables.sh": variables}.items():
            _add_private_file(archive, name, os.fsencode(text))
    return path


def files_to_ship(folder: Path) -> list[str]:
    """Returns what git tracks, and the other files that are not ignored, hidden, secret or part of a run."""
    try:
        return sorted(_files(folder))
    except OSError as error:
        raise Refusal(f"cannot ship {error.filename}: {error.strerror}. Fix that, or move it away.") from None


def show(project: list[str]) -> None:
    """Says what goes. In a large project, a folder stands for its files."""
    names = project
    if len(project) > _MOST_LISTED:
        counts = collections.Counter("".join(name.partition("/")[:2]) for name in project)
        names = [f"{name} ({count:,} files)" if count > 1 else name for name, count in counts.items()]
    say(f"shipping elf, and from {Path.cwd()}: {', '.join(names) or 'nothing'}.")


def _files(folder: Path) -> Iterator[str]:
    tracked = _git_files(folder, "--cached")
    others = _git_files(folder, "--others", "--exclude-standard")
    if tracked is None or others is None:
        tracked, others = [], os.listdir(folder)
    for name in [*tracked, *(name for name in others if not _is_private(folder, Path(name)))]:
        path = folder / name
        if path.is_dir() and not path.is_symlink():  # In git's list it is another repository, with rules of its own.
            yield from (f"{name.rstrip('/')}/{inner}" for inner in _files(path))
        elif path.is_file() or path.is_symlink():
            yield name


def _git_files(folder: Path, *flags: str) -> list[str] | None:
    """Returns None outside a repository."""
    if not any((parent / ".git").exists() for parent in (folder, *folder.parents)):
        return None
    try:
        listing = subprocess.check_output(["git", "ls-files", "-z", *flags], cwd=folder, stderr=subprocess.PIPE)
    except (OSError, subprocess.CalledProcessError) as error:  # Going on without it would ship what it ignores.
        cause = os.fsdecode(getattr(error, "stderr", b"")).strip() or error
        raise Refusal(f"git cannot list the files of {folder}: {cause}") from None
    return [name for name in os.fsdecode(listing).split("\0") if name.strip("./")]


def _is_private(folder: Path, name: Path) -> bool:
    """Returns whether an untracked entry stays here."""
    if name.parts[0] == "runs" or any(part.startswith(".") or part == "__pycache__" for part in name.parts):
        return True
    for part in (folder / part for part in (name, *name.parents) if part.name):
        is_run = (part / "history.jsonl").exists() and (part / "config.yaml").exists()
        if is_run or (part / "pyvenv.cfg").exists():
            return True
    path = folder / name
    if not path.is_file():
        return False
    is_small = path.stat().st_size <= _LARGEST_KEY_BYTES
    return bool(_SECRET_NAME.fullmatch(name.name) or (is_small and _PRIVATE_KEY.search(path.read_bytes())))


def _add_private_file(archive: tarfile.TarFile, name: str, content: bytes) -> None:
    header = tarfile.TarInfo(name)
    header.size = len(content)
    header.mode = 0o600
    header.mtime = 24 * 3600  # tar warns about a time of 0.
    archive.addfile(header, io.BytesIO(content))
