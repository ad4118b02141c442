"""Paths for Orbax and for buckets whose names are never read as patterns.

etils and fsspec expand `[`, `*` and `?` anywhere in a path. A workdir such as `widths=[256,256]` would then match
nothing, or another run.
"""

import contextlib
import fnmatch
import functools
import glob
import hashlib
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from etils.epath import gpath

# TensorStore splits a name at a backslash, needs UTF-8, and reserves .__lock. Orbax takes any gs:/ for a bucket.
_MISREAD_NAME = re.compile(r"\\|[\ud800-\udfff]|(\.__lock|gs:)$")


class LiteralPath(gpath.PosixGPath):
    def glob(self, pattern: str) -> Iterator[Self]:
        """Yields the paths below this one that match. Only `pattern` is a pattern."""
        first, _, rest = pattern.partition("/")
        try:
            children = [child for child in self.iterdir() if child != self and fnmatch.fnmatchcase(child.name, first)]
        except (FileNotFoundError, NotADirectoryError):
            return
        for child in children:
            if not rest:
                yield child
            elif glob.has_magic(rest):
                yield from child.glob(rest)
            elif (child / rest).exists():
                yield child / rest


class _LocalPath(LiteralPath):
    _uri_scheme = None  # Otherwise etils takes a local folder such as /gs or /s3 for a bucket.


def literal(path: str | os.PathLike[str]) -> LiteralPath:
    """Returns a local path in the form that Orbax must be given."""
    return _LocalPath(_readable(Path(os.path.realpath(path))))


def _readable(path: Path) -> Path:
    """Returns the same place by way of a link, if a name on the way to it would be misread."""
    odd = next((folder for folder in (path, *path.parents) if _MISREAD_NAME.search(folder.name)), None)
    if odd is None:
        return path
    link = Path(_links().name, hashlib.sha256(os.fsencode(odd)).hexdigest()[:16])
    link.parent.mkdir(mode=0o700, exist_ok=True)  # A cleaner may have removed it during a long run.
    with contextlib.suppress(FileExistsError):
        link.symlink_to(odd)
    return link / path.relative_to(odd)


@functools.cache
def _links() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="elf-links-")
