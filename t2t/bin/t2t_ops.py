"""`t2t-ops build` compiles the op libraries ahead of time. `t2t-ops info` says what is built."""

import sys
from collections.abc import Sequence

from t2t import runtime
from t2t.bin.command import Command
from t2t.experiment import usr_dir


def main(argv: Sequence[str] | None = None) -> int:
    command = Command("t2t-ops", __doc__, verbs=("build", "info"))
    command.add("t2t_usr_dir", "", "Also the libraries that this directory loads when imported.")

    def action() -> None:
        runtime.import_tensorflow()
        from t2t.ops import inventory

        if command.flags.t2t_usr_dir:
            usr_dir.import_usr_dir(command.flags.t2t_usr_dir)
        if command.verb == "build":
            inventory.build_all()
        print("\n".join(inventory.describe()))

    return command.run(action, argv)


if __name__ == "__main__":
    sys.exit(main())
