"""Makes Python's own `open` fail for chosen files, as a busy or unmounted file system does."""

import contextlib
import os
import sys

_faults = []


def _on_event(event, arguments):
    if event == "open":
        for fault in _faults:
            if str(arguments[0]).endswith(fault["suffix"]) and fault["left"] > 0:
                fault["left"] -= 1
                raise OSError(fault["number"], os.strerror(fault["number"]), str(arguments[0]))


sys.addaudithook(_on_event)  # A hook cannot be taken out again, so there is just this one.


def begin(suffix, number, times=float("inf")):
    _faults.append({"suffix": suffix, "number": number, "left": times})
    return _faults[-1]


@contextlib.contextmanager
def failing(suffix, number, times=float("inf")):
    """Yields a dict whose `left` says how many of the failures have not happened."""
    fault = begin(suffix, number, times)
    try:
        yield fault
    finally:
        _faults.remove(fault)
