"""Averages a run's newest checkpoints into a new run directory."""

import sys
from collections.abc import Sequence

from t2t import runtime
from t2t.bin.command import Command
from t2t.errors import UserError


def main(argv: Sequence[str] | None = None) -> int:
    command = Command("t2t-avg-all", __doc__)
    command.add("model_dir", "", "The run to read.", required=True)
    command.add("output_dir", "", "The run to write. It must be new or empty.", required=True)
    command.add("n", 8, "How many checkpoints to average.")
    flags = command.flags

    def action() -> None:
        if not flags.n:
            raise UserError("--n must be at least 1.")
        runtime.import_tensorflow()
        from t2t.experiment import finished_runs

        finished_runs.average(flags.model_dir, flags.output_dir, flags.n)

    return command.run(action, argv)


if __name__ == "__main__":
    sys.exit(main())
