"""A local folder plays the bucket here. Its writes and deletions are atomic, and any of them may be the last."""

import pathlib
import random

import pytest

from elf.storage import mirror


class Killed(BaseException):
    pass


@pytest.mark.parametrize("seed", range(5))
def test_a_kill_at_any_request_keeps_every_line_that_was_uploaded(tmp_path, monkeypatch, seed):
    chance = random.Random(seed)
    local, remote = tmp_path / "local", tmp_path / "bucket" / "log"
    remote.parent.mkdir()

    def mortal(method):
        def request(path, *arguments, **options):
            if remote.parent in path.parents and chance.random() < 0.05:
                raise Killed
            return method(path, *arguments, **options)

        return request

    monkeypatch.setattr(mirror, "_PART_BYTES", 40)
    for name in ("write_bytes", "unlink"):
        monkeypatch.setattr(pathlib.Path, name, mortal(getattr(pathlib.Path, name)))

    def stored():
        if not remote.exists():
            return []
        with mirror.open_whole(remote) as file:
            return file.read().splitlines(keepends=True)

    safe = []  # These lines must be in the bucket, whatever happens.
    for _ in range(30):
        local.unlink(missing_ok=True)
        try:
            uploader = mirror.Uploader(local, remote)
            lines = stored()
            assert (local.read_bytes() if local.exists() else b"") == b"".join(lines)
            del lines[len(lines) - chance.randint(0, min(8, len(lines))) :]  # A resume goes back to its checkpoint.
            for _ in range(chance.randint(1, 12)):
                safe = safe[: max(0, len(lines) - 1)]
                local.write_bytes(b"".join(lines))
                uploader.upload(uploader.read_changes())
                assert stored() == lines
                safe, lines = lines[:-1], list(lines)
                if lines and chance.random() < 0.2:
                    lines[-1] = b"amended " + lines[-1]
                lines += [b"%d\n" % chance.getrandbits(30) for _ in range(chance.randint(0, 4))]
            uploader.finish()
            assert [path.name for path in remote.parent.iterdir() if path.is_file() or any(path.iterdir())] == ["log"]
            assert remote.read_bytes() == local.read_bytes()
        except Killed:
            pass
        assert stored()[: len(safe)] == safe
