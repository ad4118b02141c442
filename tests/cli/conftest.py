import types

import pytest

from elf.cli import sweep
from elf.cli.sweep import trial
from elf.cluster import children
from elf.cluster.signals import StopSignals


class InlineChild:
    """Does a child's work at once, in this process, and then hands over its messages."""

    def __init__(self, _, *arguments):
        self.messages = []
        trial.main(types.SimpleNamespace(send=self.messages.append), *arguments)

    def receive(self, timeout):
        if not self.messages:
            raise children.Exited(0)
        return self.messages.pop(0)


@pytest.fixture
def inline_trials(monkeypatch):
    """Saves starting a process for each trial of a sweep, where no test needs one."""
    stand_in = types.SimpleNamespace(Child=InlineChild, Exited=children.Exited, kill_all=lambda _: None)
    monkeypatch.setattr(sweep, "children", stand_in)
    monkeypatch.setattr(trial, "ProcessStopSignals", StopSignals)
