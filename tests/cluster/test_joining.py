"""JAX's own detection runs on the variables that Slurm 22.05 and Open MPI 4.1 set. Only its network is replaced."""

import importlib.util
import json
import os
import shutil
import socket
import sys
import types
from pathlib import Path
from unittest import mock

import jax
import pytest
from jax._src import distributed, xla_bridge  # noqa: TID251
from jax._src.clusters import cloud_tpu_cluster  # noqa: TID251

from elf.cluster import joining
from elf.errors import ConfigError, ElfWarning, RunError
from tests import isolated, needs, runs
from tests.cluster import pod

BY_HAND = joining.Rendezvous("node0:8476", 4, 1)


@pytest.fixture
def join(monkeypatch):
    """Joins with only these variables set, and gives what JAX made of them, or None if the process stays alone."""

    def join(variables, given=None):
        native, state = mock.Mock(), distributed.State()
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", variables)
            patch.setattr(distributed, "_jax", native)
            patch.setattr(distributed, "global_state", state)
            patch.setattr(xla_bridge, "backends_are_initialized", lambda: False)
            joining.join(given)
        if not state.client:
            return None
        return types.SimpleNamespace(
            rank=(state.process_id, state.num_processes),
            gpus=jax.config.values["jax_cuda_visible_devices"],
            heartbeat=native.get_distributed_runtime_client.call_args.kwargs["heartbeat_timeout"],
        )

    jax.devices()
    before = jax.config.values
    yield join
    for name, value in jax.config.values.items():
        if value != before[name]:
            jax.config.update(name, before[name])


def srun(tasks, per_node, node=0, local_rank=0, rank=0, visible=None, on_node=None):
    variables = {"SLURM_JOB_ID": 7, "SLURM_STEP_NODELIST": "n[1-4]", "SLURM_STEP_TASKS_PER_NODE": per_node}
    variables |= {"SLURM_NTASKS": tasks, "SLURM_STEP_NUM_TASKS": tasks}
    variables |= {"SLURM_NODEID": node, "SLURM_LOCALID": local_rank, "SLURM_PROCID": rank}
    variables |= {"CUDA_VISIBLE_DEVICES": visible, "SLURM_GPUS_ON_NODE": on_node}
    return {name: str(value) for name, value in variables.items() if value is not None}


def mpirun(version=4):
    """The last rank of four, on the second of two nodes."""
    numbers = {"SIZE": "4", "RANK": "3", "LOCAL_SIZE": "2", "LOCAL_RANK": "1"}
    variables = {f"OMPI_COMM_WORLD_{name}": value for name, value in numbers.items()}
    if version == 4:
        variables["OMPI_MCA_orte_hnp_uri"] = "1828519936.0;tcp://127.0.0.1:57691"
    return variables


def test_a_silent_host_is_given_up_after_jaxs_100_seconds_unless_the_variable_says_otherwise(join):
    assert join({}, BY_HAND).heartbeat == 100
    assert join({"ELF_HEARTBEAT_SECONDS": "7"}, BY_HAND).heartbeat == 7
    with pytest.raises(ConfigError, match="ELF_HEARTBEAT_SECONDS is '0'"):
        join({"ELF_HEARTBEAT_SECONDS": "0"}, BY_HAND)


@pytest.mark.parametrize("given", [None, BY_HAND], ids=["detected", "with --coordinator"])
@pytest.mark.parametrize(
    ("variables", "gpus"),
    [
        pytest.param(srun(2, "1(x2)", node=1, visible="0,1,2,3", on_node=4), "all", id="a task for each node"),
        pytest.param(srun(4, "4", local_rank=3, visible="0,1,2,3", on_node=4), "3", id="a task for each GPU"),
        pytest.param(srun(2, "2", local_rank=1, visible="4,5,6,7", on_node=4), "2,3", id="two GPUs for each task"),
        pytest.param(srun(2, "2", local_rank=1, visible="1", on_node=2), "all", id="--gpus-per-task=1"),
        pytest.param(srun(2, "2", local_rank=1, visible="2,3", on_node=4), "all", id="--gpus-per-task=2"),
        pytest.param(srun(2, "2", local_rank=1, on_node=4), "2,3", id="--gpu-bind=none"),
        pytest.param(srun(7, "2(x3),1", node=2, visible="0,1", on_node=2), "0", id="a full node of unequal ones"),
        pytest.param(srun(7, "2(x3),1", node=3, visible="0,1", on_node=2), "all", id="the last of unequal nodes"),
        pytest.param(mpirun() | {"CUDA_VISIBLE_DEVICES": "0,1"}, "1", id="mpirun"),
        pytest.param(srun(2, "1(x2)", visible="0,1,2") | {"JAX_LOCAL_DEVICE_IDS": "1,2"}, "1,2", id="the user's own"),
    ],
)
def test_every_gpu_of_a_node_goes_to_exactly_one_process(join, variables, gpus, given):
    assert join(variables, given).gpus == gpus


