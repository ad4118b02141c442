"""`elf eval`."""

from collections.abc import Sequence

from elf import console
from elf.cli.flags import Flags, run_or_config
from elf.redaction import redacted
from elf.rundir.directory import warning_if_unwritable

USAGE = """Usage: elf eval --workdir=runs/a [--weights=raw,ema,posthoc:0.07] [--step=best] [--config.data.eval=SOURCE]
       elf eval --config=sft"""


def main(arguments: Sequence[str]) -> None:
    flags = Flags(USAGE)
    flags.text("workdir", "The run to evaluate, which may be live. The scores are also put in its evaluations/.")
    flags.text("config", "In place of --workdir: a config, whose starting weights are scored.")
    flags.weights_and_step("Any of raw, ema, ema2, ... and posthoc:SIGMA, joined by commas. By default eval.weights.")
    values = flags.parse(arguments)
    rundir, config_layers = run_or_config(values)

    from elf.cli.eval import scoring
    from elf.trainer.config import checked_config

    names = [name.strip() for name in (values.weights or "").split(",") if name.strip()]
    with checked_config(config_layers) as config:
        if rundir:
            step, metrics = scoring.score(config, rundir, names or config.evaluated_weights, values.step)
        else:
            step, metrics = 0, scoring.score_start(config)
    for text in scoring.tables(step, metrics, config.best):
        console.say(text)
    if rundir:
        with warning_if_unwritable("the scores"):
            for image in rundir.add_evaluation(step, redacted(config.data.eval_sources), metrics):
                console.say(f"Wrote {image}.")
