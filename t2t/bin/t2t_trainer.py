"""Trains a model on a problem, and evaluates it as it goes. The same command resumes a run."""

import os
from typing import TYPE_CHECKING

from t2t import registry, runtime
from t2t.bin.command import Command, entry_point

if TYPE_CHECKING:
    from t2t.experiment.configuration import Configuration


def add_flags(command: Command) -> None:
    command.add_settings()
    command.add("hparams", [], "Such as batch_size=1024,num_heads=4. Repeats.")
    command.add("dry_run", False, "Check everything, and print the settings and the variables.")
    command.add("profile", False, "Trace twenty steps, and print the costliest ops.")


def configuration(flags: Command, *bindings: str) -> "Configuration":
    runtime.import_tensorflow()
    from t2t.compat import hparams, hparams_sets  # noqa: F401 (it registers the old sets)
    from t2t.experiment.configuration import Configuration

    given = flags.gin_file, [*flags.gin_param, *bindings], flags.given_settings()
    return Configuration(*given, parse_hparams=hparams.parse)


def train(flags: Command) -> None:
    config = configuration(flags)
    from t2t.experiment import jobs
    from t2t.models import declarations

    if flags.registry_help:
        print(registry.help_text(), *declarations.help_lines(), sep="\n")
    elif flags.dry_run:
        print("\n".join(jobs.dry_run(config, flags.hparams)))
    else:
        jobs.train(config, flags.hparams, flags.profile)


@entry_point("t2t-trainer", __doc__, add_flags)
def main(flags: Command) -> None:
    if flags.profile:  # Ops that ran side by side would each be charged for the other.
        os.environ.setdefault("TF_NUM_INTEROP_THREADS", "1")
    train(flags)
