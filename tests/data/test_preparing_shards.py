"""`prepare` runs once for each shard: on all cores, in parts, and never again for a shard that it has done."""

import json
import os
import signal
import threading
import time
from pathlib import Path

import psutil
import pytest
import tokenizers

import elf
from elf.recipes.lm.task import LanguageModel
from tests import runs, toys
from tests.cluster import pod
from tests.data.slow_prepare import Logged, config, logged, write_corpus
from tests.data.sources import column, entries, inputs, write, write_shards

pytestmark = pytest.mark.usefixtures("in_a_fresh_folder")


@pytest.fixture(autouse=True)
def workers_start_at_once(request, monkeypatch):
    if request.node.get_closest_marker("slow"):
        monkeypatch.setattr("elf.data.cache.catalog._HEAD_START_SECONDS", 0)


ROWS = [{"x": [float(n)], "text": f"document {n}"} for n in range(12)]
SCALE = 1


def test_a_new_or_changed_shard_is_the_only_one_that_is_prepared():
    glob = write_corpus(3)
    assert column(glob, "x", Logged()) == [[2.0 * n] for n in range(12)]
    write("corpus/000a.jsonl", [{"x": [50.0]}])
    write("corpus/002.jsonl", [{"x": [60.0]}])
    assert column(glob, "x", Logged()) == [[2.0 * n] for n in (0, 1, 2, 3, 50, 4, 5, 6, 7, 60)]
    column(glob, "x", Logged())
    assert sorted(first for first, _ in logged()) == [0, 4, 8, 50, 60]


def test_another_context_packing_or_model_does_not_tokenise_again():
    glob = write_shards("a/{}.jsonl", ROWS, [6, 6])
    inputs(glob, LanguageModel(tokenizer="bytes"), cache_dir="cache")
    before = entries("cache")
    for options in ({"context": 4}, {"packing": "stream"}, {"packing": "documents"}, {"width": 8, "layers": 1}):
        inputs(glob, LanguageModel(tokenizer="bytes", **options), cache_dir="cache")
    assert entries("cache") == before and len(before) == 2


def test_parts_share_out_the_shards_and_leave_the_run_nothing_to_do(capsys):
    Path("run.json").write_text(json.dumps(config(write_corpus(5), eval=str(write("held.jsonl", [{"x": [99.0]}])))))
    done = []
    for part in ("1/2", "1/2", "0/2", "6/7"):
        assert runs.command("prepare", "--config=run.json", f"--part={part}") == 0
        done.append(sorted({first for first, _ in logged()}))
    assert done == [[4, 12], [4, 12], *[[0, 4, 8, 12, 16, 99]] * 2]
    assert "part 1/2 is ready, with 2 shards" in capsys.readouterr().out
    elf.train("run.json", "run")
    assert sorted(first for first, _ in logged() if first != 99) == [0, 4, 8, 12, 16]


@pytest.mark.parametrize("part", ["2/2", "1", "0/0", "-1/2", "$SLURM_ARRAY_TASK_ID/4", "/4"])
def test_a_bad_part_is_named(part, capsys):
    assert runs.command("prepare", "--config=digits", f"--part={part}") == 2
    assert "Write I/N with I from 0 to N - 1" in capsys.readouterr().err


class Odd(toys.Linear):
    def prepare(self, source, *, train):
        for row in source:
            yield from [{"x": row["x"]}] * int(row["x"][0] % 2) * 2


class Lazy(toys.Linear):
    def prepare(self, source, *, train):
        return Reversed(source)


class Reversed:
    def __init__(self, source):
        self.source = source

    def __len__(self):
        return len(self.source)

    def __getitem__(self, index):
        return self.source[-1 - index]


@pytest.mark.parametrize(
    ("task", "expected"),
    [
        (Odd(), ["000.jsonl:2"] * 2 + ["002.jsonl:1"] * 2),
        (Lazy(), ["000.jsonl:2", "000.jsonl:1", "001.jsonl:1", "002.jsonl:1"]),
        (
            LanguageModel(tokenizer="bytes", context=11, packing="stream"),
            ["000.jsonl:1", "000.jsonl:2", "001.jsonl:1", "002.jsonl:1"],
        ),
    ],
)
def test_a_prepared_row_is_traced_to_its_file_and_line(task, expected):
    glob = write_shards("a/{}.jsonl", ROWS, [2, 1, 1])
    for _ in ("cold", "warm"):
        source = inputs(glob, task).train.source
        assert [os.path.basename(source.where(index)) for index in range(len(source))] == expected


