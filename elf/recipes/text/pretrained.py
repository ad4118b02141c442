"""A pretrained model's files, and the small ones that a run keeps of it. No pickle is ever loaded."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import hashlib
import importlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors

import elf
from elf.hub import Repository

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
TEMPLATE = "chat_template.jinja"
NAMED_TEMPLATES = "additional_chat_templates"
_COMMIT = "commit"
_SMALL_FILES = (
    GENERATION_CONFIG,
    TOKENIZER_CONFIG,
    "special_tokens_map.json",
    "added_tokens.json",
    TEMPLATE,
    f"{NAMED_TEMPLATES}/tool_use.jinja",
    f"{NAMED_TEMPLATES}/rag.jinja",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    TOKENIZER,
    CONFIG,
)


@dataclasses.dataclass(frozen=True)
class PretrainedModel:
    name: str
    """A folder, or a name on the hub."""
    key: str
    """The option that named it."""
    kept: Path | None = None
    """The folder in which a stored run keeps the files of its models."""

    @functools.cached_property
    def repository(self) -> Repository:
        """Where the weights are. A stored run goes back to the commit that it began with."""
        named = Repository(self.name, self.key)
        return Repository(f"{named.id}@{self.commit}", self.key) if self._copy and self.commit else named

    @functools.cached_property
    def commit(self) -> str | None:
        """The hub's commit that the files come from. It is None for a folder, and for a copy that does not say."""
        if not self._copy:
            return self.repository.commit
        return read_text(self._copy / _COMMIT, self.key) if (self._copy / _COMMIT).is_file() else None

    @functools.cached_property
    def files(self) -> dict[str, Path]:
        """All that the model has of a config and a tokenizer, by file name. A run's own copy comes first."""
        source = Repository(str(self._copy), self.key) if self._copy else self.repository
        names = list(_SMALL_FILES)
        if not source.commit:
            others = sorted(Path(source.name, NAMED_TEMPLATES).expanduser().glob("*.jinja"))
            names = [f"{NAMED_TEMPLATES}/{file.name}" for file in others] + names
        with concurrent.futures.ThreadPoolExecutor(len(names)) as pool:  # Each may be a request to the hub.
            return {name: path for name, path in zip(names, pool.map(source.find, names), strict=True) if path}

    def file(self, name: str) -> Path:
        """Returns the local path of a file that the model must have."""
        return self.files.get(name) or self.repository.fetch(name)

    def settings(self, name: str) -> dict[str, Any]:
        """Returns the contents of one of its small JSON files, or an empty dict if it has no such file."""
        return read_json(self.files[name], self.key) if name in self.files else {}

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        return read_json(self.file(CONFIG), self.key)

    def checked_config(self, model_type: str) -> dict[str, Any]:
        if self.config.get("model_type") != model_type:
            problem = f"{self.name} is a {self.config.get('model_type')} model. Name a {model_type} model."
            raise elf.ConfigError(problem, self.key)
        return self.config

    def end_ids(self) -> list[int]:
        """Returns the ids at which the model's own configs stop generating."""
        end_ids = []
        for name in (GENERATION_CONFIG, CONFIG):
            given = self.settings(name).get("eos_token_id")
            end_ids += [end for end in (given if isinstance(given, list) else [given]) if type(end) is int]
        return list(dict.fromkeys(end_ids))

    def digests(self) -> dict[str, str]:
        """Returns a digest of each small file, by its name. They are the same wherever the files lie."""
        self.file(TOKENIZER)
        return {name: digest(path) for name, path in self.files.items()}

    def files_to_keep(self) -> dict[str, Path | bytes]:
        files: dict[str, Path | bytes] = {_COMMIT: self.commit.encode()} if self.commit else {}
        return {f"{kept_name(self.name)}/{name}": file for name, file in (files | self.files).items()}

    @functools.cached_property
    def _copy(self) -> Path | None:
        """The run's own copy. One of these two files is copied last."""
        folder = self.kept / kept_name(self.name) if self.kept else None
        return folder if folder and any((folder / name).is_file() for name in (TOKENIZER, CONFIG)) else None


def kept_name(name: str) -> str:
    """Returns the name under which a run keeps its copy of a model or a file."""
    readable = re.sub(r"[^\w-]", "", Path(name).name, flags=re.ASCII)[:64]
    return f"{readable}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def need(module: str, extra: str = "text") -> Any:
    """Imports an optional module. If it is missing, the error names the extra that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise elf.ConfigError(f"this needs {module}. In elf's checkout, run: pip install '.[{extra}]'") from None


def digest(path: Path) -> str:
    """Returns a file's SHA-256. The hub's cache stores a large file under that name, which saves reading it."""
    stored = path.resolve()
    if stored.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", stored.name):
        return stored.name
    with stored.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextlib.contextmanager
def open_safetensors(path: Path, key: str) -> Iterator[Any]:
    """Opens a safetensors file. A failure to read it becomes a ConfigError under the option `key`."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            yield file
    except (OSError, safetensors.SafetensorError) as error:
        raise elf.ConfigError(f"cannot read {path}: {error}. Delete it, and fetch it again.", key) from None


def read_text(path: Path, key: str) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise elf.ConfigError(f"cannot read {path}: {error}.", key) from None


def read_json(path: Path, key: str) -> dict[str, Any]:
    try:
        contents = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise elf.ConfigError(f"cannot read {path}: {error}.", key) from None
    if not isinstance(contents, dict):
        raise elf.ConfigError(f"{path} must hold a JSON object, not {contents!r:.80}.", key)
    return contents
