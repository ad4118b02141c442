"""The commands that read a stored run: eval, sample and export."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import traverse_util
from PIL import Image

import elf
from elf.recipes.lm import LanguageModel
from tests import runs, toys


class Painter(elf.Task):
    """Its parameters are a list, and its loss needs all of a Context."""

    def init(self, key, batch):
        return {"params": {"layers": [jnp.zeros(batch["x"].shape[1:]), jnp.ones(())]}}

    def constants(self):
        return {"shade": np.float32(0.5)}

    def loss(self, variables, batch, context):
        (w, b), teacher = variables["params"]["layers"], context.ema["ema"]["params"]["layers"][0]
        noise = jax.vmap(jax.random.normal)(context.row_keys) * context.progress
        return elf.Output((batch["x"] @ (w + teacher) + b + noise - batch["label"]) ** 2)

    def sample(self, variables, key, *, num_samples, prompt=None, size=2):
        assert isinstance(variables["params"]["layers"], list)
        return jnp.full((num_samples, size, size, 1), variables["constants"]["shade"])


def config(task):
    data = {"train": "python:tests.toys:blobs[21:]", "eval": "python:tests.toys:blobs[:21]"}
    checkpoint = {"every": 3, "best": {"metric": "eval/ema/loss", "mode": "max"}}
    return runs.config(task={"name": task}, data=data, steps=9, eval={"every": 3}, checkpoint=checkpoint)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("stored")
    elf.train(config("tests.toys:linen_task"), workdir)
    return workdir


@jax.jit
def plain_logits(variables, x):
    return toys.LinenNet().apply(variables, x, False)


def evaluated(workdir, *flags):
    shutil.rmtree(workdir / "evaluations", ignore_errors=True)
    assert runs.command("eval", f"--workdir={workdir}", *flags) == 0
    (file,) = workdir.glob("evaluations/*")
    return {name: value for name, value in json.loads(file.read_text()).items() if name != "data"}


def logged(workdir, step):
    (record,) = (record for record in runs.records(workdir) if record["step"] == step)
    return {name: value for name, value in record.items() if name.startswith(("eval", "step"))}


def test_eval_gives_what_the_run_logged_at_any_step_and_without_its_training_data(run):
    best = max(runs.records(run), key=lambda record: record["eval/ema/loss"])["step"]
    assert evaluated(run, "--step=best", "--config.data.train=gone.npz") == logged(run, best)
    assert evaluated(run, "--step=6", "--config.mesh.data=64") == pytest.approx(logged(run, 6), rel=1e-5)


def test_the_function_gives_what_the_run_logged_and_writes_nothing(run, tmp_path):
    before = runs.files(run)
    assert elf.evaluate(run, step=6) == logged(run, 6)
    np.savez(tmp_path / "same.npz", **{name: column[:21] for name, column in toys.blobs().items()})
    found = elf.evaluate(run, data={"same": tmp_path / "same.npz"}, weights=("raw",), step=np.int64(6))
    assert found["eval_same/raw/loss"] == logged(run, 6)["eval/raw/loss"] and "eval_same/ema/loss" not in found
    assert runs.files(run) == before


def test_a_recipes_task_is_loaded_with_its_info(tmp_path):
    images = {"image": np.arange(128, dtype=np.uint8).reshape(8, 4, 4, 1), "label": np.arange(8) % 2}
    task = {"name": "classify", "model": "mlp", "widths": [2]}
    elf.train(runs.config(steps=1, task=task, ema=None), tmp_path, train_data=images)
    loaded = elf.load_task(tmp_path)
    assert type(loaded).__name__ == "Classify" and loaded.info["classes"] == 2


class Described(Painter):
    def describe(self, source):
        return {"rows": len(source)}


def test_a_run_whose_task_and_data_came_from_python_is_used_from_python(tmp_path):
    workdir, data = tmp_path / "run", toys.blobs(21)
    state = elf.train(runs.config(sample=None), workdir, task=Described(), train_data=toys.blobs(), eval_data=data)
    assert repr(state) == "TrainState(step=4, params=<5 values>, model_state=[], ema_params=['ema'])"
    task = Described()
    assert elf.evaluate(workdir, task=task, data=data) == logged(workdir, 4)
    assert task.info == {"rows": 100}
    images = elf.sample(workdir, task=task, num_samples=2, size=3)
    assert isinstance(images, np.ndarray) and images.shape == (2, 3, 3, 1) and not (workdir / "samples").exists()
    elf.export(workdir, tmp_path / "a.npz", weights="raw")
    assert runs.bits(dict(np.load(tmp_path / "a.npz"))) == runs.bits(state.params)

    for call, message in [
        (lambda: elf.load_task(workdir), "passed from Python, so it cannot be rebuilt"),
        (lambda: elf.evaluate(workdir, data=data), "Pass it as `task=` again"),
        (lambda: elf.evaluate(workdir, task=Described), "^task: expected an instance of elf.Task"),
        (lambda: elf.evaluate(workdir, task=task, step="last"), "step: 'last' is not valid: it should be best, or"),
        (lambda: elf.evaluate(workdir, task=task, weights=3), "weights: 3 is not valid"),
        (lambda: elf.predict(workdir, data, task=task, step=1.5), "step: 1.5 is not valid"),
        (lambda: elf.sample(workdir, task=task, weights=["raw"]), "weights: .* is not valid"),
        (lambda: elf.export(workdir, tmp_path / "b.npz", weights=["raw"]), "weights: .* is not valid"),
        (lambda: elf.export(workdir, tmp_path / "a", format="hf"), "format: 'hf' is not valid. Choose from"),
        (lambda: elf.evaluate(workdir, task=task), "data was passed from Python"),
        (lambda: elf.sample(workdir, task=task, sise=3), "Did you mean 'size'"),
        (lambda: elf.sample(workdir, task=task, num_samples=0), "num_samples: 0 is not valid"),
        (lambda: elf.export(workdir, tmp_path / "a", task=task, format="peft"), "is for the recipe lm"),
    ]:
        with pytest.raises(elf.ConfigError, match=message):
            call()


LM = {"tokenizer": "characters", "context": 8, "layers": 1, "heads": 1, "width": 8}


def test_a_language_model_from_python_is_rebuilt_from_its_run(tmp_path, capsys):
    workdir, task, texts = tmp_path / "run", LanguageModel(**LM), [{"text": "to be or not to be"}] * 20
    elf.train(runs.config(steps=1, sample=None), workdir, task=task, train_data=texts, eval_data=texts[:3])
    rebuilt = elf.load_task(workdir)
    assert isinstance(rebuilt, LanguageModel) and rebuilt.info == task.info != {}
    assert elf.evaluate(workdir, data=texts[:3]) == logged(workdir, 1)

    first, other = (elf.sample(workdir, seed=seed, prompt="to", length=20, num_samples=1) for seed in (0, 1))
    capsys.readouterr()
    assert runs.command("sample", f"--workdir={workdir}", "--prompt=to", "--length=20", "--num_samples=1") == 0
    assert capsys.readouterr().out == first[0] + "\n" and first != other
    elf.export(workdir, tmp_path / "model", format="huggingface")
    assert (tmp_path / "model/model.safetensors").exists()


def test_eval_reads_other_data(run, tmp_path):
    np.savez(tmp_path / "other.npz", **(data := toys.blobs(13, seed=1)))
    found = evaluated(run, "--weights=raw", f"--config.data.eval={{other: {tmp_path}/other.npz}}")
    logits = plain_logits(elf.load(run, weights="raw"), data["x"])
    assert found["eval_other/raw/loss"] == pytest.approx(toys.cross_entropy(logits, data).loss.mean().item(), rel=1e-5)


def test_eval_beside_a_live_run_and_samples_at_its_end_and_afterwards(tmp_path):
    with elf.iterate(config("tests.cli.test_stored:Painter") | {"log": {"report": True}}, tmp_path) as records:
        for record in records:
            if record.step == 9:  # The save of step 3 has landed, since that of step 6 has begun.
                assert evaluated(tmp_path, "--step=3") == logged(tmp_path, 3)
    assert Image.open(tmp_path / "samples/9-ema.png").size == (4 * 4, 4)
    assert "data:image/png;base64" in (tmp_path / "report.html").read_text()
    assert (
        runs.command("sample", f"--workdir={tmp_path}", "--weights=raw", "--step=6", "--size=3", "--num_samples=1") == 0
    )
    np.testing.assert_array_equal(
        np.array(Image.open(tmp_path / "samples/6-raw.png"))[1:-1, 1:-1], np.full((3, 3), 128)
    )


@pytest.mark.parametrize(("name", "read"), [("a.safetensors", safetensors.numpy.load_file), ("new/a.npz", np.load)])
def test_an_export_needs_only_the_checkpoint_and_gives_the_same_logits_in_plain_flax(run, tmp_path, name, read):
    shutil.copytree(run / "checkpoints", tmp_path / "bare/checkpoints")
    assert runs.command("export", f"--workdir={tmp_path}/bare", f"--out={tmp_path / name}", "--step=6") == 0
    params, x = traverse_util.unflatten_dict(dict(read(tmp_path / name)), "/"), toys.blobs()["x"]
    variables = {"batch_stats": params.pop("batch_stats"), "params": params}
    np.testing.assert_array_equal(*(plain_logits(v, x) for v in (variables, elf.load(run, step=6))))
    assert (tmp_path / name).stat().st_mode & 0o600 == 0o600 and not list(tmp_path.rglob("tmp*"))
    again = config("tests.toys:linen_task") | {
        "init": {"from": str(tmp_path / name)},
        "optimizer": {"learning_rate": 0},
    }
    assert runs.bits(runs.train(again, tmp_path / "again", 1).params) == runs.bits(params)


@pytest.mark.slow
def test_an_export_works_where_the_accelerator_cannot_start(run, tmp_path):
    command = ["-m", "elf", "export", f"--workdir={run}", f"--out={tmp_path}/a.npz"]
    code, output = runs.finish(runs.start(*command, env={"JAX_PLATFORMS": "absent,cpu"}))
    assert code == 0, output
    assert "batch_stats" in traverse_util.unflatten_dict(dict(np.load(tmp_path / "a.npz")), "/")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["eval", "--weights=raw,emma"], "Did you mean 'ema'"),
        (["eval", "--step=last"], "--step: 'last' is not valid: it should be best, or"),
        (["eval", "--config=a.yaml"], "give --workdir, or else --config"),
        (["eval", "--step=7"], "has no checkpoint of step 7"),
        (["eval", "--config.data.eval=null"], "has no evaluation data"),
        (["eval", "--config.task.width=5"], "the weights do not fit"),
        (["sample"], "has no `sample` method"),
        (["export", "--out=a.pt"], "must end in .safetensors or .npz"),
        (["export", "--out=/dev/null/a.npz"], "cannot write /dev/null/a.npz"),
        (["export", "--out=a.npz", "--config.seed=1"], "would do nothing"),
        (["export"], "--out must be given"),
        (["report", "--config.seed=1"], "this command reads no config"),
        (["report", "--out=metrics.jsonl"], "must end in .html"),
    ],
)
def test_a_mistake_exits_with_2_and_changes_nothing(run, capsys, arguments, message):
    before = runs.files(run)
    assert runs.command(*arguments, f"--workdir={run}") == 2
    assert message in capsys.readouterr().err
    assert runs.files(run) == before
