"""`t2t-ops build` compiles the op libraries ahead of time. `t2t-ops info` says what is built."""

from t2t import runtime
from t2t.bin.command import Command, entry_point
from t2t.experiment import usr_dir


def _add_flags(command: Command) -> None:
    command.add("t2t_usr_dir", "", "Also the libraries that this directory loads when imported.")


@entry_point("t2t-ops", __doc__, _add_flags, verbs=("build", "info"))
def main(flags: Command) -> None:
    runtime.import_tensorflow()
    from t2t.ops import inventory

    if flags.t2t_usr_dir:
        usr_dir.import_usr_dir(flags.t2t_usr_dir)
    if flags.verb == "build":
        inventory.build_all()
    print("\n".join(inventory.describe()))
