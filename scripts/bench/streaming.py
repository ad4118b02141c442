"""Tokens a second from the cache to the device: on a local disk, and in an S3 server that is 30 ms away.

The server is SeaweedFS, in a network namespace of its own, so that part needs root and what .ci/run installs.
"""

import asyncio
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax

from elf.config.schema import validate
from elf.trainer.config import Config
from elf.trainer.inputs import Arguments, make_inputs
from scripts.bench import _corpus
from scripts.bench._feed import chunks_on_one_device
from scripts.bench._shared import reporting, spread
from tests import isolated
from tests.buckets import stores

DELAY_SECONDS = 0.03


def millions_a_second(settings: dict, seconds: float) -> str:
    config = validate(Config, settings)
    inputs = make_inputs(config, Arguments())
    step_tokens = config.batch_size * settings["task"]["context"]
    speeds = []
    with chunks_on_one_device(inputs.train, config.batch_size, prefetch=2) as chunks:
        for _ in range(6):
            steps, started = 0, time.perf_counter()
            while time.perf_counter() - started < seconds:
                steps += len(jax.block_until_ready(next(chunks)).steps)
            speeds.append(steps * step_tokens / (time.perf_counter() - started) / 1e6)
    inputs.close()
    return spread(speeds[1:])


def local(folder: Path) -> None:
    with reporting() as say:
        for context in (256, 1024, 4096):
            speed = millions_a_second(_corpus.config(folder / "corpus", folder / "cache", context, 64), seconds=1)
            say(f"Million tokens a second from a local cache, at context {context:,} (at least 20): {speed}")


def remote(folder: Path) -> None:
    relay = subprocess.Popen([sys.executable, "-m", __spec__.name, "relay"])
    stop_store = stores.start_seaweedfs()
    try:
        with reporting() as say:
            for batch_size in (8, 64):
                # With no room for copies, every window is read from the store.
                settings = _corpus.config(folder / "corpus", "s3://bucket/cache", 4096, batch_size, max_cache_gb=0.001)
                speed = millions_a_second(settings, seconds=3)
                say(f"The same from S3, at context 4,096 and {batch_size} rows (at least 1): {speed}")
    finally:
        relay.kill()
        stop_store()


async def relay() -> None:
    """Passes connections on to the store, and holds each request back."""

    async def pump(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        while data := await reader.read(2**20):
            if data.startswith((b"GET ", b"HEAD ", b"PUT ", b"POST ", b"DELETE ")):
                await asyncio.sleep(DELAY_SECONDS)
            writer.write(data)
            await writer.drain()
        writer.close()

    async def connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        answers, requests = await asyncio.open_connection("127.0.0.1", stores.STORE_PORT)
        await asyncio.gather(pump(reader, requests), pump(answers, writer), return_exceptions=True)

    await (await asyncio.start_server(connect, "127.0.0.1", stores.PROXY_PORT)).serve_forever()


if __name__ == "__main__":
    if sys.argv[1:] == ["relay"]:
        asyncio.run(relay())
    elif sys.argv[1:]:
        remote(Path(sys.argv[1]))
    else:
        with tempfile.TemporaryDirectory() as temporary:
            _corpus.write_shards(Path(temporary, "corpus"), 16)
            local(Path(temporary))
            if stores.SEAWEEDFS.exists():
                env = stores.ENVIRONMENT | {"HF_HUB_OFFLINE": "1", "HF_HOME": _corpus.huggingface_hub.constants.HF_HOME}
                env["XDG_CACHE_HOME"] = f"{temporary}/home"
                code, output = isolated.run(sys.executable, "-m", __spec__.name, temporary, env=env, seconds=600)
                print(output, end="")
                sys.exit(code)
            print("The S3 part needs SeaweedFS, which .ci/run installs.")
