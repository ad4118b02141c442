"""Reads a pretrained model's files from a folder or from the Hugging Face hub. It never loads a pickle."""

import contextlib
import hashlib
import importlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

import elf


def need(module: str, extra: str = "text") -> Any:
    """Imports an optional module. If it is missing, the error names the extra that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise elf.ConfigError(f"this needs {module}. In elf's checkout, run: pip install '.[{extra}]'") from None


def fetch(model: str, file: str, key: str) -> Path:
    """Returns the local path of a model's file, downloading it if needed. `key` is the option that named the model."""
    local = Path(model).expanduser()
    if _is_folder(model):
        if not (local / file).is_file():
            raise elf.ConfigError(f"there is no {local / file}. Give a folder that holds {file}.", key)
        return local / file
    hub = need("huggingface_hub")
    cached = _cached(model, file)
    if isinstance(cached, str):  # A cached file is never refreshed, so a restart works offline and gets the same model.
        return Path(cached)
    try:
        return Path(hub.hf_hub_download(model, file))
    except Exception as error:  # The hub's client raises many unrelated types.
        raise elf.ConfigError(
            f"{model!r} is not a folder, and its {file} cannot be downloaded from the Hugging Face hub "
            f"({type(error).__name__}). Check the name and the network, or give a folder.",
            key,
        ) from None


def find(model: str, file: str) -> Path | None:
    """Returns the local path of a model's file, or None if the model lacks it or it cannot be downloaded."""
    if not _is_folder(model) and not isinstance(_cached(model, file), str | None):
        return None  # The hub has said before that there is none.
    try:
        return fetch(model, file, "")
    except elf.ConfigError:
        return None


def optional_json(model: str, file: str, key: str) -> dict[str, Any]:
    """Returns the contents of a JSON file, or an empty dict if it is not to be found."""
    path = find(model, file)
    return read_json(path, key) if path else {}


def is_here(model: str, file: str) -> bool:
    """Returns whether a file can be had without asking the hub."""
    return Path(model, file).expanduser().is_file() if _is_folder(model) else isinstance(_cached(model, file), str)


def is_out_of_reach(model: str, file: str) -> bool:
    """Returns whether the hub's cache holds neither this file nor a record that the model lacks it."""
    return not _is_folder(model) and _cached(model, file) is None


def digest(path: Path) -> str:
    """Returns a file's SHA-256. The hub's cache stores a large file under that name, which saves reading it."""
    stored = path.resolve()
    if stored.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", stored.name):
        return stored.name
    with stored.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def settings(model: str, kind: str, key: str) -> dict[str, Any]:
    """Returns the model's config.json, after checking that its `model_type` is `kind`."""
    config = read_json(fetch(model, "config.json", key), key)
    if config.get("model_type") != kind:
        raise elf.ConfigError(f"{model} is a {config.get('model_type')} model. Name a {kind} model.", key)
    return config


def weights(model: str, key: str, without: tuple[str, ...] = ()) -> dict[str, np.ndarray]:
    """Returns the model's arrays in float32, except those whose names start with one of `without`."""
    with open_safetensors(fetch(model, "model.safetensors", key), key) as file:
        names = file.keys()
        return {name: file.get_tensor(name).astype(np.float32) for name in names if not name.startswith(without)}


@contextlib.contextmanager
def open_safetensors(path: Path, key: str) -> Iterator[Any]:
    """Opens a safetensors file. A failure to read it becomes a ConfigError under the option `key`."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            yield file
    except (OSError, safetensors.SafetensorError) as error:
        raise elf.ConfigError(f"cannot read {path}: {error}. Delete it, and fetch it again.", key) from None


def _is_folder(model: str) -> bool:
    return Path(model).expanduser().exists() or model.startswith((".", "/", "~"))


def _cached(model: str, file: str) -> object:
    """Returns the file's path in the hub's cache, a marker that the model has no such file, or None."""
    hub = need("huggingface_hub")
    try:
        return hub.try_to_load_from_cache(model, file)
    except ValueError:  # The name is not valid, which the download will report.
        return None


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
