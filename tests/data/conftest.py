import pytest


@pytest.fixture
def in_a_fresh_folder(tmp_path, monkeypatch):
    """With a cache of its own, in `home/elf`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
