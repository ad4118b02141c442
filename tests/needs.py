"""Tests that need something which not every machine has."""

import os

import pytest


def lacking(reason):
    """Skips the test. CI sets $ELF_NO_SKIPS, since a skip there would pass for a success."""
    if os.environ.get("ELF_NO_SKIPS"):
        pytest.fail(f"$ELF_NO_SKIPS is set, and {reason}", pytrace=False)
    pytest.skip(reason)
