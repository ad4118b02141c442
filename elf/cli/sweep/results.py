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
        if running := [trial.trial for trial in trials if not trial.state and trial.trial < sweep.trial_count]:
            console.say(f"\nNo trial is left to take. Other workers are running {listing(running)}.")
            console.say("The last one writes the results. If one of them dies, run the same command again.")
            return
        ranking = ranked(trials, sweep.mode)
        rows = []
        for trial in ranking:
            score = "" if trial.score is None else f"{trial.score:.6g}"
            values = [value_text(trial.values[key]) for key in sweep.vary]
            rows.append([str(trial.trial), score, str(trial.state), f"{trial.step:,}", *values])
        console.say("\n" + console.table(["trial", sweep.metric, "state", "step", *sweep.vary], rows))
        best = ranking[0]
        if best.state == "failed":
            raise RunError(f"every trial has failed. For trial {best.trial}, the cause is: {best.error}")
        folder.write(folder.best_file, folder.run(best.trial).config_file.read_text())
        page.write_sweep(folder, folder.report_file)
    console.say(f"The best is {folder.run(best.trial)}, and its config is {folder.best_file}.")
    if best.step in folder.run(best.trial).checkpoints.steps():
        console.say(f"The weights that had its score are those of --step={best.step} --weights={sweep.weights}.")
    else:
        console.say(f"Its checkpoint of step {best.step} is gone. To get those weights, train that config.")
    console.say(f"The report is {folder.report_file}.")
