"""Every test gets four CPU devices, caches of its own, seeded hypothesis and no network but loopback.

With $ELF_TEST_GPU, as under `make test-gpu`, it gets the GPU instead, and XLA as users have it.
"""

import gc
import ipaddress
import json
import os
import signal
import sys
from pathlib import Path

import hypothesis
import jax
import numpy as np
import pytest

from scripts import fetch_models
from tests import needs

# Pretrained models come from where `make models` put them, though the tests move the other caches.
os.environ.setdefault(
    "HF_HOME", os.path.join(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "huggingface")
)
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["ELF_HEARTBEAT_SECONDS"] = "20"  # By default, hosts would wait 100 s for one that a test has killed.
os.environ["JAX_PLATFORMS"] = "cuda,cpu" if needs.ON_GPU else "cpu"
jax.config.update("jax_platforms", os.environ["JAX_PLATFORMS"])
if needs.ON_GPU:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Several processes share it.
else:
    jax.config.update("jax_num_cpu_devices", 4)
    # Compiling takes most of the time here. Later releases abort on the second flag.
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    jax.config.update("jax_disable_most_optimizations", True)
    os.environ["XLA_FLAGS"] = "--xla_cpu_parallel_codegen_split_count=1"
    if jax.__version__.startswith("0.10."):
        os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"

# A job that was started with & or nohup ignores these, and so would its children.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)

hypothesis.settings.register_profile("elf", derandomize=True, deadline=None, database=None, max_examples=50)
hypothesis.settings.load_profile("elf")


def refuse_remote_hosts(event, arguments):
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in (None, "localhost") and not (host[0].isdigit() and ipaddress.ip_address(host).is_loopback):
        raise AssertionError(f"a test reached for {host}")


sys.addaudithook(refuse_remote_hosts)


def pytest_collection_finish():
    """Tracing makes many short-lived objects, and collecting them would take a tenth of the time."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(scope="session", autouse=True)
def private_folders(tmp_path_factory):
    """Through the environment, so that child processes get them too."""
    root = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(root / "cache"))
        patch.setenv("TFDS_DATA_DIR", str(root / "tfds"))
        patch.delenv("ELF_FASHION_MNIST", raising=False)
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        # Many tests, on all workers, compile the same few programs.
        shared = root.parents[1 if "PYTEST_XDIST_WORKER" in os.environ else 0]
        folder = os.environ.get("JAX_COMPILATION_CACHE_DIR") or str(shared / "xla")
        compiled = {"jax_compilation_cache_dir": folder, "jax_persistent_cache_min_compile_time_secs": 0}
        for name, value in compiled.items():
            patch.setenv(name.upper(), str(value))
            jax.config.update(name, value)
        yield


@pytest.fixture(scope="session")
def reference():
    """Reads expected values, such as `optim/globs.json`, or gives a folder's path. Mark the test `reference` too."""

    def read(name):
        path = Path(os.environ.get("ELF_SHARED", Path(__file__).parents[2] / "shared")) / "reference" / name
        if not path.exists():
            needs.lacking(f"the reference values are absent: set $ELF_SHARED to a folder with reference/{name}")
        if path.suffix == ".npz":
            return dict(np.load(path))
        return path if path.is_dir() else json.loads(path.read_text())

    return read


@pytest.fixture(scope="session")
def pretrained():
    """Gives back a hub model's name, if it has been fetched."""

    def need(model):
        if not all(isinstance(huggingface_hub.try_to_load_from_cache(model, file), str) for file in fetch_models.FILES):
            pytest.skip(f"{model} is absent, and tests stay offline: run `make models` where there is a network")
        return model

    import huggingface_hub

    return need