class OnlyWhereNeeded(toys.Linear):
    def cache_key(self):
        return 1

    def prepare(self, source, *, train):
        kept = [row for row in source if row["x"][0] != 7]
        return source if len(kept) == len(source) else kept


def test_prepare_may_give_some_shards_back_as_they_are():
    glob = write_shards("a/{}.jsonl", ROWS, [4, 4, 4])
    for _ in ("cold", "warm"):
        assert column(f"{glob}[1:]", "x", OnlyWhereNeeded()) == [[n] for n in range(1, 12) if n != 7]


class Counting(toys.Linear):
    seen = 0

    def prepare(self, source, *, train):
        for _ in source:
            self.seen += 1
            yield {"x": [self.seen]}


def test_a_prepare_that_changes_the_task_is_refused_for_shards():
    with pytest.raises(elf.ConfigError, match=r"changes its seen. It is called once for each shard"):
        inputs(write_shards("a/{}.jsonl", ROWS, [6, 6]), Counting())


class Described(toys.Linear):
    def describe(self, source):
        return {"rows": len(source), "last": source[-1]["text"], "sum": sum(row["x"][0] for row in source)}


@pytest.mark.parametrize("suffix", ["jsonl.zst", "parquet", "tar"])
def test_describe_sees_all_shards_and_all_sources(suffix):
    glob = write_shards("a/{}." + suffix, ROWS, [5, 7])
    assert inputs(f"{glob}[1:-1]", Described()).task.info == {"rows": 10, "last": "document 10", "sum": 55}
    mixture = [{"name": "a", "source": glob}, {"name": "b", "source": str(write("b.jsonl", ROWS[:3]))}]
    assert inputs(mixture, Described()).task.info == {"rows": 15, "last": "document 2", "sum": 69}


class Keyed:
    reads = 0

    def __init__(self, key):
        self.cache_key = key

    def __len__(self):
        return 10

    def __getitem__(self, index):
        self.reads += 1
        return {"x": [float(index)]}


@pytest.mark.parametrize("task", [toys.Linear(), OnlyWhereNeeded()])
def test_a_python_source_is_cached_by_its_key(task):
    sources = [Keyed({"v": 1}), Keyed({"v": 1}), Keyed({"v": 2})]
    for source in sources:
        assert [row["x"] for row in runs.inputs(runs.config(), task, source).train.source][:2] == [0, 1]
    assert [source.reads >= 10 for source in sources] == [True, False, True]
    with pytest.raises(elf.ConfigError, match=r"cache_key is .*JSON"):
        runs.inputs(runs.config(), task, Keyed(object()))


class Pairs(toys.Linear):
    def examples(self, source, *, train):
        (stream,) = source.streams("x")
        return [{"x": stream[start : start + 2]} for start in range(len(stream) - 1)][:: 1 if train else 5]


def test_a_tasks_view_of_its_rows_gives_the_examples():
    found = inputs(write("a.jsonl", ROWS), Pairs(), eval="a.jsonl")
    assert [row["x"].tolist() for row in found.evals["eval"].source] == [[0, 1], [5, 6], [10, 11]]
    assert len(found.train.source) == 11


class Fitting(toys.Linear):
    def cache_key(self):
        return 1

    def prepare(self, source, *, train):
        self.rows = len(source)
        return source


def test_a_prepare_that_changes_the_task_and_gives_its_one_shard_back_runs_at_every_start():
    write("a.jsonl", ROWS)
    assert [inputs("a.jsonl", Fitting()).task.rows for _ in ("cold", "warm")] == [12, 12]


class Uneven(toys.Linear):
    def prepare(self, source, *, train):
        print("preparing")
        return [{"x": row["x"], "note": None} for row in source]


@pytest.mark.parametrize("sizes", [[12], [6, 6]])
def test_rows_that_the_cache_cannot_hold_are_prepared_only_once(sizes, capsys):
    with pytest.warns(elf.ElfWarning, match=r"000.jsonl is not cached .* NoneType as 'note'"):
        assert column(write_shards("a/{}.jsonl", ROWS, sizes), "x", Uneven(), workers=0) == [row["x"] for row in ROWS]
    assert capsys.readouterr().out.count("preparing\n") == len(sizes)


