import os

import pytest


@pytest.fixture
def in_a_fresh_folder(tmp_path, monkeypatch):
    """With a cache of its own, in `home/elf`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))


@pytest.fixture(autouse=True)
def without_slow_safeguards(monkeypatch):
    """These take half of the time to open a small source. No power is cut here, and no config is near its limits."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    monkeypatch.setattr("elf.trainer.inputs.check_storable", lambda config: None, raising=False)
