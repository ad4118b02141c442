"""The folder of elf's caches on this machine. It is private, since it holds copies of data that others may not read."""

import contextlib
import os
import stat
from pathlib import Path


def user_cache() -> Path:
    """Returns the folder, after making it."""
    folder = Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"), "elf").absolute()
    _close_unless_shared(folder)
    return make_private_folder(folder)


def make_private_folder(folder: Path) -> Path:
    """Makes a local folder that only its owner can enter. One that is there already stays as open as it is."""
    with contextlib.suppress(OSError):  # Whatever then writes there says what is wrong.
        if not folder.exists():
            folder.mkdir(mode=0o700, parents=True)
    return folder


def _close_unless_shared(folder: Path) -> None:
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
