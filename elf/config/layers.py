"""A config as layers: the files that it extends, the file itself, then flags."""

import contextlib
import dataclasses
import importlib.metadata
import os
import runpy
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from elf.config import imports, syntax
from elf.config.imports import Code
from elf.config.schema import show
from elf.config.syntax import parse_json, parse_yaml, plain
from elf.errors import ConfigError, suggest
from elf.text import read_text

_PACKAGE = Path(__file__).parents[1]
# A wheel holds the presets inside the package; a checkout keeps them beside it.
PRESETS = _PACKAGE / "presets" if (_PACKAGE / "presets").is_dir() else _PACKAGE.parent / "configs"
_OTHER_LENGTH = {"steps": "epochs", "epochs": "steps"}
_DEFAULT_NAMES = {"task": None, "optimizer": "adamw"}
# A config of this name was stored by a run or a sweep, if the other files lie beside it.
_STORED_BESIDE = {"config.yaml": ("history.jsonl", "task.json"), "best.yaml": ("sweep.json",)}


@dataclasses.dataclass(frozen=True)
class Layers:
    """Plain values, not yet checked, and the `file:line` that set each dotted key."""

    values: dict[str, Any]
    origins: dict[str, str]
    code: Code = dataclasses.field(default_factory=Code)

    def overridden(self, overrides: Iterable[tuple[str, str]]) -> "Layers":
        """Returns the layers with the flags `--config.KEY=TEXT` applied in order. Each flag changes only its key."""
        layers = self
        for key, text in overrides:
            layers = layers._with_flag(key, text)
        return layers

    def _with_flag(self, key: str, text: str) -> "Layers":
        path = key.split(".")
        if len(path) > syntax.MAX_DEPTH:
            raise ConfigError(f"--config.{key:.60}...: a config may nest {syntax.MAX_DEPTH} levels deep. Flatten it.")
        if not all(path):
            raise ConfigError(f"--config.{key} has an empty key. Write it as in --config.optimizer.name=muon.")
        value, _ = parse_yaml(text, f"--config.{key}")
        if key == "python_path":
            return dataclasses.replace(self, code=self.code.extended(_folders(value, Path())))
        values = _without_other_length(self.values, {key: value})
        values = _set(values, path, value, key)
        # The key, and all keys below it, no longer come from a file.
        origins = {other: origin for other, origin in self.origins.items() if not f"{other}.".startswith(f"{key}.")}
        return Layers(values, origins, self.code.extended(values=value))

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Lets the block call the code that the config names, and says where a key at fault was set."""
        with imports.using(self.code, self.values), self.locating_errors():
            yield

    @contextlib.contextmanager
    def locating_errors(self) -> Iterator[None]:
        """Adds the file and line to a ConfigError about one of these keys."""
        try:
            yield
        except ConfigError as error:
            error.origin = error.origin or self.origins.get(error.key, "")
            raise


def read(config: Any, folder: Path = Path(), seen: tuple[Path, ...] = ()) -> Layers:
    """Reads a mapping, a path or a preset's name, and returns it merged over the config that it extends.

    Paths are relative to `folder`. `seen` holds the files that led here, so that a cycle is an error.
    """
    if isinstance(config, str | os.PathLike):
        path = _find(os.fspath(config), folder, seen)
        if path.name in _STORED_BESIDE and all(path.with_name(other).exists() for other in _STORED_BESIDE[path.name]):
            return read_stored(path, is_chosen=True)
        layer = _translated(read_file(path))
        folder = path.parent
        folders = [os.path.abspath(folder)]
        seen = (*seen, path.resolve())
    else:
        layer = Layers(_mapping(plain(config), "the config"), {})
        folders = []
    with layer.locating_errors():
        folders += _folders(layer.values.pop("python_path", None), folder)
    parent = layer.values.pop("extends", None)
    if parent is None:
        return dataclasses.replace(layer, code=Code(tuple(folders)))
    with layer.locating_errors():
        if not isinstance(parent, str):
            raise ConfigError(f"expected a preset's name or a path, got {show(parent)}.", "extends")
        base = read(parent, folder, seen)
    inherited = _without_other_length(base.values, layer.values)
    code = base.code.extended(folders, layer.values)
    return Layers(merge(inherited, layer.values), base.origins | layer.origins, code)


def read_stored(path: Path, *, is_chosen: bool = False) -> Layers:
    """Reads the config of a run, which may be somebody else's. It follows no `extends`, which could name a program."""
    layer = read_file(path)
    run = path.parent.resolve()
    if (run.parent / "sweep.json").exists():  # A trial comes with the rest of its sweep.
        run = run.parent
    with layer.locating_errors():
        folders = _folders(layer.values.pop("python_path", None), path.parent)
    return dataclasses.replace(layer, code=Code(run=run, stored_folders=tuple(folders), is_chosen=is_chosen))


