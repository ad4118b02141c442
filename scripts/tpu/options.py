"""The launcher's flags."""

from __future__ import annotations

import argparse
import dataclasses
import os
import re
from typing import NoReturn

from scripts.tpu.console import Refusal, say

HELP = """\
Usage: launch_tpu.sh [flags] -- [train.py flags]

Creates a TPU as a queued resource, ships elf and the current directory to it, trains on every worker and follows
their logs. It restarts a run that was stopped, that failed or that lost a host, and after a preemption it creates the
TPU again. It does not restart after exit 2, or after two restarts in a row that saved no new checkpoint.

At the end, or on Ctrl-C, it deletes the TPU. If a run may still be live there, it prints the command for that instead.
The run does not need this script to stay alive: the same command finds it again.

  --name=NAME              Of the queued resource. elf by default.
  --accelerator_type=TYPE  v5litepod-8 by default.
  --runtime_version=NAME   By default the one for that type.
  --zone=ZONE              By default gcloud's.
  --project=PROJECT        By default gcloud's.
  --slices=N               1 by default.
  --spot                   Asks for Spot VMs.
  --extra=OPTION           Another option for `queued-resources create`. It may be repeated. One that only gcloud's
                           alpha command has, such as --provisioning-model=flex-start, goes to that.
  --on_workers=PATH        Says that the workers have this path without it being shipped: it is a share that they
                           mount, or --install makes it. It may be repeated.
  --env=NAME               Gives the workers this variable of yours, such as WANDB_API_KEY, without printing it.
                           It may be repeated.
  --install=COMMAND        Runs in ~/elf-run on each worker, beside elf/ and project/, and must make venv/bin/python.
                           By default it installs elf[tpu,text,flow,s3,wandb], and the project's requirements.txt.
  --keep                   Leaves the TPU there at the end.
  --max_restarts=N         100 by default.
  --poll_seconds=N         30 by default.
  --dry_run                Prints the commands of one whole turn, and the project's files that would be shipped.
"""

# A TPU VM's own Python is too old, so uv fetches one.
_INSTALL = """\
set -e
python3 -m pip install --quiet --user uv
python3 -m uv venv --quiet --clear --python=3.12 venv
python3 -m uv pip install --quiet --python=venv/bin/python --constraint=elf/constraints.txt \\
  --editable "./elf[tpu,text,flow,s3,wandb]"
if [ -f project/requirements.txt ]; then
  python3 -m uv pip install --quiet --python=venv/bin/python --requirement=project/requirements.txt
fi"""

WORKDIR_PROBLEM = (
    "and a TPU's disk is deleted with it. Use gs://, s3:// or a mounted share's absolute path. "
    "If this is such a share, add --on_workers with its path."
)
_SYSTEM_FOLDERS = ("", "Users", "dev", "etc", "home", "opt", "private", "root", "run", "tmp", "usr", "var")

_RUNTIME_VERSIONS = {
    "v2": "tpu-ubuntu2204-base",
    "v3": "tpu-ubuntu2204-base",
    "v4": "tpu-ubuntu2204-base",
    "v5litepod": "v2-alpha-tpuv5-lite",
    "v5p": "v2-alpha-tpuv5",
    "v6e": "v2-alpha-tpuv6e",
}


@dataclasses.dataclass
class Options:
    """The flags that HELP describes, and in `train` those for train.py."""

    train: list[str]
    name: str = "elf"
    accelerator_type: str = "v5litepod-8"
    runtime_version: str = ""
    zone: str = ""
    project: str = ""
    slices: int = 1
    spot: bool = False
    extra: list[str] = dataclasses.field(default_factory=list)
    on_workers: list[str] = dataclasses.field(default_factory=list)
    env: list[str] = dataclasses.field(default_factory=list)
    install: str = _INSTALL
    keep: bool = False
    max_restarts: int = 100
    poll_seconds: int = 30
    dry_run: bool = False

    @property
    def is_check(self) -> bool:
        return "--check" in self.train or "--check=true" in self.train

    @property
    def train_flags(self) -> list[tuple[str, str]]:
        """The name and the value of each flag in `train`."""
        flags = []
        for word, following in zip(self.train, [*self.train[1:], ""]):  # noqa: B905 (Python 3.9 has no `strict`.)
            name, has_value, value = word.removeprefix("--").partition("=")
            if word.startswith("--"):
                flags.append((name, value if has_value else following))
        return flags

    def flag(self, name: str) -> str:
        return dict(self.train_flags).get(name, "")

    def is_on_workers(self, path: str) -> bool:
        return any(f"{os.path.normpath(path)}/".startswith(f"{os.path.normpath(other)}/") for other in self.on_workers)


