"""A path is a name, never a pattern."""

import shutil

import orbax.checkpoint as ocp
import pytest

import elf
from tests import runs, toys

CONFIG = runs.config(
    task={"name": "tests.toys:Fit"},
    data={"train": "python:tests.toys:line[8:]", "eval": "python:tests.toys:line[:8]"},
    steps=6,
    ema={"posthoc_every": 1},
    eval={"every": 2},
    checkpoint={"every": 2, "keep": 1, "best": {"metric": "eval/raw/loss", "mode": "max"}},
)
pytestmark = pytest.mark.filterwarnings("ignore:posthoc.* is rough")


def everything(workdir):
    kinds = [{}, {"step": "best"}, {"weights": "posthoc:0.1"}]
    return runs.saved(workdir), runs.records(workdir), [runs.bits(elf.load(workdir, **kind)) for kind in kinds]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("plain")
    elf.train(CONFIG, workdir)
    return everything(workdir)


@pytest.mark.parametrize("name", ["[!b]*/b?", "widths=[256,256]/{a,b} %41 #1 $HOME ü:'\"/a\\b/logs:"])
@pytest.mark.slow
def test_a_run_under_any_legal_name_saves_resumes_and_is_read(tmp_path, plain, name):
    # The name would match this folder, if it were taken as a pattern.
    neighbour = tmp_path / "ab/bc/checkpoints/2/arrays/ocdbt.process_0"
    neighbour.mkdir(parents=True)
    workdir = tmp_path / name
    runs.train(CONFIG, workdir, 3)
    elf.train(CONFIG, workdir)
    assert everything(workdir) == plain
    assert neighbour.exists()

    assert runs.command("export", f"--workdir={workdir}", f"--out={workdir}/[w].npz") == 0
    for number, source in enumerate([workdir, workdir / "[w].npz"]):
        frozen = {"init": {"from": str(source)}, "steps": 1, "optimizer": {"learning_rate": 0}, "ema": None}
        state = elf.train(runs.config(**frozen), tmp_path / str(number), task=toys.Fit(), train_data=toys.line())
        assert runs.bits(state.params) == runs.bits(elf.load(workdir)["params"])


def test_an_old_checkpoint_stays_if_its_successor_does_not_open(tmp_path, monkeypatch):
    """The save of step 4 loses its arrays at the last moment, as on a file system that drops writes."""

    def finalize(handler, directory):
        real(handler, directory)
        if "checkpoints/4" in str(directory):
            shutil.rmtree(directory / "d")

    real = ocp.PyTreeCheckpointHandler.finalize
    monkeypatch.setattr(ocp.PyTreeCheckpointHandler, "finalize", finalize)
    with pytest.raises(elf.errors.RunError, match=r"checkpoints/4 failed.*step 2 is kept"):
        elf.train(CONFIG | {"checkpoint": {"every": 2, "keep": 1}}, tmp_path)
    assert elf.load(tmp_path, step=2)["params"]["w"].any()
