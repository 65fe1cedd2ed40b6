"""Trains with many settings, and prints the best. Give the trainer's flags after `--`."""

import dataclasses
import json
import sys
from collections.abc import Sequence
from typing import Any

from t2t import runtime
from t2t.bin import t2t_trainer
from t2t.bin.command import Command, split_at_dashes
from t2t.errors import UserError, import_extra


def _add_flags(command: Command) -> None:
    command.add("output_dir", "", "The sweep's directory. One that is there resumes.", True)
    command.add(
        "space",
        [],
        "A gin name with a list or a range: hparams.num_heads=[2,4], or =uniform(a,b), =log(a,b), "
        "=int(a,b). Repeats.",
    )
    command.add("hparams_range", "", "A registered range, such as transformer_base_range.")
    command.add("sampler", "", "grid, random or tpe. Default: grid if all are lists, or else tpe.")
    command.add("pruner", "median", "median stops a trial that is worse than that. Or none.")
    command.add("trials", 0, "How many in all. Default: as many as the lists combine to, or 20.")
    command.add("parallel_trials", 1, "How many at a time. They share the cores and GPUs out.")
    command.add("storage", "", "The URL of a database that machines share. Default: a file here.")


def _configure(arguments: Sequence[str]) -> tuple[Any, list[str]]:
    t2t_trainer.add_flags(command := Command("t2t-trainer", ""))
    command.parse(arguments)
    return t2t_trainer.configuration(command), command.hparams


def main(argv: Sequence[str] | None = None) -> int:
    _add_flags(command := Command("t2t-sweep", __doc__))
    own, trainer_flags = split_at_dashes(argv)

    def action() -> None:
        if not trainer_flags:
            raise UserError("Give the trainer's flags after --, as in: -- --data_dir=data")
        import_extra("optuna", "sweeps")
        runtime.start(worker_gpu=0)
        from t2t.studies import spaces, sweep

        _configure(trainer_flags)  # This imports the user's directory, which may have the range.
        space = spaces.read(command.space, command.hparams_range)
        names = (field.name for field in dataclasses.fields(sweep.Request))
        request = sweep.Request(*(getattr(command, name) for name in names))
        print(json.dumps(sweep.run(request, space, trainer_flags, _configure)))

    return command.run(action, own)


if __name__ == "__main__":
    sys.exit(main())
