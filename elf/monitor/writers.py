"""The `log` section of a config, and the writers that send records to TensorBoard and to Weights & Biases."""

import contextlib
import html
import importlib.util
import io
import os
import secrets
import sys
import textwrap
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Protocol

from PIL import Image
from pydantic import PlainValidator

from elf.config.schema import Count, Duration, Interval, Section
from elf.errors import ConfigError, MachineError, warn
from elf.pictures import Picture
from elf.redaction import redacted
from elf.selectors import check_selector
from elf.storage import files


class WandbConfig(Section):
    project: str | None = None
    """By default wandb's own."""
    entity: str | None = None
    """The user or team. By default that of the login."""
    name: str | None = None
    """By default $WANDB_NAME, or else the workdir's."""
    tags: list[str] = []
    """Labels for the run. By default $WANDB_TAGS."""


class ProfileConfig(Section):
    start: Duration = 20
    """How many steps are done before the trace starts."""
    steps: Count = 5
    """How many steps it covers."""


def _check_norms(value: Any) -> Any:
    if value is None or value is False:
        return None
    return True if value is True else check_selector(value)


class LogConfig(Section):
    every: Interval = 50
    """How often to write a line of training metrics. The last step always has one."""
    norms: Annotated[Any, PlainValidator(_check_norms)] = None
    """A selector, or true for all. Also logs the norms of those parameters, of their gradients and of their updates."""
    tensorboard: bool = True
    """Also writes TensorBoard events."""
    report: bool = True
    """Draws `report.html` when the run ends."""
    wandb: WandbConfig | None = None
    """Also logs to Weights & Biases. It needs the extra `wandb`."""
    profile: ProfileConfig | None = None
    """Captures a JAX trace of a few steps."""


def check_installed(config: LogConfig) -> None:
    """Refuses a config that asks for a writer whose library is missing."""
    if config.wandb and not importlib.util.find_spec("wandb"):
        raise ConfigError("this needs wandb. In elf's checkout, run: pip install '.[wandb]'", "log.wandb")


class Writer(Protocol):
    """Takes a run's records in the order of their steps. A failure that must stop the run is a RunError."""

    def write(self, step: int, metrics: Mapping[str, Any]) -> None:
        """Adds numbers, texts, lists of texts or pictures to a step's record. It may be called again for that step."""

    def end_record(self) -> None:
        """Says that the record is complete, and that the run's own log has it."""

    def close(self) -> None: ...


class TensorBoardWriter:
    """tensorboardX's SummaryWriter queues events, and a kill would lose them. So this uses its plain writer."""

    def __init__(self, folder: Path, first_step: int) -> None:
        from tensorboardX import event_file_writer  # slow to import
        from tensorboardX.proto import event_pb2

        self._folder = folder
        self._event = event_pb2.Event
        with files.writing(folder):
            folder.mkdir(exist_ok=True)
            self._writer = event_file_writer.EventsWriter(os.fspath(folder / "events"), f".{time.time_ns()}")
        # This tells TensorBoard to drop what earlier files hold from this step on.
        self._write_event(first_step, session_log=event_pb2.SessionLog(status=event_pb2.SessionLog.START))

    def write(self, step: int, metrics: Mapping[str, Any]) -> None:
        self._write_event(step, summary={"value": [_summary_value(name, value) for name, value in metrics.items()]})

    def end_record(self) -> None:
        """Does nothing, since each event is flushed as it is written."""

    def close(self) -> None:
        with contextlib.suppress(OSError):  # Each event was flushed, and any failure raised, as it was written.
            self._writer.close()

    def _write_event(self, step: int, **content: Any) -> None:
        with files.writing(self._folder):
            self._writer.write_event(self._event(wall_time=time.time(), step=step, **content))
            self._writer.flush()


class WandbWriter:
    """The run's own log has every record, so once this writer has started, its failures only warn."""

    def __init__(
        self, config: WandbConfig, run_config: Mapping[str, Any], *, default_name: str, id_file: Path, folder: Path
    ) -> None:
        """`id_file` keeps the id under which a resume continues. `folder` is for wandb's own files."""
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # The config asks to send metrics, and nothing else.
        import wandb

        if not (id_file.exists() and id_file.read_text().strip()):
            id_file.write_text(secrets.token_hex(8) + "\n")
        self._run: Any = None
        arguments = sys.argv
        try:
            sys.argv = redacted(arguments)  # wandb sends the command line.
            self._run = wandb.init(
                project=config.project,
                entity=config.entity,
                name=config.name or os.environ.get("WANDB_NAME") or default_name,
                tags=config.tags or None,  # An empty list would replace the variable's tags, and those set on the site.
                id=id_file.read_text().strip(),
                resume="allow",
                dir=os.environ.get("WANDB_DIR") or folder,
                settings=wandb.Settings(console="off", quiet=True, reinit="create_new"),
            )
            self._run.config.update(dict(run_config), allow_val_change=True)
            self._first_step = self._run.step  # This asks wandb's own process, and can time out.
        except Exception as error:
            self.close()
            problem = f"cannot start Weights & Biases: {(str(error) or type(error).__name__).rstrip('.')}."
            if isinstance(error, wandb.errors.UsageError | ValueError):  # There is no key, or a setting is refused.
                raise ConfigError(f"{problem} Set WANDB_API_KEY, or WANDB_MODE=offline.", "log.wandb") from None
            # wandb raises the same class for an outage as for a wrong key.
            advice = "Check the key, the entity and the network, or set WANDB_MODE=offline."
            raise MachineError(f"{problem} {advice}", "log.wandb") from None
        finally:
            sys.argv = arguments
        self._has_failed = False
        self._step = 0
        self._record: dict[str, Any] = {}

    def write(self, step: int, metrics: Mapping[str, Any]) -> None:
        """Only collects the values, since wandb cannot add to a step that it has."""
        self._step = step
        self._record |= metrics

    def end_record(self) -> None:
        step, record = self._step, self._record
        self._record = {}
        # wandb cannot go back, and steps that are made again have the same values.
        if self._has_failed or step < self._first_step or not record:
            return
        try:
            self._run.log({name: _wandb_value(value) for name, value in record.items()}, step=step, commit=True)
        except Exception as error:
            self._has_failed = True
            warn(f"Weights & Biases gets no more records, from step {step} on: {error}")

    def close(self) -> None:
        if self._run is not None:
            with contextlib.suppress(Exception):
                self._run.finish()


def _summary_value(name: str, value: Any) -> Any:
    from tensorboardX import summary

    if isinstance(value, Picture):
        return {"tag": name, "image": {"width": value.width, "height": value.height, "encoded_image_string": value.png}}
    if isinstance(value, list):  # TensorBoard reads Markdown, in which an indented block stays as it is.
        value = "\n\n---\n\n".join(textwrap.indent(text, "    ") for text in value)
    if isinstance(value, str):
        return summary.text(name, value.encode(errors="backslashreplace").decode()).value[0]
    return {"tag": name, "simple_value": value}


def _wandb_value(value: Any) -> Any:
    import wandb

    if isinstance(value, Picture):
        return wandb.Image(Image.open(io.BytesIO(value.png)))
    if isinstance(value, list):
        return wandb.Html("<hr>".join(f"<pre>{html.escape(text)}</pre>" for text in value), inject=False)
    return value
