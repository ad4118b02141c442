"""What `srun` and Open MPI's `mpirun` tell a process about its place in a job, and which GPUs follow from that."""

import dataclasses
import os
import re
from pathlib import Path

from elf.errors import warn

_VISIBLE_GPUS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


@dataclasses.dataclass(frozen=True)
class Placement:
    """The place of one of a job's several processes."""

    local_rank: int
    """Its number among the job's processes on this machine."""
    local_processes: int
    """How many of the job's processes this machine has."""
    needs_mpi4py: bool = False
    """Whether only MPI itself can tell where the other processes are."""


def placement() -> Placement | None:
    """Returns this process's place, or None unless a scheduler has started it as one of several."""
    # Open MPI comes first, as in JAX. Inside Slurm, its ranks inherit the variables of the step that ran its daemons.
    if _number("OMPI_COMM_WORLD_SIZE", 1) > 1:
        return Placement(
            local_rank=_number("OMPI_COMM_WORLD_LOCAL_RANK", 0),
            local_processes=_number("OMPI_COMM_WORLD_LOCAL_SIZE", 1),
            needs_mpi4py="OMPI_MCA_orte_hnp_uri" not in os.environ,  # Open MPI 5 no longer gives this address.
        )
    # Slurm's batch shell has SLURM_NTASKS too. Only a task of srun has a step's list of nodes.
    if "SLURM_STEP_NODELIST" in os.environ and _number("SLURM_STEP_NUM_TASKS", 1) > 1:
        return Placement(local_rank=_number("SLURM_LOCALID", 0), local_processes=_slurm_tasks_on_this_node())
    return None


def own_gpus(place: Placement) -> list[int]:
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
    """Counts them without starting a driver, which must wait until the hosts have joined."""
    for name in _VISIBLE_GPUS:
        if listed := os.environ.get(name):
            return len(listed.split(","))
    return _number("SLURM_GPUS_ON_NODE", 0) or len(list(Path("/dev").glob("nvidia[0-9]*")))


def _slurm_tasks_on_this_node() -> int:
    """Slurm writes `2(x3),1` for two tasks on each of three nodes, and one on the fourth."""
    tasks_by_node: list[int] = []
    for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", "1")):
        tasks_by_node += [int(tasks)] * int(nodes or 1)
    node = min(_number("SLURM_NODEID", 0), len(tasks_by_node) - 1)
    return tasks_by_node[node]


def _number(variable: str, default: int) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else default
