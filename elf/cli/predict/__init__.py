"""`elf predict`."""

from collections.abc import Sequence

from elf import console
from elf.cli import outputs
from elf.cli.flags import Flags
from elf.errors import ConfigError
from elf.rundir.directory import RunDir
from elf.storage import paths

USAGE = "Usage: elf predict --workdir=runs/a --data=SOURCE --out=predictions.parquet [--weights=raw] [--step=best]"


def main(arguments: Sequence[str]) -> None:
    flags = Flags(USAGE)
    flags.text("workdir", "The run whose weights predict. It may be live.", required=True)
    flags.text("data", "Any source that data.eval could name, such as a folder of images.", required=True)
    flags.text("out", "The .parquet file to write. It gets a row for each example.", required=True)
    flags.weights_and_step()
    values = flags.parse(arguments)
    out = paths.parse(values.out)
    if out.suffix.lower() != ".parquet":
        raise ConfigError(f"--out is {values.out!r}. It must end in .parquet.")
    rundir = RunDir.open(values.workdir)
    config_layers = rundir.read_config().overridden(values.overrides)

    from elf.cli.predict import parquet_file, predictor
    from elf.trainer.config import checked_config

    kind = outputs.Kind("a file of predictions", parquet_file.holds_predictions)
    outputs.check(out, kind, [rundir], [{"--data": values.data}, config_layers.values])
    with (
        checked_config(config_layers) as config,
        predictor.opened(config, rundir, values.data, None, values.weights, values.step) as predictions,
    ):
        rows = parquet_file.write(out, predictions.batches, predictions.class_names)
    console.say(f"Wrote {console.count_text(rows, 'row')} to {out}, from the weights {predictions.origin}.")