class Scaled(Logged):
    def prepare(self, source, *, train):
        for thread in threading.enumerate():
            if thread.name == "elf-shards":  # It ends once the worker has answered.
                thread.join(60)
        return [{"x": row["x"] * SCALE} for row in super().prepare(source, train=train)]


class CountsThreads(Logged):
    def prepare(self, source, *, train):
        return [{"x": [*row["x"], tokenizers.get_max_threads()]} for row in super().prepare(source, train=train)]


@pytest.mark.slow
def test_workers_prepare_shards_beside_the_main_process_share_the_cores_and_do_not_outlive_it():
    children, threads = psutil.Process().children(), tokenizers.get_max_threads()
    assert column(write_corpus(8), "x", CountsThreads(waits_for=3), workers=3) == [[2.0 * n, 1] for n in range(32)]
    assert len({pid for _, pid in logged()}) == 3 and len(logged()) == 8
    assert (psutil.Process().children(), tokenizers.get_max_threads()) == (children, threads)


@pytest.mark.slow
def test_workers_are_not_used_where_they_would_miss_a_global_that_was_set_later(monkeypatch, capsys):
    monkeypatch.setitem(globals(), "SCALE", 10)
    assert column(write_corpus(6), "x", Scaled(), workers=2) == [[20.0 * n] for n in range(24)]
    assert {pid for _, pid in logged()} == {os.getpid()}
    assert f"on one core, because a new process has another value for {__name__}.SCALE" in capsys.readouterr().out


class OnlyHere(Logged):
    def prepare(self, source, *, train):
        rows = super().prepare(source, train=train)
        assert os.getpid() == self.home, "not at home"
        return rows


@pytest.mark.slow
def test_a_shard_that_fails_only_in_a_worker_is_prepared_by_the_main_process(capsys):
    task = OnlyHere(waits_for=2)
    task.home = os.getpid()
    assert column(write_corpus(2), "x", task, workers=2) == [[2.0 * n] for n in range(8)]
    assert "on one core, because one failed in a new process (AssertionError" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["main", "worker"])
def test_a_kill_loses_only_the_shards_that_were_being_prepared(victim):
    glob = write_corpus(8)
    Path("run.json").write_text(json.dumps(config(glob, {"waits_for": 2}, workers=2)))
    process = runs.start("-m", "elf", "prepare", "--config=run.json", env={"HOLD_FROM": "16"})
    while len(logged()) < 6:
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.05)
    (worker,) = {pid for _, pid in logged()} - {process.pid}
    os.kill(process.pid if victim == "main" else worker, signal.SIGKILL)
    if victim == "worker":
        Path("go on").touch()
    process.wait(60)
    code, output = runs.finish(process)  # The pipe closes only once the worker is gone too.
    if victim == "worker":
        assert code == 1 and f"a data worker (process {worker}) was killed by SIGKILL" in output, output
    Path("log").write_text("-1 1\n-1 2\n")
    assert runs.command("prepare", "--config=run.json") == 0
    assert min(first for first, _ in logged() if first >= 0) >= 16
    assert [row["x"] for row in runs.inputs("run.json").train.source] == [2.0 * n for n in range(32)]


@pytest.mark.slow
@pytest.mark.parametrize("is_shared", [True, False])
def test_the_hosts_of_a_run_share_the_work_and_make_the_mixture_of_one_host(tmp_path, is_shared):
    late = {"schedule": "piecewise", "base": 0, "at": {1: 1}}
    other = {"name": "b", "source": str(write("b.jsonl", [{"x": [99.0]}] * 4)), "weight": late}
    sources = [{"name": "a", "source": write_corpus(6)}, other]
    settings = config(sources, {"key": None}, workers=0, cache_dir=None) | {"mesh": {}}
    own_cache = {} if is_shared else {"XDG_CACHE_HOME": str(tmp_path / "other")}
    pod.assert_ends(pod.train(tmp_path / "run", settings, "--stop_after_step=3", devices=1, last_env=own_cache), 0, 0)
    calls = [(first, pid) for first, pid in logged() if first != 99]
    by_host = [[first for first, pid in calls if pid == host] for host in {pid for _, pid in calls}]
    expected = [[0, 8, 16], [4, 12, 20]] if is_shared else [[0, 8, 16, 4, 12, 20], [4, 12, 20, 0, 8, 16]]
    assert sorted(by_host) == expected
    elf.train(settings, "run")
    elf.train(settings, "calm")
    pod.assert_same_to_rounding("run", "calm")
