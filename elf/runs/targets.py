"""The hardware that `elf plan --target` compiles for, as devices that exist only for the compiler."""

import dataclasses
import importlib.util
import math
import os
from typing import Any

from jax.experimental import topologies

from elf.errors import ConfigError, listing, suggest
from elf.step import compiler

_GPUS_IN_A_HOST = 8


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gpu:
    """The figures are those of XLA's own description of each card."""

    kind: str
    memory_bytes: int
    capability: int
    cores: int
    units_per_core: int = 128
    shared_bytes_per_core: int = 233_472
    cache_bytes: int = 52_428_800
    bytes_per_second: int
    gigahertz: float

    def check(self, count: int) -> None:
        if count > _GPUS_IN_A_HOST and count % _GPUS_IN_A_HOST:
            raise ConfigError(f"--devices is {count}, but a host has {_GPUS_IN_A_HOST} GPUs. Give a multiple of that.")
        if not any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13)):
            raise ConfigError(
                "a GPU target needs XLA's GPU compiler, which runs on Linux. "
                "In elf's folder, run: pip install '.[plan]'"
            )

    def devices(self, count: int) -> list[Any]:
        per_host = min(count, _GPUS_IN_A_HOST)
        topology = f"1x{count // per_host}x{per_host}"
        return topologies.get_topology_desc(platform="cuda", target_config=self._description, topology=topology).devices

    def compiler_options(self) -> dict[str, Any]:
        """Returns a run's options, except that no kernel of cuDNN is built, since that needs the device."""
        return compiler.options("gpu") | {"xla_gpu_experimental_disable_binary_libraries": True}

    @property
    def _description(self) -> str:
        """The card as a `GpuTargetConfigProto`, in the text form of protocol buffers."""
        features = "NONE" if self.capability < 9 else "ACCELERATED_FEATURES"
        return f"""
            platform_name: "CUDA"
            device_description_str: "{self.kind}"
            dnn_version_info {{ major: 9 minor: 10 }}
            runtime_version {{ major: 12 minor: 9 }}
            gpu_device_info {{
              cuda_compute_capability {{ major: {self.capability} feature_extension: {features} }}
              device_memory_size: {self.memory_bytes}
              memory_bandwidth: {self.bytes_per_second}
              l2_cache_size: {self.cache_bytes}
              clock_rate_ghz: {self.gigahertz}
              core_count: {self.cores}
              fpus_per_core: {self.units_per_core}
              shared_memory_per_core: {self.shared_bytes_per_core}
              shared_memory_per_block_optin: {self.shared_bytes_per_core - 1024}
              shared_memory_per_block: 49152
              threads_per_warp: 32
              threads_per_block_limit: 1024
              threads_per_core_limit: 2048
              registers_per_block_limit: 65536
              registers_per_core_limit: 65536
              block_dim_limit_x: 2147483647
              block_dim_limit_y: 65535
              block_dim_limit_z: 65535
            }}"""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tpu:
    generation: str
    memory_bytes: int
    slices: tuple[str, ...]
    """The shapes in which its chips can be had."""
    chip: str = "default"
    """With `megacore`, a chip's two cores are one device."""

    def check(self, count: int) -> None:
        if count not in self._shapes:
            counts = listing(self._shapes, 20)
            raise ConfigError(f"--devices is {count}, but a {self.generation} slice has {counts} chips.")
        if not importlib.util.find_spec("libtpu"):
            raise ConfigError(
                "a TPU target needs libtpu, which runs on Linux. In elf's folder, run: pip install '.[tpu]'"
            )

    def devices(self, count: int) -> list[Any]:
        # Without these, libtpu asks the cloud's metadata server what machine it is on.
        os.environ["TPU_SKIP_MDS_QUERY"] = "1"
        os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5litepod-8")
        os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
        host = (1, 1, 1) if count == 1 else (2, 2, 1)
        name = f"{self.generation}:{self._shapes[count]}"
        return topologies.get_topology_desc(name, "tpu", chip_config_name=self.chip, chips_per_host_bounds=host).devices

    def compiler_options(self) -> dict[str, Any]:
        return {}

    @property
    def _shapes(self) -> dict[int, str]:
        return {math.prod(map(int, shape.split("x"))): shape for shape in self.slices}


Target = Gpu | Tpu

_SQUARES = ("1x1", "2x2", "2x4", "4x4", "4x8", "8x8", "8x16", "16x16")
_CUBES = ("2x2x1", "2x2x2", "2x2x4", "2x4x4", "4x4x4", "4x4x8", "4x8x8", "8x8x8", "8x8x16", "8x16x16", "16x16x16")
TARGETS: dict[str, Target] = {
    "a100": Gpu(
        kind="NVIDIA A100-SXM4-80GB",
        memory_bytes=85_100_068_864,
        capability=8,
        cores=108,
        units_per_core=64,
        shared_bytes_per_core=167_936,
        cache_bytes=41_943_040,
        bytes_per_second=2_039_040_000_000,
        gigahertz=1.41,
    ),
    "h100": Gpu(
        kind="NVIDIA H100 80GB HBM3",
        memory_bytes=84_942_979_072,
        capability=9,
        cores=132,
        bytes_per_second=3_352_320_000_000,
        gigahertz=1.98,
    ),
    "h200": Gpu(
        kind="NVIDIA H200",
        memory_bytes=151_397_597_184,
        capability=9,
        cores=132,
        bytes_per_second=4_800_000_000_000,
        gigahertz=1.98,
    ),
    "b200": Gpu(
        kind="NVIDIA B200",
        memory_bytes=191_502_876_672,
        capability=10,
        cores=148,
        cache_bytes=132_644_864,
        bytes_per_second=7_672_320_000_000,
        gigahertz=1.965,
    ),
    "v5e": Tpu(generation="v5e", memory_bytes=16 * 10**9, slices=_SQUARES),
    "v5p": Tpu(generation="v5p", memory_bytes=95 * 10**9, slices=_CUBES, chip="megacore"),
    "v6e": Tpu(generation="v6e", memory_bytes=32 * 10**9, slices=_SQUARES),
}


def find(name: str) -> Target:
    if name.lower() not in TARGETS:
        raise ConfigError(f"--target is {name!r}, which elf does not know. {suggest(name, TARGETS)}")
    return TARGETS[name.lower()]
