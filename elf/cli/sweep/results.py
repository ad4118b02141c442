"""What a sweep ends with: a ranked table, the best config and a report."""

from elf import console
from elf.cli.sweep.definition import SweepConfig
from elf.errors import RunError, listing
from elf.report import page
from elf.rundir.trials import SweepDir, ranked, value_text


def publish(folder: SweepDir, sweep: SweepConfig) -> None:
    with folder.alone():
        trials = folder.read_trials()
        folder.write_table(trials)
        if running := [trial.trial for trial in trials if not trial.state]:
            console.say(f"\nNo trial is left to take. Other workers are running {listing(running)}.")
            console.say("The last one writes the results. If one of them dies, run the same command again.")
            return
        ranking = ranked(trials, sweep.mode)
        rows = []
        for trial in ranking:
            score = "" if trial.score is None else f"{trial.score:.6g}"
            rows.append(
                [str(trial.trial), score, str(trial.state), f"{trial.step:,}", *map(value_text, trial.values.values())]
            )
        console.say("\n" + console.table(["trial", sweep.metric, "state", "step", *ranking[0].values], rows))
        best = ranking[0]
        if best.state == "failed":
            raise RunError(f"every trial has failed. For trial {best.trial}, the cause is: {best.error}")
        folder.write(folder.best_file, folder.run(best.trial).config_file.read_text())
        page.write_sweep(folder, folder.report_file)
    console.say(f"The best is {folder.run(best.trial)}, and its config is {folder.best_file}.")
    console.say(f"The report is {folder.report_file}.")
