"""Generates a problem's vocabularies and shards."""

import logging
import sys
from collections.abc import Sequence

from t2t import registry, runtime
from t2t.bin.command import Command


def main(argv: Sequence[str] | None = None) -> int:
    command = Command("t2t-datagen", __doc__)
    command.add_settings(["problem", "data_dir", "tmp_dir", "t2t_usr_dir"])
    command.add("random_seed", 0, "Fixes the shuffle. Default: the data's own, or a fixed one.")
    command.add("describe", False, "Print features, counts and examples; generate only if missing.")
    flags = command.flags

    def action() -> None:
        runtime.import_tensorflow()
        from t2t.experiment import jobs
        from t2t.experiment.configuration import Configuration

        config = Configuration(flags.gin_file, flags.gin_param, command.given_settings())
        seed = flags.random_seed if flags["random_seed"].present else None
        if flags.registry_help:
            print(registry.help_text())
            return
        config.warn_of_unused_bindings(only_problems=True)
        if flags.describe:
            print("\n".join(jobs.describe_data(config, seed)))
        else:
            logging.getLogger("t2t").info("\n".join(jobs.generate_data(config, seed).summary()))

    return command.run(action, argv)


if __name__ == "__main__":
    sys.exit(main())
