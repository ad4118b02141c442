"""The global random generators: Python's, NumPy's and PyTorch's. Libraries such as torchvision draw from those.

All threads share them. So code that uses one is given them seeded for each example, and by one thread at a time.
"""

import contextlib
import os
import random
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np

T = TypeVar("T")

_LOCK = threading.RLock()  # It is one for the process, since training and evaluation may load at the same time.


class _Generator(NamedTuple):
    seed: Callable[[int], object]
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]
    draw: Callable[[], float]


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Gives the block the generators with this seed of 64 bits, and afterwards puts back the program's own states."""
    with _LOCK, contextlib.ExitStack() as stack:
        for generator in _generators():
            stack.callback(generator.set_state, generator.get_state())
            generator.seed(seed)
        yield


def watched(function: Callable[[], T]) -> tuple[T, bool]:
    """Returns what the function gives, and whether it has seeded a global generator or drawn from one."""
    seed = int.from_bytes(os.urandom(8))

    def draws() -> list[float]:
        return [generator.draw() for generator in _generators()]

    with seeded(seed):
        untouched = draws()
    with seeded(seed):
        with _noting_restores() as restores:
            result = function()
        return result, bool(restores) or draws() != untouched


def _generators() -> list[_Generator]:
    def seed_numpy(seed: int) -> None:
        np.random.seed(divmod(seed, 2**32))

    generators = [
        _Generator(random.seed, random.getstate, random.setstate, random.random),
        _Generator(seed_numpy, lambda: np.random.get_state(legacy=False), np.random.set_state, np.random.random),
    ]
    torch: Any = sys.modules.get("torch")  # Code that uses it has imported it.
    if default := getattr(torch, "default_generator", None):

        def draw() -> float:
            return torch.rand((), generator=default, device="cpu").item()

        generators.append(_Generator(default.manual_seed, default.get_state, default.set_state, draw))
    return generators


@contextlib.contextmanager
def _noting_restores() -> Iterator[set[str]]:
    """Notes the calls that put a state back, as `torch.random.fork_rng` does. Such code leaves no other trace."""
    calls: set[str] = set()

    def noting(name: str, setter: Callable[..., Any]) -> Callable[..., Any]:
        def set_state(*arguments: Any, **options: Any) -> Any:
            calls.add(name)
            return setter(*arguments, **options)

        return set_state

    setters = {"random": "setstate", "numpy.random": "set_state"}
    setters |= dict.fromkeys(["torch", "torch.random"], "set_rng_state")
    with contextlib.ExitStack() as stack:
        for module_name, name in setters.items():
            module = sys.modules.get(module_name)
            if setter := getattr(module, name, None):
                stack.callback(setattr, module, name, setter)
                setattr(module, name, noting(name, setter))
        yield calls
