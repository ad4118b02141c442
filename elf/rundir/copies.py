"""A save's own copy of the arrays. The loop waits for it, since the next step overwrites the state."""

from collections.abc import Mapping
from typing import Any

import jax

from elf.cluster.sharding import bytes_on_device, to_host

_USABLE_MEMORY_SHARE = 0.9


def make(arrays: Mapping[str, Any], step_bytes: int) -> dict[str, Any]:
    """Copies within the devices if they have room, since that is faster, and otherwise to the host.

    `step_bytes` is the memory that a step's temporaries take on each device.
    """
    on_devices = {name: array for name, array in arrays.items() if isinstance(array, jax.Array)}
    needed = bytes_on_device(on_devices) + step_bytes
    devices = {device for array in on_devices.values() for device in array.devices()}
    if any(needed > free_bytes(device) for device in devices):
        return dict(jax.device_get(arrays))
    shardings = {name: array.sharding for name, array in on_devices.items()}
    return dict(arrays) | jax.device_put(on_devices, shardings, may_alias=False)


def move_to_host(copy: dict[str, Any]) -> None:
    """Replaces the arrays in place, so that the devices get their memory back."""
    copy.update(to_host(copy))


def free_bytes(device: Any) -> float:
    """A CPU device tells of none, and its copy to the host is free anyway."""
    statistics = device.memory_stats() or {}
    return float(_USABLE_MEMORY_SHARE * statistics.get("bytes_limit", 0) - statistics.get("bytes_in_use", 0))
