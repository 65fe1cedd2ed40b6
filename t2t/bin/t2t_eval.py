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
    flags = command.flags

    def action() -> None:
        options = DecodeOptions.create(*flags.decode_hparams)
        runtime.import_tensorflow()
        from t2t.experiment import finished_runs

        results = finished_runs.evaluate(
            flags.output_dir,
            options,
            checkpoint_path=flags.checkpoint_path,
            t2t_usr_dir=flags.t2t_usr_dir,
            data_dir=flags.data_dir,
            eval_use_test_set=flags.eval_use_test_set,
            eval_steps=flags.eval_steps,
        )
        print(json.dumps(results))

    return command.run(action, argv)


if __name__ == "__main__":
    sys.exit(main())
