import codecs
import json
import sys
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import elf
from elf.config import layers
from elf.config.schema import Timeline
from elf.config.syntax import dump_yaml, parse_yaml
from tests import runs, toys

CLEAN = "# café\nsteps: 100\nbatch_size: 8\ndata:\n  train: données.npz\noptimizer:\n  learning_rate: 0.001\n"


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def config(content, *flags, name="run.yaml"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return runs.checked(name, *flags)

    return config


def test_numbers_and_flags_mean_what_their_writer_meant(read):
    config = read(
        "steps: 1e5\nbatch_size: 10_000\noptimizer: {learning_rate: 1e-4, nesterov: no}\n"
        "ema: {warmup: off}\nlog: {every: 1e3, tensorboard: no}\ncheckpoint: {keep: None}"
    )
    assert (config.steps, type(config.steps), config.batch_size, config.log.every) == (100_000, int, 10_000, 1000)
    assert (config.optimizer.learning_rate, config.optimizer.options["nesterov"]) == (1e-4, False)
    assert (config.ema.warmup, config.log.tensorboard, config.checkpoint.keep) == (False, False, None)


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-32"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "  \r"),
        CLEAN.replace(" ", "\xa0"),
        "---\n" + CLEAN.rstrip(),
    ],
)
def test_a_file_as_editors_save_it_reads_like_a_clean_one(read, content):
    assert read(content, name="my config é.yaml") == read(CLEAN)


def test_a_windows_1252_file_is_refused_with_the_fix(read):
    with pytest.raises(ValueError, match="iconv -f windows-1252"):
        read(CLEAN.encode("cp1252"))


def test_json_and_python_files_give_the_same_config(read):
    values = parse_yaml(CLEAN, "")[0]
    assert read("// a note\n" + json.dumps(values, indent="\t"), name="run.json") == read(CLEAN)
    assert read(f"def get_config(): return {values!r}", name="run.py") == read(CLEAN)
    code = f"import ml_collections\ndef get_config(): return ml_collections.ConfigDict({values!r})"
    assert read(code, name="run.py") == read(CLEAN)


QUOTED = ["a \U0001f600 b", "Note:\xa0one,\xa0 two -\xa0three", "\xa0a\tb  c\xa0", "http://x // y # z", "a\\n'\"b"]
QUOTED += ["a\x85b \u2028 c"]
WRITERS = {
    "escaped.json": json.dumps,
    "raw.json": lambda values: json.dumps(values, ensure_ascii=False, indent="\t").replace("a\\tb", "a\tb"),
    "trailing-comma.json": lambda values: json.dumps(values).removesuffix("}") + ",}",
    "escaped.yaml": json.dumps,
    "pasted.yaml": lambda values: "".join(
        f"{k}:\n\xa0\xa0{json.dumps(v, ensure_ascii=False)}\n" for k, v in values.items()
    ),
}


def echo(texts: list[str]):
    task = toys.Linear()
    task.describe = lambda source: {"texts": texts}
    return task


def test_quoted_text_reaches_the_task_and_the_stored_run_unaltered(tmp_path):
    values = runs.config(steps=1, task={"name": "tests.config.test_reading:echo", "texts": QUOTED})
    for name, write in WRITERS.items():
        (tmp_path / name).write_text(write(values), "utf-8")
        assert layers.read(tmp_path / name).values == values, name
    elf.train(tmp_path / "pasted.yaml", tmp_path / "run", train_data=toys.blobs())
    assert json.loads((tmp_path / "run/task.json").read_text())["texts"] == QUOTED
    assert layers.read(tmp_path / "run/config.yaml").values["task"]["texts"] == QUOTED


@settings(max_examples=25)
@given(
    st.dictionaries(st.text(max_size=50), st.text() | st.lists(st.floats(allow_nan=False))),
    st.booleans(),
    st.sampled_from([None, 0, "\t"]),
)
def test_a_json_config_holds_what_a_json_parser_gives(tmp_path_factory, values, is_escaped, indent):
    path = tmp_path_factory.getbasetemp() / "any.json"
    path.write_text(json.dumps(values, ensure_ascii=is_escaped, indent=indent, separators=(",", "\n:")), "utf-8")
    assert layers.read_file(path).values == values


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ('"log": {\n"evry": 5}', "run.json:5: log.evry: .*Did you mean 'every'"),
        ('"ema": {"decay": [0.9,\n99]}', "run.json:5: ema.decay.1: 99"),
        ('"steps": 5', "run.json:4: steps: duplicate key, also on line 2"),
        ('"seed": 1 // lucky', "run.json:4: '// lucky' is not JSON"),
        ('"seed": 1\n"ema": null', "run.json:5: .*commas"),
        ('"seed": ' + "[" * 5000, "run.json:4: a config may nest 32 levels"),
    ],
    ids=range(6),
)
def test_a_mistake_in_json_is_named_with_its_line(read, more, message):
    with pytest.raises(elf.ConfigError, match=message):
        read('// a note\n{"steps": 1,\n"batch_size": 8,\n' + more + "\n}", name="run.json")


