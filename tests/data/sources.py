"""Opening a source as a run does, without training on it."""

from tests import runs, toys


def inputs(train, task=None, **data):
    return runs.inputs({"steps": 1, "batch_size": 1, "data": {"train": str(train), **data}}, task or toys.Linear())


def column(train, name, task=None, **data):
    return [example[name].tolist() for example in inputs(train, task, **data).train.source]
