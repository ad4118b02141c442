"""Tables, lazy arrays, named tuples and named sets train as a dict of arrays does."""

import pickle
from typing import Any, NamedTuple

import h5py
import jax.numpy as jnp
import numpy as np
import pyarrow
import pytest

import elf
from tests import runs, toys

pytestmark = pytest.mark.usefixtures("in_a_fresh_folder")

DATA = toys.line()


def batches(data, task=None):
    return list(runs.host_batches(runs.config(), task or toys.Fit(), data, range(10)))


def hdf5_file():
    file = h5py.File("a.h5", "w")
    file.update(DATA)
    return file


def data_frame():
    pandas = pytest.importorskip("pandas")
    return pandas.DataFrame({"x": list(DATA["x"]), "y": DATA["y"]}, index=range(64, 0, -1))


def zarr_group():
    group = pytest.importorskip("zarr").open_group("a.zarr")
    for name, array in DATA.items():
        group[name] = array
    return group


def arrow_table():
    return pyarrow.table({"x": list(DATA["x"]), "y": DATA["y"]})


KINDS = {
    "arrow": arrow_table,
    "arrow in chunks": lambda: pyarrow.concat_tables([arrow_table()[:9], arrow_table()[9:]]),
    "tensors": lambda: pyarrow.record_batch(DATA | {"x": pyarrow.FixedShapeTensorArray.from_numpy_ndarray(DATA["x"])}),
    "records": lambda: np.array(list(zip(DATA["x"], DATA["y"], strict=True)), [("x", "f4", 4), ("y", "f4")]),
    "hdf5": hdf5_file,
    "pandas": data_frame,
    "polars": lambda: pytest.importorskip("polars").DataFrame(DATA),
    "zarr": zarr_group,
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_table_gives_the_batches_of_its_columns(kind):
    assert runs.bits(batches(KINDS[kind]())) == runs.bits(batches(DATA))


def test_text_structs_and_uneven_lists_in_a_table_reach_the_task():
    rows = [{"x": [1.0] * (1 + n % 2), "meta": {"name": f"row {n}", "id": n}} for n in range(8)]
    source = runs.inputs(runs.config(), toys.Fit(), pyarrow.Table.from_pylist(rows)).train.source
    assert list(source) == rows


class Counted:
    """An array in a store, which counts the rows that are read."""

    def __init__(self, array):
        self.array, self.shape, self.dtype, self.rows_read = array, array.shape, array.dtype, 0

    def __getitem__(self, index):
        self.rows_read += np.arange(len(self.array))[index].size
        return self.array[index]


def test_a_lazy_array_is_read_only_where_the_run_needs_it():
    data = toys.line(5000)
    lazy = Counted(data["x"])
    state = elf.train(runs.config(), "lazy", task=toys.Fit(), train_data=data | {"x": lazy})
    assert lazy.rows_read < 500
    assert runs.bits(state) == runs.bits(elf.train(runs.config(), "whole", task=toys.Fit(), train_data=data))


def test_a_worker_process_can_be_sent_an_hdf5_array():
    hdf5_file().close()
    with h5py.File("a.h5", locking=False) as file:
        source = runs.inputs(runs.config(), toys.Fit(), file).train.source
        np.testing.assert_equal(pickle.loads(pickle.dumps(source))[3], source[3])


class Graph(NamedTuple):
    nodes: Any
    edges: Any
    extra: Any = None

    def pooled(self):
        return self.nodes["x"].sum(1)


GRAPHS = Graph({"x": np.stack([DATA["x"], 0 * DATA["x"]], 1)}, np.ones((64, 3), np.int64))
GRAPH_ROWS = [{"graph": Graph({"x": GRAPHS.nodes["x"][n]}, GRAPHS.edges[n]), "y": DATA["y"][n]} for n in range(64)]


class OnGraphs(toys.Fit):
    def init(self, key, batch):
        return {"params": {"w": jnp.zeros(batch["graph"].nodes["x"].shape[-1])}}

    def loss(self, variables, batch, context):
        assert batch["graph"].extra is None
        return super().loss(variables, {"x": batch["graph"].pooled(), "y": batch["y"]}, context)


class MakingGraphs(OnGraphs):
    def prepare(self, source, *, train):
        for row in source:
            yield {"graph": Graph({"x": np.stack([row["x"], 0 * row["x"]])}, np.ones(3, int)), "y": row["y"]}


@pytest.fixture(scope="module")
def plain_record(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("plain")
    elf.train(runs.config(), workdir, task=toys.Fit(), train_data=DATA, eval_data=DATA)
    return runs.records(workdir)[-1]


@pytest.mark.parametrize(
    ("task", "data"),
    [
        (OnGraphs(), GRAPH_ROWS),
        (OnGraphs(), {"graph": GRAPHS, "y": DATA["y"]}),
        (OnGraphs(), {"graph": [row["graph"] for row in GRAPH_ROWS], "y": DATA["y"]}),
        (MakingGraphs(), DATA),
    ],
    ids=["rows", "columns", "a column of tuples", "cached"],
)
def test_a_named_tuple_reaches_the_loss_as_itself(task, data, plain_record):
    elf.train(runs.config(), "graphs", task=task, train_data=data, eval_data=data)
    assert runs.records("graphs")[-1] == pytest.approx(plain_record)


def test_a_tuple_of_unequal_arrays_is_named():
    with pytest.raises(elf.ConfigError, match="'pair' is a list or a tuple whose items differ in shape"):
        batches([{"pair": (np.ones(2), np.ones(3))}] * 8)


def test_eval_data_may_name_several_sets():
    rows = [{"x": DATA["x"][0], "y": DATA["y"][0]}] * 3
    sets = {"val": toys.line(10), "test": arrow_table(), "few": rows}
    elf.train(runs.config(), "run", task=toys.Fit(), train_data=DATA, eval_data=sets)
    record = runs.records("run")[-1]
    assert [record[f"eval_{name}/examples"] for name in sets] == [10, 64, 3]
    with pytest.raises(elf.ConfigError, match=r"eval_data.* a set's name goes into metric names"):
        elf.train(runs.config(), "other", task=toys.Fit(), train_data=DATA, eval_data={"a/b": DATA})


class Nested(toys.Fit):
    def transform(self, example, rng, *, train):
        return example["inputs"] | example["targets"]


def test_one_set_whose_fields_are_all_nested_is_not_taken_for_several():
    data = {"inputs": {"x": DATA["x"]}, "targets": {"y": DATA["y"]}}
    elf.train(runs.config(), "run", task=Nested(), train_data=data, eval_data=data)
    assert runs.records("run")[-1]["eval/examples"] == 64
