"""Averages a run's newest checkpoints into a new run directory."""

from t2t import runtime
from t2t.bin.command import Command, entry_point
from t2t.errors import UserError


def _add_flags(command: Command) -> None:
    command.add("model_dir", "", "The run to read.", required=True)
    command.add("output_dir", "", "The run to write. It must be new or empty.", required=True)
    command.add("n", 8, "How many checkpoints to average.")


@entry_point("t2t-avg-all", __doc__, _add_flags)
def main(flags: Command) -> None:
    if not flags.n:
        raise UserError("--n must be at least 1.")
    runtime.start(worker_gpu=0)
    from t2t.experiment import finished_runs

    finished_runs.average(flags.model_dir, flags.output_dir, flags.n)
