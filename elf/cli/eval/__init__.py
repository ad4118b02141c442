"""`elf eval`."""

from collections.abc import Sequence

from elf import console
from elf.cli.flags import Flags
from elf.rundir.directory import RunDir, warning_if_unwritable

USAGE = "Usage: elf eval --workdir=runs/a [--weights=raw,ema,posthoc:0.07] [--step=best] [--config.data.eval=SOURCE]"


def main(arguments: Sequence[str]) -> None:
    flags = Flags(USAGE)
    flags.text(
        "workdir", "The run to evaluate, which may be live. The scores are also put in its evaluations/.", required=True
    )
    flags.weights_and_step("Any of raw, ema, ema2, ... and posthoc:SIGMA, joined by commas. By default eval.weights.")
    values = flags.parse(arguments)
    rundir = RunDir.open(values.workdir)
    config_layers = rundir.read_config().overridden(values.overrides)

    from elf.cli.eval import scoring
    from elf.trainer.config import checked_config

    names = [name.strip() for name in (values.weights or "").split(",") if name.strip()]
    with checked_config(config_layers) as config:
        step, metrics = scoring.score(config, rundir, names or config.evaluated_weights, values.step)
    for text in scoring.tables(step, metrics, config.checkpoint.best):
        console.say(text)
    with warning_if_unwritable("the scores"):
        rundir.add_evaluation(step, config.data.eval_sources, metrics)
