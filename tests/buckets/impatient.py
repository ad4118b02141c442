"""`train.py`, with shorter waits between retries and a shorter lease. Each request is tried as often as ever."""

import asyncio

from orbax.checkpoint._src.serialization import tensorstore_utils

from elf.cli.main import script
from elf.storage import access, locks


def shorten_waits():
    sleep = asyncio.sleep
    asyncio.sleep = lambda seconds, *result: sleep(seconds / 20, *result)  # gcsfs and s3fs wait with this.
    access._WAIT_SECONDS = tuple(seconds / 20 for seconds in access._WAIT_SECONDS)
    retries = {f"{store}_request_retries": {"initial_delay": "0.05s"} for store in ("gcs", "s3")}
    tensorstore_utils._DEFAULT_OCDBT_TS_CONTEXT |= retries


if __name__ == "__main__":
    shorten_waits()
    locks._LEASE_SECONDS, locks._RENEW_SECONDS = 5, 1
    script("train")
