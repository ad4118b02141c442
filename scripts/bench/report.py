"""The report of a run of a million steps, against that of ten thousand."""

import shutil
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

import elf
from elf.report.page import write
from elf.rundir.directory import RunDir
from scripts.bench._shared import QUIET, problem, ratio, reporting, seconds

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, reporting() as show:
        long, short = (Path(folder, str(steps)) for steps in (1_000_000, 10_000))
        for run in (long, short):
            elf.train(QUIET | {"steps": int(run.name), "batch_size": 4}, run, **problem(1, 10))
        sizes = [(run / "report.html").stat().st_size for run in (long, short)]
        show(f"Size of the report, 10^6 steps / 10^4: {sizes[0] / sizes[1]:.2f} ({sizes[0] / 1e3:.0f} kB)")
        writes = (lambda run=run: seconds(lambda: write([RunDir(run)], run / "report.html")) for run in (long, short))
        show(f"Time to write it: {ratio(*writes, turns=5)}")
        if chromium := shutil.which("chromium"):
            with sync_playwright() as playwright:
                browser = playwright.chromium.launch(
                    executable_path=chromium, args=["--host-resolver-rules=MAP * ~NOTFOUND"]
                )
                page = browser.new_page(offline=True)
                loads = (
                    lambda run=run: seconds(lambda: page.goto((run / "report.html").as_uri())) for run in (long, short)
                )
                show(f"Time for Chromium to load it: {ratio(*loads, turns=9)}")
