"""Runs several workers of t2t-trainer on this machine. Give the trainer's flags after `--`."""

import sys
from collections.abc import Sequence

from t2t.bin.command import Command, split_at_dashes
from t2t.distribute.launch import launch
from t2t.errors import UserError


def main(argv: Sequence[str] | None = None) -> int:
    command = Command("t2t-launch", __doc__)
    command.add("workers", 2, "The number of processes. They share the cores out.")
    command.add("max_restarts", 3, "How often to start again from the last checkpoint.")
    own, trainer_flags = split_at_dashes(argv)
    statuses = []

    def action() -> None:
        if not trainer_flags:
            raise UserError("Give the trainer's flags after --, as in: -- --output_dir=run")
        statuses.append(launch(command.flags.workers, trainer_flags, command.flags.max_restarts))

    return command.run(action, own) or sum(statuses)


if __name__ == "__main__":
    sys.exit(main())
