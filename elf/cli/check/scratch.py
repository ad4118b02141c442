"""The folder under the workdir in which a check writes. The hosts' supervisors also leave their failures there."""

import contextlib
import json
import os
import secrets
import time
from pathlib import Path
from typing import NamedTuple

from elf.cli.check.messages import UsesScratch
from elf.errors import RunError
from elf.storage import files, paths

_REMOVAL_ATTEMPTS = 10
_REMOVAL_PAUSE_SECONDS = 0.5


class Failure(NamedTuple):
    check: str
    host: str
    cause: str


def new_name() -> str:
    return f"check-{secrets.token_hex(4)}"


def missing_parents(folder: Path) -> list[str]:
    """Returns the folders that would be made on the way to this one, from the innermost. A bucket needs none."""
    existing = paths.nearest_existing(folder)
    return [os.fspath(parent) for parent in folder.parents if existing in parent.parents] if existing else []


class Scratch:
    def __init__(self, place: UsesScratch) -> None:
        self.path = paths.parse(place.folder)
        self.run = self.path / "run"
        """The workdir of the trial run."""
        self._failures = self.path / "failures"
        self._new_parents = place.new_parents

    def try_writing(self) -> None:
        self._write(self.path / f"written-{secrets.token_hex(8)}", "")

    def post(self, failure: Failure) -> None:
        """Tells the other hosts of a failure. They may be waiting in a collective, where nothing else reaches them."""
        self._write(self._failures / f"{secrets.token_hex(8)}.json", json.dumps(failure))

    def posted(self) -> list[Failure]:
        posts = [file for file in files.children(self._failures) if file.suffix == ".json"]
        return [Failure(*json.loads(file.read_bytes())) for file in posts]

    def remove(self) -> None:
        """Removes the folder, and those that were made for it. Other hosts may still write there, or remove it too."""
        cause = "it keeps coming back"
        for _ in range(_REMOVAL_ATTEMPTS):
            if not files.exists(self.path):
                break
            with files.accessing(self.path):
                try:
                    files.remove_tree(self.path)
                except OSError as error:
                    cause = str(error)
                    time.sleep(_REMOVAL_PAUSE_SECONDS)
        else:
            raise RunError(f"cannot remove it ({cause}).")
        for parent in self._new_parents:
            with contextlib.suppress(OSError):  # A run may have started there meanwhile.
                os.rmdir(parent)

    def _write(self, file: Path, text: str) -> None:
        with files.atomic_write(file) as unfinished:
            unfinished.write_text(text, encoding="utf-8")
