"""What elf assumes about Orbax's private parts. If one of these fails after an upgrade, the adapters must follow."""

import inspect
import json
import sys

import numpy as np
import orbax.checkpoint as ocp
import pytest

import elf
from elf.storage import for_orbax, paths
from tests import isolated, runs, toys
from tests.buckets import stores

# It only builds specifications, and makes no request.
SPECIFICATIONS = """
import json, os, pytest
from orbax.checkpoint._src.serialization.tensorstore_utils import build_kvstore_tspec as build
from elf.storage import for_orbax, paths

with pytest.raises(ValueError, match="should be absolute"):  # Once Orbax takes this, the adapter can go.
    build("s3://bucket/run")
assert build("gs://bucket/run#1")["base"]["path"] == "run"
local = build("/run")

for_orbax._orbax_path(paths.parse("s3://bucket"))
assert build("/run") == local
assert build("gs://bucket/run#1")["base"] == {"driver": "gcs", "bucket": "bucket", "path": "run#1"}
print(json.dumps(build("s3://bucket/a//run/")["base"], sort_keys=True))
assert paths.parse("gs://bucket").client.storage_options["finalize_on_close"]
"""
S3 = {"driver": "s3", "bucket": "bucket", "path": "a/run", "aws_credentials": {"type": "environment"}}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"AWS_ENDPOINT_URL": "", "AWS_DEFAULT_REGION": "eu-west-1"}, S3),
        (
            {"AWS_ENDPOINT_URL_S3": "http://localhost:1/", "AWS_DEFAULT_REGION": "auto"},
            S3 | {"aws_region": "auto", "endpoint": "http://localhost:1", "use_conditional_write": True},
        ),
    ],
    ids=["aws", "another store"],
)
def test_orbax_needs_the_adapter_and_follows_it(variables, expected):
    code, output = isolated.run(sys.executable, "-c", SPECIFICATIONS, env=stores.ENVIRONMENT | variables)
    assert code == 0 and json.dumps(expected, sort_keys=True) in output, output


def test_an_orbax_that_has_changed_is_named(monkeypatch):
    monkeypatch.delattr("orbax.checkpoint._src.serialization.tensorstore_utils._use_gcs_driver")
    with pytest.raises(elf.ConfigError, match=f"Orbax {ocp.__version__} cannot be adapted"):
        for_orbax.Writer(paths.parse("s3://bucket/run"))


def test_s3_without_its_extra_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(elf.ConfigError, match=r"pip install '\.\[s3\]'"):
        elf.train(runs.config(), "s3://bucket/run", task=toys.Linear(), train_data=toys.blobs())


def test_orbax_still_writes_each_array_through_the_method_that_elf_replaces():
    handler = ocp.type_handlers.NumpyHandler
    assert list(inspect.signature(handler._open_and_write).parameters) == ["self", "value", "tspec", "ts_context"]
    assert "self._open_and_write(" in inspect.getsource(handler._background_serialize)


def test_arrays_of_many_chunks_come_back_whole(tmp_path):
    shapes = {"prime": (1_000_003,), "matrix": (1030, 1021), "deep": (3, 2, 70_000), "scalar": ()}
    chance = np.random.default_rng(0)
    tables = {name: chance.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    tables["narrow"] = (100 * tables["matrix"]).astype(np.int16)

    class Task(toys.Linear):
        def init(self, key, batch):
            return super().init(key, batch) | {"tables": tables}

    elf.train(runs.config(steps=1), tmp_path / "run", task=Task(), train_data=toys.blobs())
    assert runs.bits(elf.load(tmp_path / "run", weights="raw")["tables"]) == runs.bits(tables)
