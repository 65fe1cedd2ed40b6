"""Evaluates a trained run, or measures a file of outputs, and prints one JSON object."""

import json
from typing import Any

from t2t import runtime
from t2t.bin.command import Command, entry_point
from t2t.errors import UserError, choose
from t2t.experiment import usr_dir
from t2t.search.options import DecodeOptions

_NORMALIZES = {"auto": None, "true": True, "false": False}
_OF_A_RUN = ("output_dir", "checkpoint_path", "decode_hparams", "eval_file", "eval_use_test_set")


def add_flags(command: Command) -> None:
    command.add_run_flags(required=False)
    command.add_worker_gpu()
    command.add("eval_use_test_set", False, "Use the test set in place of the dev set.")
    command.add("eval_file", "", "A table of inputs and targets, in place of the dev set.")
    command.add("columns", "", "Its input and target: names, or positions from 0.")
    command.add("eval_steps", 0, "The most batches to evaluate. 0 means all.")
    command.add("data_dir", "", "Where the data is now. Default: where training found it.")
    command.add("picture_dir", "", "Save a classifier's confusion matrix here, as PNG.")
    command.add("translation", "", "A file of outputs to measure, one a line. It needs no run.")
    command.add_reference_flags()
    command.add(
        "normalize",
        "auto",
        "Whether wer and cer of files ignore case and punctuation: true, false, or auto, which "
        "does where the two files are written in different styles.",
    )
    command.add("replay_hparams", "", "Evaluate nothing, and replay Newbob with these hparams.")
    command.add_settings(
        ["server_command", "server_is_rasr", "server_timeout_secs"], with_gin=False
    )


def evaluate(flags: Command) -> dict[str, Any]:
    if flags.translation or flags.reference:
        return _of_files(flags)
    if not flags.output_dir:
        raise UserError("Pass --output_dir, the run directory, or --translation and --reference.")
    if flags.eval_file and flags.eval_use_test_set:
        raise UserError("Pass --eval_file or --eval_use_test_set, and not both.")
    if flags.is_given("normalize"):
        raise UserError("--normalize is for --translation. Decode to a file, and measure that.")
    if flags.is_given("tokenize") or (flags.columns and not flags.eval_file):
        raise UserError("--tokenize is for --translation, and --columns for --eval_file.")
    options = DecodeOptions.create(*flags.decode_hparams)
    runtime.start(flags.worker_gpu)
    from t2t.bridge import server
    from t2t.experiment import finished_runs

    if flags.is_given("replay_hparams"):
        return finished_runs.replay(flags.output_dir, flags.replay_hparams)
    serving = flags.server_command, flags.server_is_rasr, flags.server_timeout_secs
    with server.started(*serving) as served_by:
        return finished_runs.evaluate(flags, options, served_by)


def _of_files(flags: Command) -> dict[str, Any]:
    from t2t import metrics
    from t2t.inference.measured_files import columns_of

    if not (flags.translation and flags.reference):
        raise UserError("--translation and --reference go together.")
    if given := [name for name in _OF_A_RUN if flags.is_given(name)]:
        raise UserError(f"With --translation nothing is decoded. Leave out --{given[0]}.")
    if flags.t2t_usr_dir:
        usr_dir.import_usr_dir(flags.t2t_usr_dir)
    outputs, *references = columns_of([flags.translation, *flags.reference], flags.encoding)
    names = metrics.names_in(flags.eval_metrics) or metrics.OF_FILES
    found = metrics.measure(names, outputs, references, flags.tokenize)
    normalizes = choose("value of --normalize", flags.normalize.lower(), _NORMALIZES)
    found |= metrics.transcripts.errors(names, outputs, references[0], normalizes=normalizes)
    return found | {"examples": len(outputs)}


@entry_point("t2t-eval", __doc__, add_flags)
def main(flags: Command) -> None:
    print(json.dumps(evaluate(flags)))
