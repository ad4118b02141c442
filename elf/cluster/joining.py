"""Whether this process is one of several, and how it joins the others. It imports JAX only to join.

The flags say where the processes meet, or else `srun`, Open MPI's `mpirun` or a TPU's variables do.
"""

import dataclasses
import importlib.util
import ipaddress
import os
import re
from pathlib import Path
from typing import Any

from elf.errors import ConfigError, MachineError, warn

# The PCI ids of TPUs, from v2 to the 8th generation.
_GOOGLE = 0x1AE0
_TPUS = {0x27, 0x56, 0x5E, 0x62, 0x63, 0x6F, 0x76, 0x7C, 0x83}
_VISIBLE_GPUS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


@dataclasses.dataclass(frozen=True)
class Rendezvous:
    """Where the processes meet, as the flags give it."""

    coordinator: str
    num_processes: int
    process_id: int

    def __post_init__(self) -> None:
        match = re.fullmatch(r".+:(\d{1,5})", self.coordinator, re.ASCII)
        if not match or not 0 < int(match[1]) < 2**16:
            raise ConfigError(f"--coordinator is {self.coordinator!r}. Write it as HOST:PORT, such as node0:8476.")
        if not 0 <= self.process_id < self.num_processes:
            raise ConfigError(f"--process_id is {self.process_id}, but {self.num_processes} processes count from 0.")

    @property
    def is_loopback(self) -> bool:
        host = self.coordinator.rpartition(":")[0].strip("[]")
        try:
            return ipaddress.ip_address(host).is_loopback
        except ValueError:
            return host == "localhost"


ALONE = Rendezvous("localhost:1", 1, 0)
"""A process that joins no others, even as one of srun's tasks."""


def has_peers(given: Rendezvous | None) -> bool:
    """Returns whether there are other processes. It reads only the local environment, and never the network."""
    if given:
        return given.num_processes > 1
    return _placement() is not None or _is_tpu_pod()


def join(given: Rendezvous | None) -> None:
    import jax

    if has_peers(given) and not jax.distributed.is_initialized():
        _initialize(given)
    if jax.process_count() > 1 and jax.default_backend() == "cpu":
        # With jax 0.12 a program hangs against another process's unless the two are the very same: not one from the
        # cache and one fresh, nor compiled from source files at different paths.
        jax.config.update("jax_enable_compilation_cache", False)
        jax.config.update("jax_traceback_in_locations_limit", 0)


def _initialize(given: Rendezvous | None) -> None:
    """Peers that do not come within JAX's five minutes raise nothing here, since JAX then aborts the process."""
    import jax

    options = _options(given)
    jax.config.update("jax_enable_preemption_service", False)  # That service would catch SIGTERM itself.
    try:
        jax.distributed.initialize(**options)
    except (ValueError, RuntimeError, OSError) as error:
        if "before any JAX" in str(error):
            raise ConfigError(
                "this process is one of several hosts, but JAX was used before they could join. Name the task in the "
                "config, or call jax.distributed.initialize() at the top of your script."
            ) from None
        problem = f"cannot join the other hosts: {str(error).rstrip('.')}."
        if "be defined" in str(error):  # JAX has found no scheduler that it knows.
            raise ConfigError(f"{problem} Give --coordinator, --num_processes and --process_id.") from None
        raise MachineError(f"{problem} Check that all hosts are up and reach one another, and run again.") from None


def _options(given: Rendezvous | None) -> dict[str, Any]:
    """Returns the arguments of `jax.distributed.initialize`. JAX detects whatever they leave out."""
    options: dict[str, Any] = {}
    place = _placement()
    if given:
        options = {
            "coordinator_address": given.coordinator,
            "num_processes": given.num_processes,
            "process_id": given.process_id,
            "cluster_detection_method": "deactivate",
            "coordinator_bind_address": given.coordinator if given.is_loopback else None,
        }
    elif place and place.needs_mpi4py:
        if not importlib.util.find_spec("mpi4py"):
            raise ConfigError("under Open MPI 5 or later, the hosts need mpi4py to join. Run: pip install mpi4py")
        options["cluster_detection_method"] = "mpi4py"
    if place and not os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        options["local_device_ids"] = _own_gpus(place)
    if seconds := _heartbeat_seconds():
        options["heartbeat_timeout_seconds"] = seconds
    return options