def _folders(python_path: Any, start: Path) -> list[str]:
    names = [python_path] if isinstance(python_path, str) else python_path or []
    if not isinstance(names, list) or not all(isinstance(name, str) and "\0" not in name for name in names):
        raise ConfigError(f"expected a folder or a list of folders, got {show(python_path)}.", "python_path")
    return [os.path.abspath(start / os.path.expanduser(name)) for name in names]


def _find(name: str, folder: Path, seen: tuple[Path, ...]) -> Path:
    """Returns the path of the file with this name, or else of the preset."""
    key = "extends" if seen else ""
    presets = {path.stem: path for path in sorted(PRESETS.glob("*.yaml"))}
    path = folder / os.path.expanduser(name)
    if not os.path.isfile(path):
        if name not in presets:
            siblings = [os.path.join(os.path.dirname(name), p.name) for p in path.parent.glob("*.*ml")]
            hint = suggest(name, [*presets, *siblings])
            raise ConfigError(f"there is no config file or preset {name!r}. {hint}", key)
        path = presets[name]
    if path.resolve() in seen:
        cycle = " -> ".join(p.name for p in (*seen, path))
        raise ConfigError(f"{name!r} leads back to itself: {cycle}.", key)
    return path


def read_file(path: Path) -> Layers:
    """Reads one Python, JSON or YAML file, without following `extends`."""
    if path.suffix == ".py":
        with imports.on_path([os.getcwd(), os.path.abspath(path.parent)]):
            get_config = runpy.run_path(str(path)).get("get_config")
            if not callable(get_config):
                raise ConfigError(f"{path} must define get_config(), which returns the config.")
            values = _mapping(plain(get_config()), f"get_config() in {path}")
        return Layers(values, dict.fromkeys(values, str(path)))
    parse = parse_json if path.suffix.lower() == ".json" else parse_yaml
    values, lines = parse(_text(path), str(path))
    values = _mapping({} if values is None else values, str(path))
    return Layers(values, {key: f"{path}:{line}" for key, line in lines.items()})


def _text(path: Path) -> str:
    try:
        if path.stat().st_size > syntax.MAX_BYTES:
            raise ConfigError(
                f"{path} is larger than {syntax.MAX_BYTES:,} bytes, the limit for a config. Is it the right file?"
            )
        return read_text(path)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}.") from None


def _translated(layer: Layers) -> Layers:
    """Returns the layer as an elf config. A file that names no task may be another program's, which a recipe reads."""
    if "task" in layer.values or "extends" in layer.values:
        return layer
    for dialect in importlib.metadata.entry_points(group="elf.dialects"):
        with layer.locating_errors():
            translate = dialect.load()
            values = translate(layer.values)
        if values is not None:
            return Layers(values, {f"task.{key}": origin for key, origin in layer.origins.items()})
    return layer


def _mapping(value: Any, where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ConfigError(f"{where} must be a mapping of keys to values, not {show(value)}.")
    return value


def _without_other_length(base: dict[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `base` without `epochs` if `over` sets `steps`, and without `steps` if it sets `epochs`."""
    cleared = {other for key, other in _OTHER_LENGTH.items() if over.get(key) is not None}
    return {key: value for key, value in base.items() if key not in cleared}


def merge(base: Any, over: Any, key: str = "") -> Any:
    """Returns `over` merged into `base`. Mappings merge key by key, and any other value replaces the old one."""
    if not (isinstance(base, dict) and isinstance(over, dict)):
        return over
    # A different task, optimizer or schedule takes different options, so it inherits none.
    identity = "name" if key in _DEFAULT_NAMES else "schedule"
    if identity in over and over[identity] != base.get(identity, _DEFAULT_NAMES.get(key)):
        return over
    merged = dict(base)
    for name, value in over.items():
        child_key = f"{key}.{name}".lstrip(".")
        merged[name] = merge(base.get(name), value, child_key)
    return merged


def _set(node: Any, path: list[str], value: Any, key: str) -> Any:
    """Returns a copy of `node` with `value` at `path`. `key` is the whole dotted key, for messages."""
    if not path:
        return value
    first, *rest = path
    if isinstance(node, list):
        if first not in map(str, range(len(node))):
            raise ConfigError(f"{first!r} is not an index in a list of {len(node)}. Count from 0.", key)
        index = int(first)
        items = list(node)
        items[index] = _set(node[index], rest, value, key)
        return items
    if node is not None and not isinstance(node, dict):
        raise ConfigError(f"cannot set {first!r} inside {show(node)}. Give the whole mapping, as in '{{a: 1}}'.", key)
    node = node or {}
    return node | {first: _set(node.get(first), rest, value, key)}
