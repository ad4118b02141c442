"""What the supervisor and its worker tell each other."""

import dataclasses

from elf.cli.flags import Overrides
from elf.cluster.joining import Rendezvous

STOPPED = "a signal stopped the check."


@dataclasses.dataclass(frozen=True)
class Request:
    """The flags of `elf train`. This is the only message that goes to the worker."""

    config: str
    overrides: Overrides
    workdir: str
    rendezvous: Rendezvous | None


@dataclasses.dataclass(frozen=True)
class Began:
    check: str
    seconds: float | None = None
    """How long it may take. None leaves that to the supervisor."""


@dataclasses.dataclass(frozen=True)
class Passed:
    """The check that began last has passed on all hosts."""

    finding: str


@dataclasses.dataclass(frozen=True)
class Failed:
    cause: str
    is_on_all_hosts: bool = False


@dataclasses.dataclass(frozen=True)
class Joined:
    host: str
    is_primary: bool
    has_peers: bool


@dataclasses.dataclass(frozen=True)
class UsesScratch:
    """It comes before anything is written there."""

    folder: str
    new_parents: list[str]
    """The folders above it that do not exist yet, from the innermost."""


@dataclasses.dataclass(frozen=True)
class Finished:
    """All checks have passed, and no host writes any more."""


Report = Began | Passed | Failed | Joined | UsesScratch | Finished
