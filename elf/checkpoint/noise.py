"""When one read or write fails, Orbax drops the others, and each prints a traceback. elf reports the failure once."""

import functools
import logging
import sys
import traceback
from typing import Any


@functools.cache
def silence_orbax() -> None:
    """For good, since they come from other threads at any later time. Nobody else's messages are touched."""
    logging.getLogger("absl").addFilter(lambda record: record.levelno < logging.ERROR or "orbax" not in record.pathname)
    logging.getLogger("asyncio").addFilter(lambda record: "orbax" not in record.getMessage())
    others = sys.unraisablehook

    def hook(unraisable: Any) -> None:
        files = "".join(frame.filename for frame in traceback.extract_tb(unraisable.exc_traceback))
        is_late_callback = unraisable.object is None and str(unraisable.exc_value) == "Event loop is closed"
        if "orbax" not in files and not is_late_callback:
            others(unraisable)

    sys.unraisablehook = hook
