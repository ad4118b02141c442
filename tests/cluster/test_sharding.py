import dataclasses
import os
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import linen, nnx
from jax.sharding import PartitionSpec

import elf
from elf.cluster import joining
from elf.mesh import MeshConfig, arrange, make_mesh
from tests import runs, toys
from tests.cluster import pod

PCI = Path("/sys/bus/pci/devices")


def shard(array):
    return array.addressable_shards[0].data.shape


@pytest.mark.slow
def test_with_fsdp_a_device_holds_its_share_of_a_new_a_resumed_and_a_warm_started_state(tmp_path):
    config, whole = runs.config(mesh={"data": 1, "fsdp": 4}, steps=2), 4 * 4 * (4 * 512 + 6 * 512)
    starts = [("a", config), ("a", config | {"steps": 3}), ("b", config | {"init": {"from": str(tmp_path / "a")}})]
    for name, settings in starts:
        state = elf.train(settings, tmp_path / name, task=toys.linen_task(512), train_data=toys.blobs())
        arrays = [x for x in jax.tree.leaves(state) if x.ndim]
        assert sum(x.nbytes for x in arrays) > whole
        assert sum(x.addressable_shards[0].data.nbytes for x in arrays) < sum(x.nbytes for x in arrays) / 3.9


class NnxNet(nnx.Module):
    def __init__(self):
        kernel = nnx.with_partitioning(nnx.initializers.lecun_normal(), (None, "tensor"))
        self.up = nnx.Linear(4, 16, kernel_init=kernel, rngs=nnx.Rngs(0))
        self.head = nnx.Linear(16, 3, rngs=nnx.Rngs(1))

    def __call__(self, x):
        return self.head(nnx.relu(self.up(x)))


def nnx_task():
    return elf.FlaxTask(NnxNet(), toys.cross_entropy, inputs="x")


@pytest.mark.parametrize("task", ["tests.cluster.pod:Task", "tests.cluster.test_sharding:nnx_task"])
@pytest.mark.slow
def test_parameters_follow_their_metadata_and_slots_and_averages_follow_them(tmp_path, task):
    state = elf.train(pod.config(task={"name": task}, mesh={"fsdp": 2, "tensor": 2}, steps=1), tmp_path)
    kernels = [x for x in jax.tree.leaves(state) if x.shape == (4, 16)]
    assert [shard(x) for x in kernels] == [(4, 8)] * 3
    assert shard(state.params["head"]["kernel"])[0] == len(state.params["head"]["kernel"]) // 2


class Annotated(linen.Module):
    box: object
    names: tuple
    constrains: bool = False

    @linen.compact
    def __call__(self, x):
        x = jax.lax.with_sharding_constraint(x, PartitionSpec("data")) if self.constrains else x
        return linen.Dense(6, kernel_init=self.box(linen.initializers.ones, self.names), name="head")(x)


def train(workdir, model, **mesh):
    task = elf.FlaxTask(model, toys.cross_entropy, inputs="x")
    return shard(
        elf.train(runs.config(mesh=mesh), workdir, task=task, train_data=toys.blobs()).params["head"]["kernel"]
    )


@pytest.mark.slow
def test_logical_names_constraints_and_metadata_for_another_mesh_all_train(tmp_path):
    with linen.logical_axis_rules([("out", "tensor")]):
        assert train(tmp_path / "a", Annotated(linen.with_logical_partitioning, ("in", "out")), tensor=2) == (4, 3)
    assert train(tmp_path / "b", Annotated(linen.with_partitioning, ("tensor", None), True), tensor=2) == (2, 6)
    assert train(tmp_path / "c", Annotated(linen.with_partitioning, (None, "model")), data=4) == (4, 6)


@pytest.mark.parametrize(
    ("names", "mesh", "message"),
    [
        ((None, None), {"tensor": 2}, "mesh.tensor: it is 2, but no parameter names the axis"),
        ((None, "model"), {"tensor": 2}, "head/kernel is partitioned over 'model'"),
        ((None, "tensor"), {"tensor": 4}, "an axis of 6, which 4 devices cannot split"),
        ((), {"fsdp": 3}, "there are 4 devices"),
        ((), {"fsdp": -1}, "only one axis can take the rest"),
        ((), {"fsdp": 0}, "mesh.fsdp: 0 is not valid"),
    ],
)
def test_a_mesh_that_cannot_work_says_why(tmp_path, names, mesh, message):
    with pytest.raises(elf.ConfigError, match=message):
        train(tmp_path, Annotated(linen.with_partitioning, names), **mesh)


@dataclasses.dataclass(frozen=True)
class Chip:
    id: int
    slice_index: int
    coords: tuple
    device_kind: str = "TPU v4"
    core_on_chip: int = 0
    platform, process_index = "tpu", 0


def test_only_the_data_axis_crosses_slices():
    chips = [Chip(n, n % 2, (n // 2 % 2, n // 4 % 2, n // 8)) for n in range(16)]
    slices = np.vectorize(lambda chip: chip.slice_index)(arrange(chips, (4, 2, 2)))
    assert [set(part.flat) for part in slices] == [{0}, {0}, {1}, {1}]
    with pytest.raises(elf.ConfigError, match="a multiple of the 2 slices"):
        arrange(chips, (1, 16, 1))


@pytest.mark.parametrize("count", range(1, 9))
@pytest.mark.parametrize(("kind", "cores"), [("TPU v5 lite", 1), ("TPU v6 lite", 1), ("TPU7x", 2)])
def test_a_mesh_may_take_any_number_of_a_tpu_hosts_devices(kind, cores, count):
    host = [Chip(n, 0, (n // cores % 2, n // cores // 2, 0), kind, n % cores) for n in range(8)]
    mesh = make_mesh(MeshConfig(data=count), host)
    assert sorted(chip.id for chip in mesh.devices.flat) == list(range(count))


@pytest.mark.parametrize(
    ("variables", "has_tpu", "expected"),
    [
        ({}, False, False),
        ({"SLURM_NTASKS": "2", "SLURM_PROCID": "0"}, False, False),
        ({"SLURM_STEP_NODELIST": "a", "SLURM_STEP_NUM_TASKS": "1"}, False, False),
        ({"SLURM_STEP_NODELIST": "a", "SLURM_STEP_NUM_TASKS": "2"}, False, True),
        ({"OMPI_COMM_WORLD_SIZE": "4"}, False, True),
        ({"KUBERNETES_SERVICE_HOST": "a", "TPU_WORKER_HOSTNAMES": "a,b"}, False, False),
        ({"TPU_WORKER_HOSTNAMES": "a,b"}, True, True),
        ({"TPU_WORKER_HOSTNAMES": "localhost"}, True, False),
        ({"JAX_PLATFORMS": "cpu"}, True, False),
        ({}, True, True),
    ],
)
def test_whether_to_join_is_judged_from_the_environment(tmp_path, monkeypatch, variables, has_tpu, expected):
    # Every cloud machine has Google's disks and network cards, which are no TPU.
    for number, kind in enumerate(["0x001f", "0x0042", *(["0x0063"] if has_tpu else [])]):
        (tmp_path / str(number)).mkdir()
        (tmp_path / str(number) / "vendor").write_text("0x1ae0\n")
        (tmp_path / str(number) / "device").write_text(f"{kind}\n")
    glob = Path.glob
    monkeypatch.setattr(Path, "glob", lambda path, pattern: glob(tmp_path if path == PCI else path, pattern))
    monkeypatch.setattr(os, "environ", variables)
    found = joining.has_peers(None)
    monkeypatch.undo()
    assert found == expected
