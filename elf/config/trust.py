"""What a stored config may import and call. A run may be somebody else's, so its config is data and not a program.

It may name the user's own code, an optax function, a `Task` class, or a function that is annotated to return one.
Importing a module already runs it, so a module is judged by its files before it is imported.
"""

import contextlib
import functools
import hashlib
import importlib.util
import inspect
import os
import re
import sys
import sysconfig
import typing
from pathlib import Path
from typing import Any

from elf.cache_folder import user_cache

_ELF = Path(__file__).resolve().parents[1]
_IMPORTS_ELF = re.compile(rb"^[ \t]*(from elf\b|import ([\w.]+, *)*elf\b)", re.MULTILINE)


def may_import(module: str, run: Path) -> bool:
    """Returns whether the stored config of this run may import a module. Its parent must be imported already."""
    if module in sys.modules:
        return True
    spec = importlib.util.find_spec(module)
    if spec is None or (spec.origin is None and spec.submodule_search_locations is not None):
        return True  # It is missing or only a folder, so no code would run.
    if not spec.has_location or _is_inside(spec.origin, run):
        return False
    if _is_own_file(spec.origin, run):
        return True
    package = module.partition(".")[0]
    return not module.endswith("__main__") and (package in ("elf", "optax") or _is_written_for_elf(package))


def may_call(module: Any, attributes: list[str], run: Path, *, is_chosen: bool) -> bool:
    """Returns whether the stored config may call what these attributes of a module lead to.

    With `is_chosen`, the user has given the config to train with. It may then call any package that is written for elf.
    """
    *owners, function = [functools.reduce(getattr, attributes[:end], module) for end in range(len(attributes) + 1)]
    if _gives_a_task(function):
        return True
    if not all(inspect.ismodule(owner) or inspect.isclass(owner) for owner in owners):
        return False  # It is a method of some object, such as a path.
    home = _home(function, owners[-1])
    package = home.partition(".")[0]
    file = getattr(sys.modules.get(home), "__file__", None)
    if file is None:
        return home == "__main__"  # This is a notebook.
    if package == "optax" or _is_own_file(file, run):
        return True
    return is_chosen and package != "elf" and not _is_inside(file, run) and _is_written_for_elf(package)


def may_search(folder: str, run: Path, *, is_chosen: bool) -> bool:
    """Returns whether to look for modules in a folder that a stored config names."""
    if _is_inside(folder, run):
        return False
    # Such a folder's modules could be named from the working directory anyway.
    is_below = all(part.isidentifier() for part in Path(os.path.relpath(os.path.realpath(folder))).parts)
    return is_chosen or is_below or os.path.exists(_note_of(folder))


def remember(folder: str) -> None:
    """Notes that the user has run code from this folder. The note is in their cache, where no run can put one."""
    note = _note_of(folder)
    with contextlib.suppress(OSError):  # A later command then asks for the folder again.
        note.parent.mkdir(0o700, exist_ok=True)
        note.touch(0o600)


def _note_of(folder: str) -> Path:
    return user_cache() / "own-folders" / hashlib.sha256(os.fsencode(os.path.realpath(folder))).hexdigest()[:16]


def _gives_a_task(function: Any) -> bool:
    result = function
    if inspect.isfunction(function):
        result = function.__annotations__.get("return")
        if isinstance(result, str):  # Only this one is resolved, since another may name what is not imported.
            try:
                result = eval(result, {"elf": sys.modules["elf"]} | inspect.unwrap(function).__globals__)
            except Exception:
                return False
    ancestors = getattr(typing.get_origin(result) or result, "__mro__", ())
    return any((ancestor.__module__, ancestor.__name__) == ("elf.task", "Task") for ancestor in ancestors)


def _home(function: Any, owner: Any) -> str:
    """Returns the module that answers for a callable. A module's imports are not its own, but what it has built is."""
    name = getattr(function, "__qualname__", None)
    if inspect.ismodule(owner) and (name is None or "<locals>" in name):  # It is a partial or a closure.
        return owner.__name__
    return getattr(function, "__module__", None) or ""


def _is_own_file(file: Any, run: Path) -> bool:
    return not (_is_installed(file) or _is_inside(file, run) or _is_inside(file, _ELF))


def _is_installed(file: Any) -> bool:
    libraries = (Path(sysconfig.get_path(name)) for name in ("stdlib", "platstdlib", "purelib", "platlib"))
    is_in_other_site = not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)
    return is_in_other_site or any(_is_inside(file, library) for library in libraries)


def _is_inside(path: Any, folder: Path) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))


def _is_written_for_elf(package: str) -> bool:
    """Returns whether any file of an installed package imports elf, as one that holds a task must."""
    spec = None if package in sys.stdlib_module_names else importlib.util.find_spec(package)
    if spec is None:
        return False
    folders = spec.submodule_search_locations
    files = (file for folder in folders for file in Path(folder).rglob("*.py")) if folders else [Path(str(spec.origin))]
    return any(_IMPORTS_ELF.search(file.read_bytes()) for file in files if file.is_file())
