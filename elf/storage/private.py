"""Keeps other users out of the caches, which hold copies of data that they may have no right to read."""

import contextlib
import os
import stat
from pathlib import Path


def make_folder(folder: Path) -> Path:
    """Makes a local folder that only its owner can enter. One that is there already stays as open as it is."""
    with contextlib.suppress(OSError):  # Whatever then writes there says what is wrong.
        if not folder.exists():
            folder.mkdir(mode=0o700, parents=True)
    return folder


def close_unless_shared(folder: Path) -> None:
    """Makes a folder private if it is open only because a plain `mkdir` leaves it so. A link is left alone."""
    with contextlib.suppress(OSError):
        status = folder.lstat()
        mode = stat.S_IMODE(status.st_mode)
        is_own = (status.st_uid, status.st_gid) == (os.getuid(), os.getgid())
        if is_own and stat.S_ISDIR(status.st_mode) and (mode == 0o755 or (mode == 0o775 and _umask() == 0o002)):
            folder.chmod(0o700)


def _umask() -> int:
    mask = os.umask(0o077)  # It can be read only by setting it.
    os.umask(mask)
    return mask
