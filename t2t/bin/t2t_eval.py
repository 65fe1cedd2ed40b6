"""Evaluates a trained run, and prints one JSON object."""

import json

from t2t import runtime
from t2t.bin.command import Command, entry_point
from t2t.search.options import DecodeOptions


def _add_flags(command: Command) -> None:
    command.add_run_flags()
    command.add_worker_gpu()
    command.add("eval_use_test_set", False, "Use the test set in place of the dev set.")
    command.add("eval_steps", 0, "The most batches to evaluate. 0 means all.")
    command.add("data_dir", "", "Where the data is now. Default: where training found it.")
    command.add("replay_hparams", "", "Evaluate nothing, and replay Newbob with these hparams.")
    command.add_settings(
        ["server_command", "server_is_rasr", "server_timeout_secs"], with_gin=False
    )


@entry_point("t2t-eval", __doc__, _add_flags)
def main(flags: Command) -> None:
    options = DecodeOptions.create(*flags.decode_hparams)
    runtime.start(flags.worker_gpu)
    from t2t.bridge import server
    from t2t.experiment import finished_runs

    if flags.is_given("replay_hparams"):
        print(json.dumps(finished_runs.replay(flags.output_dir, flags.replay_hparams)))
        return
    serving = flags.server_command, flags.server_is_rasr, flags.server_timeout_secs
    with server.started(*serving) as served_by:
        print(json.dumps(finished_runs.evaluate(flags, options, served_by)))