def _heartbeat_seconds() -> int | None:
    """Returns how long a process may be silent before the others give it up, or None for JAX's default."""
    text = os.environ.get("ELF_HEARTBEAT_SECONDS")
    if not text:
        return None
    if not re.fullmatch(r"[1-9][0-9]{0,5}", text):
        raise ConfigError(f"ELF_HEARTBEAT_SECONDS is {text!r}. Give a whole number of seconds, or unset it.")
    return int(text)


@dataclasses.dataclass(frozen=True)
class _Placement:
    """The place of one of a job's several processes."""

    local_rank: int
    """Its number among the job's processes on this machine."""
    local_processes: int
    """How many of the job's processes this machine has."""
    needs_mpi4py: bool = False
    """Whether only MPI itself can tell where the other processes are."""


def _placement() -> _Placement | None:
    """Returns this process's place, or None unless a scheduler has started it as one of several."""
    # Open MPI comes first, as in JAX. Inside Slurm, its ranks inherit the variables of the step that ran its daemons.
    if _number("OMPI_COMM_WORLD_SIZE", 1) > 1:
        return _Placement(
            local_rank=_number("OMPI_COMM_WORLD_LOCAL_RANK", 0),
            local_processes=_number("OMPI_COMM_WORLD_LOCAL_SIZE", 1),
            needs_mpi4py="OMPI_MCA_orte_hnp_uri" not in os.environ,  # Open MPI 5 no longer gives this address.
        )
    # Slurm's batch shell has SLURM_NTASKS too. Only a task of srun has a step's list of nodes.
    if "SLURM_STEP_NODELIST" in os.environ and _number("SLURM_STEP_NUM_TASKS", 1) > 1:
        return _Placement(local_rank=_number("SLURM_LOCALID", 0), local_processes=_slurm_tasks_on_this_node())
    return None


def _slurm_tasks_on_this_node() -> int:
    """Slurm writes `2(x3),1` for two tasks on each of three nodes, and one on the fourth."""
    tasks_by_node: list[int] = []
    for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", "1")):
        tasks_by_node += [int(tasks)] * int(nodes or 1)
    node = min(_number("SLURM_NODEID", 0), len(tasks_by_node) - 1)
    return tasks_by_node[node]


def _own_gpus(place: _Placement) -> list[int]:
    """Returns which of the GPUs that this process sees are its own. An empty list stands for all, as it does in JAX."""
    if place.local_processes == 1:
        return []
    visible = _count_visible_gpus()
    if not visible:
        return [place.local_rank]  # This is JAX's own choice.
    sees_only_its_own = visible < max(place.local_processes, _number("SLURM_GPUS_ON_NODE", 0))
    if sees_only_its_own:
        return []
    share, left_over = divmod(visible, place.local_processes)
    if left_over and place.local_rank == 0:
        warn(
            f"{place.local_processes} processes cannot share this machine's {visible} GPUs evenly, so only "
            f"{visible - left_over} are used. Start one process for each GPU, or one for each machine."
        )
    return list(range(place.local_rank * share, (place.local_rank + 1) * share))


def _count_visible_gpus() -> int:
    """Counts them without starting a driver, which must wait until the processes have joined."""
    for name in _VISIBLE_GPUS:
        if listed := os.environ.get(name):
            return len(listed.split(","))
    return _number("SLURM_GPUS_ON_NODE", 0) or len(list(Path("/dev").glob("nvidia[0-9]*")))


def _is_tpu_pod() -> bool:
    if "tpu" not in (os.environ.get("JAX_PLATFORMS") or "tpu") or not _has_tpu():
        return False
    workers = os.environ.get("TPU_PROCESS_ADDRESSES") or os.environ.get("TPU_WORKER_HOSTNAMES")
    if file := os.environ.get("TPU_PROCESS_ADDRESSES_PATH"):
        try:
            workers = Path(file).read_text().strip()
        except OSError:
            workers = None
        if not workers:
            return True  # It must not train alone because its list of peers is missing. Joining says what is wrong.
    if workers is None:  # On a TPU VM only JAX can find the peers. A notebook's TPU turns that look-up off.
        return "TPU_SKIP_MDS_QUERY" not in os.environ
    return "," in workers or os.environ.get("MEGASCALE_NUM_SLICES", "1") != "1"


def _has_tpu() -> bool:
    pci = Path("/sys/bus/pci/devices")
    ids = ([int((device / name).read_text(), 16) for name in ("vendor", "device")] for device in pci.glob("*"))
    return any(vendor == _GOOGLE and device in _TPUS for vendor, device in ids)


def _number(variable: str, default: int) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else default