def test_extends_merges_key_by_key_from_beside_the_file(read, tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub" / "base.yaml").write_text("extends: digits\noptimizer: {learning_rate: {base: 0.5}}")
    config = read("extends: base.yaml\nepochs: 2\ntask: {dropout: 0.3}", name="sub/run.yaml")
    assert (config.steps, config.epochs, config.task.name, config.task.dropout) == (None, 2, "classify", 0.3)
    assert config.optimizer.learning_rate.items() >= {"schedule": "cosine", "base": 0.5}.items()


def test_another_task_optimizer_or_schedule_starts_afresh(read):
    config = read("extends: digits\ntask: {name: 'mine:task'}\noptimizer: {name: sgd}")
    assert (config.task.model_extra, config.optimizer.learning_rate) == ({}, 1e-3)
    rate = read("extends: digits\noptimizer: {learning_rate: {schedule: linear, base: 1}}").optimizer.learning_rate
    assert rate["warmup"] == 0


def test_a_flag_sets_one_key_and_a_mapping_replaces_what_was_there(read):
    preset = read("extends: digits")
    config = read("extends: digits", "optimizer.name=muon", "epochs=3", "task={name: classify}", "ema=null")
    assert config.optimizer.learning_rate == preset.optimizer.learning_rate
    assert (config.steps, config.epochs, config.task.model_extra, config.ema) == (None, 3, {}, None)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("sede: 1", r"run.yaml:8: sede: unknown key \(set to 1\). Did you mean 'seed'"),
        ("log:\n  evry: 5", "run.yaml:9: log.evry: .*Did you mean 'every'"),
        ("steps: 5", "run.yaml:8: steps: duplicate key, also on line 2"),
        ("precision: bfloat", "run.yaml:8: precision: 'bfloat' is not valid. Did you mean 'bfloat16'"),
        ("seed: 1.5", "run.yaml:8: seed: 1.5 is not valid"),
        ("seed: true", "seed: expected a number"),
        ("epochs: 2", "Keep one"),
        ("log: {every: 0.1}", "write it as in 5%"),
        ("log: {every: 2 epoks}", "not a duration"),
        ("log: 50", "log: expected a mapping"),
        ("log:\n\tevery: 5", "run.yaml:9: .*not tabs"),
        ("ema: {decay: [0.9, 99]}", "ema.decay.1: 99"),
        ("eval: {weights: [ema2]}", "no weights 'ema2'"),
        ("extends: digit", "run.yaml:8: extends: .*Did you mean 'digits'"),
        ("extends: run.yaml", "leads back to itself"),
    ],
)
def test_a_mistake_is_named_with_its_file_line_and_fix(read, more, message):
    with pytest.raises(elf.ConfigError, match=message):
        read(CLEAN + more)


def test_a_missing_file_suggests_its_neighbour(read):
    read(CLEAN)
    with pytest.raises(elf.ConfigError, match=r"no config file or preset 'rnu.yaml'. Did you mean 'run.yaml'"):
        layers.read("rnu.yaml")


@pytest.mark.parametrize(("duration", "steps"), [(7, 7), ("5%", 16), ("0.1 %", 0), ("3 epochs", 100), ("1 epoch", 33)])
def test_durations_round_down(duration, steps):
    timeline = Timeline(330, Fraction(100, 3))
    assert (timeline.steps(duration), timeline.interval(duration)) == (steps, max(1, steps))


TEXT = st.text() | st.text("a :#-\n\t\xa0\x85\u2028") | st.sampled_from(["no", "1e5", "2024-01-01"])
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXT


@given(st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from("abc"), inner)))
def test_a_stored_config_reads_back_as_it_was(value):
    assert parse_yaml(dump_yaml({"key": value}), "")[0] == {"key": value}


@pytest.mark.parametrize("is_on_path", [False, True])
def test_importing_a_task_leaves_the_search_path_as_it_was(tmp_path, monkeypatch, is_on_path):
    monkeypatch.chdir(tmp_path)
    if is_on_path:
        monkeypatch.syspath_prepend(tmp_path)
    before = list(sys.path)
    runs.task_of(runs.config(task={"name": "tests.toys:Fit"}))
    assert sys.path == before
