"""Adapts Orbax: it gets any of elf's paths in a form that it reads right, and reports a failure only once.

This file alone imports Orbax's private modules.
"""

import contextlib
import functools
import hashlib
import logging
import os
import posixpath
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import orbax.checkpoint as ocp

from elf.errors import ConfigError
from elf.storage import paths
from elf.storage.paths import is_remote

_AWS_ENDPOINT = re.compile(r"https://s3([.-][a-z]{2}-[a-z]+-\d)?\.amazonaws\.com/?")
# TensorStore splits a name at a backslash, needs UTF-8, and reserves .__lock. Orbax takes any gs:/ for a bucket.
_MISREAD_NAME = re.compile(r"\\|[\ud800-\udfff]|(\.__lock|gs:)$")
_QUIET_CALLS: list[object] = []
"""It has an entry for each call to Orbax that is under way, or that has failed."""


def path(folder: str | Path) -> Any:
    """Returns the folder in the form that Orbax must be given."""
    text = os.fspath(folder)
    if not is_remote(text):
        return _LocalPath(_readable(Path(os.path.realpath(text))))
    if text.startswith("s3://") or re.search("[?#]", text):
        _replace_functions()
    return paths._parse_bucket(text)


def atomicity(folder: Path) -> ocp.options.AtomicityOptions:
    """Returns how a save below this folder is committed: by a rename on a disk, and by a last file in a bucket."""
    path(folder)  # An Orbax that cannot be adapted is refused now, and not at the first save.
    modes = ocp.options.AtomicityMode
    return ocp.options.AtomicityOptions(mode=modes.COMMIT_FILE if is_remote(folder) else modes.AUTO)


@contextlib.contextmanager
def without_repeated_errors() -> Iterator[None]:
    """Wraps a call to Orbax whose exception the caller reports. Orbax's warnings always get through.

    When one read or write fails, Orbax abandons the others, and each would print a traceback. They may end at any later
    time, so after a failure those tracebacks stay hidden.
    """
    _install_filters()
    _QUIET_CALLS.append(call := object())
    yield
    _QUIET_CALLS.remove(call)


@functools.cache
def _install_filters() -> None:
    def is_shown(record: logging.LogRecord) -> bool:
        if not _QUIET_CALLS or record.levelno < logging.ERROR:
            return True
        if record.name == "asyncio":
            return not re.search("orbax|tensorstore", record.getMessage())
        return not (record.exc_info and "orbax" in record.pathname)

    def on_unraisable(unraisable: Any) -> None:
        code = getattr(unraisable.object, "cr_code", None)
        is_orbax_task = code is not None and "orbax" in code.co_filename
        is_abandoned = is_orbax_task or str(unraisable.exc_value) == "Event loop is closed"
        if not (_QUIET_CALLS and is_abandoned):
            other_hook(unraisable)

    other_hook, sys.unraisablehook = sys.unraisablehook, on_unraisable
    for name in ("absl", "asyncio"):
        logging.getLogger(name).addFilter(is_shown)


@functools.cache
def _replace_functions() -> None:
    """Orbax 0.12 refuses `s3://`, though TensorStore has a driver for it. It also cuts a `gs://` path at `?` or `#`."""
    try:
        from orbax.checkpoint._src.path import gcs_utils
        from orbax.checkpoint._src.serialization import tensorstore_utils

        normalize = tensorstore_utils._normalize_path
        uses_bucket_driver = tensorstore_utils._use_gcs_driver
        gcs_store = gcs_utils.get_kvstore_for_gcs
    except (ImportError, AttributeError) as error:
        raise ConfigError(
            f"Orbax {ocp.__version__} cannot be adapted to this bucket's path ({error}). "
            "In elf's checkout, run: pip install --constraint constraints.txt orbax-checkpoint"
        ) from None

    def normalize_any(text: str) -> str:
        if text.startswith("s3://"):
            return "s3://" + posixpath.normpath(text.removeprefix("s3://"))
        return normalize(text)

    def any_store(folder: str | os.PathLike[str]) -> dict[str, Any]:
        scheme, _, name = os.fspath(folder).partition("://")
        bucket, _, key = name.partition("/")
        driver = _s3_driver() if scheme == "s3" else gcs_store(folder)
        return driver | {"bucket": bucket, "path": key}

    tensorstore_utils._normalize_path = normalize_any
    tensorstore_utils._use_gcs_driver = lambda text: text.startswith("s3://") or uses_bucket_driver(text)
    gcs_utils.get_kvstore_for_gcs = any_store


def _s3_driver() -> dict[str, Any]:
    """Returns TensorStore's settings. It finds the credentials itself, and gets the endpoint that s3fs has chosen."""
    driver: dict[str, Any] = {"driver": "s3"}
    if os.environ.get("AWS_ACCESS_KEY_ID"):  # Otherwise it logs an error for each other place where it finds none.
        driver["aws_credentials"] = {"type": "environment"}
    if certificates := os.environ.get("AWS_CA_BUNDLE"):
        os.environ.setdefault("TENSORSTORE_CA_BUNDLE", certificates)
    chosen = paths.BucketPath("s3://").client.s3.meta
    if not _AWS_ENDPOINT.fullmatch(chosen.endpoint_url):  # AWS itself is asked for the bucket's own region.
        driver |= {"endpoint": chosen.endpoint_url.rstrip("/"), "aws_region": chosen.region_name or "us-east-1"}
        # Otherwise it first asks whether a new file is missing, in a way that SeaweedFS denies, and retries for ever.
        driver["use_conditional_write"] = True
    return driver


class _LocalPath(paths.LiteralPath):
    _uri_scheme = None  # Otherwise etils takes a local folder such as /gs or /s3 for a bucket.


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
