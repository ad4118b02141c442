"""Lets Orbax write to any of elf's paths. This file alone reaches into Orbax's private modules.

Orbax 0.12 refuses `s3://`, though TensorStore, which writes its arrays, has a driver for it. It also cuts a `gs://`
path at `?` or `#`. Both faults lie in three small functions, which are replaced only once such a path is used.
"""

import functools
import os
import posixpath
import re
from pathlib import Path
from typing import Any

import orbax.checkpoint as ocp

from elf.errors import ConfigError
from elf.storage import buckets
from elf.storage.literal import literal
from elf.storage.paths import is_remote

_AWS_ENDPOINT = re.compile(r"https://s3([.-][a-z]{2}-[a-z]+-\d)?\.amazonaws\.com/?")


def path(folder: str | Path) -> Any:
    """Returns the folder in the form that Orbax must be given."""
    text = os.fspath(folder)
    if not is_remote(text):
        return literal(text)
    if text.startswith("s3://") or re.search("[?#]", text):
        _replace_functions()
    return buckets.parse(text)


def atomicity(folder: Path) -> ocp.options.AtomicityOptions:
    """Returns how a save below this folder is committed: by a rename on a disk, and by a last file in a bucket."""
    path(folder)  # An Orbax that cannot be adapted is refused now, and not at the first save.
    modes = ocp.options.AtomicityMode
    return ocp.options.AtomicityOptions(mode=modes.COMMIT_FILE if is_remote(folder) else modes.AUTO)


@functools.cache
def _replace_functions() -> None:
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
    chosen = buckets.BucketPath("s3://").client.s3.meta
    if not _AWS_ENDPOINT.fullmatch(chosen.endpoint_url):  # AWS itself is asked for the bucket's own region.
        driver |= {"endpoint": chosen.endpoint_url.rstrip("/"), "aws_region": chosen.region_name or "us-east-1"}
        # Otherwise it first asks whether a new file is missing, in a way that SeaweedFS denies, and retries for ever.
        driver["use_conditional_write"] = True
    return driver