def test_gpus_that_stay_idle_are_warned_of(join):
    with pytest.warns(ElfWarning, match="4 GPUs evenly, so only 3 are used"):
        assert join(srun(3, "3", visible="0,1,2,3", on_node=4)).gpus == "0"


def test_ranks_of_mpirun_join_inside_the_step_of_one_task_that_started_their_daemon(join):
    assert join(srun(1, "1") | mpirun()).rank == (3, 4)


def test_open_mpi_5_asks_for_mpi4py_and_never_takes_slurms_numbers(join, monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(ConfigError, match="pip install mpi4py"):
        join(srun(2, "1(x2)") | mpirun(5))
    mpi4py = mock.Mock(__spec__=importlib.util.spec_from_loader("mpi4py", None))
    world = {"Get_rank.return_value": 3, "Get_size.return_value": 4, "bcast.return_value": "n1:61440"}
    mpi4py.MPI.COMM_WORLD.configure_mock(**world)
    monkeypatch.setitem(sys.modules, "mpi4py", mpi4py)
    assert join(srun(2, "1(x2)") | mpirun(5)).rank == (3, 4)


@pytest.fixture
def tpu_host(tmp_path, monkeypatch):
    """The variables of a host with a v5e chip, which never asks a metadata server."""
    (tmp_path / "pci/0").mkdir(parents=True)
    (tmp_path / "pci/0/vendor").write_text("0x1ae0\n")
    (tmp_path / "pci/0/device").write_text("0x0063\n")
    glob, pci = Path.glob, Path("/sys/bus/pci/devices")
    monkeypatch.setattr(Path, "glob", lambda path, pattern: glob(tmp_path / "pci" if path == pci else path, pattern))
    monkeypatch.setattr(cloud_tpu_cluster, "running_in_cloud_tpu_vm", True)
    monkeypatch.setattr(cloud_tpu_cluster, "get_metadata", lambda key: ("", 404))
    monkeypatch.setattr(socket, "gethostbyname", lambda name: "127.0.0.1")
    return {"TPU_SKIP_MDS_QUERY": "1", "TPU_WORKER_ID": "1"}


@pytest.mark.skipif(jax.__version__.startswith("0.10."), reason="this JAX does not read the file")
def test_tpu_hosts_that_are_listed_in_a_file_join_and_never_train_alone_without_it(join, tpu_host, tmp_path):
    file = tmp_path / "addresses"
    variables = tpu_host | {"TPU_PROCESS_ADDRESSES_PATH": str(file)}
    with pytest.raises(RunError, match="addresses"):
        join(variables)
    file.write_text("a:8471\n")
    assert join(variables | {"TPU_WORKER_HOSTNAMES": "a,b"}) is None
    file.write_text("a:8471,b:8471\n")
    assert join(variables).rank == (1, 2)


def test_a_coordinator_whose_name_does_not_resolve_yet_is_worth_a_restart(join, tpu_host, monkeypatch):
    def give_up(address, seconds):
        raise RuntimeError(f"Failed to recognize coordinator address {address}")

    monkeypatch.setattr(cloud_tpu_cluster.BaseTpuCluster, "wait_for_coordinator", give_up)
    with pytest.raises(RunError, match="cannot join the other hosts"):  # A RunError exits with 1.
        join(tpu_host | {"TPU_WORKER_HOSTNAMES": "a,b"})


@pytest.mark.slow
def test_the_real_mpirun_trains_on_two_hosts_inside_a_slurm_step_of_one_task(tmp_path):
    if not shutil.which("mpirun.openmpi"):
        needs.lacking("this needs Debian's openmpi-bin")
    (tmp_path / "a.json").write_text(json.dumps(pod.config(steps=2)))
    launcher = ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", 2]
    inherited = [f"{name}={value}" for name, value in srun(1, "1").items()]
    train = [sys.executable, runs.ROOT / "train.py", f"--config={tmp_path}/a.json", f"--workdir={tmp_path}/run"]
    code, output = isolated.run(*launcher, "env", *inherited, *train, env={"JAX_NUM_CPU_DEVICES": "1"})
    assert code == 0 and "on 2 x cpu" in output, output
