"""Running commands as a new user does, and finding the data that elf does not ship."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

EXAMPLES = Path(__file__).parents[2] / "examples"


def data(name: str) -> Path:
    """A folder in data/, or else in $ELF_SHARED/data. Without it the script ends, and says so."""
    places = [Path("data", name), Path(os.environ.get("ELF_SHARED", "../shared"), "data", name)]
    if found := [place.resolve() for place in places if place.is_dir()]:
        return found[0]
    print(f"Skipped: there is no {places[0]}. docs/results.md says where to get it.")
    raise SystemExit(0)


@contextlib.contextmanager
def fresh_folder() -> Iterator[Path]:
    """With empty data caches in it. Pretrained models stay where they are."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ.setdefault("HF_HOME", f"{os.environ.get('XDG_CACHE_HOME') or Path.home() / '.cache'}/huggingface")
        os.environ.update(XDG_CACHE_HOME=folder, TFDS_DATA_DIR=f"{folder}/tfds")
        yield Path(folder)


def elf(*arguments: object) -> str:
    return subprocess.run(
        [sys.executable, "-m", "elf", *map(str, arguments)], stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def read_lines(path: Path) -> list[dict[str, Any]]:
    """Returns the objects in a file of JSON lines."""
    return [json.loads(line) for line in path.read_text().splitlines()]


def train(preset: str, workdir: Path, keys: dict[str, Any] | None = None) -> tuple[dict[str, Any], str]:
    """The last record, and how long the command took."""
    flags, started = [f"--config.{key}={json.dumps(value)}" for key, value in (keys or {}).items()], time.monotonic()
    elf("train", f"--config={preset}", f"--workdir={workdir}", *flags)
    minutes, seconds = divmod(round(time.monotonic() - started), 60)
    return read_lines(workdir / "metrics.jsonl")[-1], f"{minutes}:{seconds:02}"


def in_torch(function: str, **keywords: Any) -> Any:
    """Calls a function of _torch.py. Without that environment the script ends, and says so."""
    python = Path(os.environ.get("ELF_TORCH_PYTHON", ".venv-transformers/bin/python"))
    if not python.exists():
        print(f"Skipped: there is no {python}. `make reproduce` installs it.")
        raise SystemExit(0)
    # Without -P, this folder's scripts would hide libraries of the same names.
    command = [python, "-P", Path(__file__).with_name("_torch.py"), json.dumps([function, keywords], default=str)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()[-1])


def multi30k(split: str) -> list[tuple[str, str]]:
    """Pairs of a German sentence and its English translation."""
    files = (data("multi30k") / f"{split}.{language}" for language in ("de", "en"))
    return list(zip(*(file.read_text("utf-8").rstrip("\n").split("\n") for file in files), strict=True))


def write_chats(path: Path, pairs: list[tuple[str, str]]) -> Path:
    chats = ([{"role": "user", "content": asked}, {"role": "assistant", "content": reply}] for asked, reply in pairs)
    path.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    return path
