"""Evaluates a trained run, and prints one JSON object."""

import json
import sys
from collections.abc import Sequence

from t2t import runtime
from t2t.bin.command import Command
from t2t.search.options import DecodeOptions


def main(argv: Sequence[str] | None = None) -> int:
    command = Command("t2t-eval", __doc__)
    command.add_run_flags()
    command.add("eval_use_test_set", False, "Use the test set in place of the dev set.")
    command.add("eval_steps", 0, "The most batches to evaluate. 0 means all.")
    command.add("data_dir", "", "Where the data is now. Default: where training found it.")
    command.add("replay_hparams", "", "Evaluate nothing, and replay Newbob with these hparams.")
    command.add_settings(
        ["server_command", "server_is_rasr", "server_timeout_secs"], with_gin=False
    )
    flags = command.flags

    def action() -> None:
        options = DecodeOptions.create(*flags.decode_hparams)
        runtime.import_tensorflow()
        from t2t.bridge import server
        from t2t.experiment import finished_runs

        if flags["replay_hparams"].present:
            print(json.dumps(finished_runs.replay(flags.output_dir, flags.replay_hparams)))
            return
        serving = flags.server_command, flags.server_is_rasr, flags.server_timeout_secs
        with server.started(*serving) as served_by:
            results = finished_runs.evaluate(
                flags.output_dir,
                options,
                checkpoint_path=flags.checkpoint_path,
                t2t_usr_dir=flags.t2t_usr_dir,
                data_dir=flags.data_dir,
                eval_use_test_set=flags.eval_use_test_set,
                eval_steps=flags.eval_steps,
                server=served_by,
            )
        print(json.dumps(results))

    return command.run(action, argv)


if __name__ == "__main__":
    sys.exit(main())
