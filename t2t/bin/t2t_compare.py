"""Prints a table of runs with the settings that differ, and tests whether their outputs do."""

from t2t import runtime
from t2t.bin.command import Command, entry_point
from t2t.errors import UserError, unknown_name

_FORMATS = ("text", "json")


def _add_flags(command: Command) -> None:
    command.add(
        "output_dir", [], "A run directory. Repeats. The others are tested against the first."
    )
    command.add("translation", [], "A file of outputs, one a line. Give it once for each run.")
    command.add(
        "source", "", "The inputs, one a line. With no --translation, each run decodes them."
    )
    command.add_reference_flags()
    command.add("decode_hparams", [], "How they do, such as beam_size=1. Repeats.")
    command.add("t2t_usr_dir", "", "The directory that registers their models, or your metrics.")
    command.add("html", "", "Also write one page with the table, the curves and the outputs.")
    command.add("format", "text", "text or json.")
    command.add_worker_gpu()


@entry_point("t2t-compare", __doc__, _add_flags)
def main(flags: Command) -> None:
    runs, files = len(flags.output_dir), len(flags.translation)
    if not (runs or files) or (runs and files not in (0, runs)):
        raise UserError("Give --output_dir or --translation, or both, once for each run.")
    if flags.reference and not (files or flags.source):
        raise UserError("--reference needs a --translation for each run, or a --source to decode.")
    if not flags.reference and (flags.eval_metrics or not runs):
        raise UserError("Pass --reference, the file that outputs are measured against.")
    if flags.decode_hparams and (files or not flags.source):
        raise UserError("--decode_hparams is for a --source with no --translation.")
    if flags.format not in _FORMATS:
        raise unknown_name("format", flags.format, _FORMATS)
    runtime.start(flags.worker_gpu if flags.source and not files else 0)
    from t2t.studies import compare

    print(compare.run(flags))