def is_on_own_disk(path: str) -> bool:
    """Returns whether an absolute path is in one of the system's own folders. Any other may be a mounted share."""
    return f"{os.path.normpath(path)}/".split("/")[1] in _SYSTEM_FOLDERS


def parse(arguments: list[str]) -> Options:
    """Returns the options, or raises a Refusal. --help exits."""
    end = arguments.index("--") if "--" in arguments else len(arguments)
    own, train = arguments[:end], arguments[end + 1 :]
    if "-h" in own or "--help" in own:
        print(HELP, end="")
        raise SystemExit(0)
    options = Options(train)
    _, unknown = _parser().parse_known_args(own, options)
    if unknown:
        flags = " ".join(re.findall(r"^  (--\w+)", HELP, re.MULTILINE))
        name = unknown[0].partition("=")[0]
        raise Refusal(f"there is no flag {name}. Flags for train.py go after --. This script's are: {flags}")
    if not train:
        raise Refusal("give train.py's flags after --, as in: -- --config=digits --workdir=gs://my-bucket/runs/a")
    if not re.fullmatch("[a-z]([a-z0-9-]*[a-z0-9])?", options.name):
        raise Refusal(f"--name is {options.name!r}. Use lower-case letters, digits and hyphens.")
    options.runtime_version = options.runtime_version or _default_runtime_version(options.accelerator_type)
    _check_variables(options.env)
    _check_workdir(options)
    return options


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Refusal(f"{message}. See --help.")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(add_help=False, allow_abbrev=False)
    for name in ("name", "accelerator_type", "runtime_version", "zone", "project", "install"):
        parser.add_argument(f"--{name}")
    for name in ("slices", "max_restarts", "poll_seconds"):
        parser.add_argument(f"--{name}", type=_whole_number)
    for name in ("extra", "on_workers", "env"):
        parser.add_argument(f"--{name}", action="append")
    for name in ("spot", "keep", "dry_run"):
        parser.add_argument(f"--{name}", action="store_true")
    return parser


def _whole_number(text: str) -> int:
    if not re.fullmatch("[0-9]{1,9}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def _default_runtime_version(accelerator_type: str) -> str:
    generation = accelerator_type.partition("-")[0]
    if generation not in _RUNTIME_VERSIONS:
        raise Refusal(f"there is no default --runtime_version for {accelerator_type!r}. TPU7x and later need GKE.")
    return _RUNTIME_VERSIONS[generation]


def _check_variables(names: list[str]) -> None:
    """A mistyped flag may hold a secret, so the messages do not repeat it."""
    for place, name in enumerate(names, 1):
        if not re.fullmatch("[A-Za-z_][A-Za-z0-9_]*", name):
            raise Refusal("--env takes only a variable's name. Export the variable, and write --env=NAME.")
        if name not in os.environ:
            raise Refusal(f"--env number {place} names a variable that is not set here. Export it first.")


def _check_workdir(options: Options) -> None:
    workdir = options.flag("workdir")
    if workdir.startswith("s3://") and not any(name.startswith("AWS_") for name in options.env):
        say("warning: the workers get no keys for S3. Add --env=AWS_ACCESS_KEY_ID --env=AWS_SECRET_ACCESS_KEY.")
    if workdir.startswith(("gs://", "s3://")):
        return
    if not workdir.startswith("/") or (is_on_own_disk(workdir) and not options.is_on_workers(workdir)):
        raise Refusal(f"--workdir is {workdir!r}, {WORKDIR_PROBLEM}")
