"""Deletes, truncates and bit-flips each file of the newest checkpoint in turn, and resumes to the end each time."""

import json
import random
import shutil
import tempfile
from pathlib import Path

from scripts.reproduce.chaos import Life, config, outcome


def damaged(data: bytes, how: str, rng: random.Random) -> bytes:
    if how == "truncated" or not data:
        return data[: len(data) // 2]
    place = rng.randrange(len(data))
    return data[:place] + bytes([data[place] ^ 1 << rng.randrange(8)]) + data[place + 1 :]


def main(folder: Path) -> None:
    (folder / "config.json").write_text(json.dumps(config(300)))
    assert Life(folder, "calm").end() == Life(folder, "stopped", "--stop_after_step=200").end() == 0
    expected, rng, newest = outcome(folder / "calm"), random.Random(0), Path("checkpoints/200")
    files = sorted(
        path.relative_to(folder / "stopped") for path in (folder / "stopped" / newest).rglob("*") if path.is_file()
    )
    noticed = 0
    for file in files:
        for how in ("deleted", "truncated", "flipped"):
            shutil.rmtree(folder / "run", ignore_errors=True)
            path = shutil.copytree(folder / "stopped", folder / "run") / file
            path.unlink() if how == "deleted" else path.write_bytes(damaged(path.read_bytes(), how, rng))
            life = Life(folder, "run")
            assert life.end() == 0 and "Traceback" not in life.output(), f"{file} {how}: {life.output()}"
            assert outcome(life.workdir) == expected, f"{file} {how}: the run differs from the calm one"
            noticed += "is damaged" in life.output()
    print(
        f"{len(files)} files x 3 kinds of damage: each run ends bitwise equal to the calm one. "
        f"{noticed} set the checkpoint aside; in the rest, a restore does not need what was damaged."
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
