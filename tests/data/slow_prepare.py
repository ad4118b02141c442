"""A task whose `prepare` logs which process took which shard, and can be made to wait."""

import os
import subprocess

import numpy as np

from tests import runs, toys
from tests.data.sources import write_shards


class Logged(toys.Linear):
    """It waits until `waits_for` processes are at work. Shards from row $HOLD_FROM on wait for the file `go on`."""

    def __init__(self, waits_for=1, key=1):
        self.waits_for, self.start, self.key = waits_for, 0.0, key

    def cache_key(self):
        return self.key

    def prepare(self, source, *, train):
        first = int(source[0]["x"][0])
        subprocess.run(["bash", "-c", SCRIPT, "bash", *map(str, (first, os.getpid(), self.waits_for))], check=True)
        return [{"x": 2 * np.array(row["x"])} for row in source]


SCRIPT = """
echo "$1 $2" >>log
while (($(cut -d' ' -f2 log | sort -u | wc -l) < $3 && SECONDS < 60)); do sleep 0.05; done
while (($1 >= ${HOLD_FROM:-1000})) && [[ ! -e 'go on' ]] && kill -0 $2; do sleep 0.05; done 2>/dev/null
"""


def logged():
    """The first row and the process of each call."""
    if not os.path.exists("log"):
        return []
    with open("log") as file:
        return [tuple(map(int, line.split())) for line in file]


def write_corpus(shards):
    return write_shards("corpus/{}.jsonl", [{"x": [float(n)]} for n in range(4 * shards)], [4] * shards)


def config(train, options=None, **data):
    task = {"name": "tests.data.slow_prepare:Logged", **(options or {})}
    return runs.config(task=task, data={"train": train, "cache_dir": "cache", **data}, batch_size=4)
