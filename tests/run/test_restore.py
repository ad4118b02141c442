import pytest

import elf
from tests import runs, toys

CONFIG = runs.config(steps=6, checkpoint={"every": 2, "keep": None}, log={"every": 1, "tensorboard": False})


def test_any_saved_step_and_the_start_are_restored_bitwise_and_nothing_is_written(tmp_path):
    with elf.iterate(CONFIG, tmp_path, task=toys.linen_task(), train_data=toys.blobs()) as run:
        seen = {record.step: runs.bits(record.state) for record in run}
    files = runs.files(tmp_path)

    restore = runs.restorer(CONFIG, tmp_path, toys.linen_task(), toys.blobs())
    for step in (4, 2, 6):
        assert runs.bits(restore(step)) == seen[step]
    assert runs.bits(restore()) == seen[6]
    fresh = runs.restorer(CONFIG, tmp_path / "none", toys.linen_task(), toys.blobs())()
    assert fresh.step == 0
    assert runs.bits(restore(0)) == runs.bits(fresh)
    with pytest.raises(elf.ConfigError, match=r"no checkpoint of step 3\. It has 6, 4"):
        restore(3)
    assert runs.files(tmp_path) == files
    assert not (tmp_path / "none").exists()


def test_restoring_an_earlier_step_of_a_live_run_leaves_that_run_as_it_was(tmp_path):
    calm = elf.train(CONFIG, tmp_path / "calm", task=toys.linen_task(), train_data=toys.blobs())
    runs.train(CONFIG, tmp_path / "live", 2, toys.linen_task(), toys.blobs())
    restore = runs.restorer(CONFIG, tmp_path / "live", toys.linen_task(), toys.blobs())
    early = runs.bits(restore(2))
    with elf.iterate(CONFIG, tmp_path / "live", task=toys.linen_task(), train_data=toys.blobs()) as run:
        for record in run:
            assert runs.bits(restore(2)) == early
            last = runs.bits(record.state)
    assert last == runs.bits(calm)
