"""Prints the BLEU of a translation, by sacreBLEU. Its signature goes to standard error."""

import logging
import sys
from collections.abc import Sequence

from t2t.bin.command import Command


def main(argv: Sequence[str] | None = None) -> int:
    command = Command("t2t-bleu", __doc__)
    command.add("translation", "", "The file to score, one sentence a line.", required=True)
    command.add("reference", [], "A file of references. Repeats.", required=True)
    command.add("tokenize", "auto", "auto goes by the script. Or 13a, intl, zh, char, none.")
    command.add("lowercase", False, "Ignore case.")
    command.add("encoding", "utf-8", "Of files with no byte-order mark.")
    flags = command.flags

    def action() -> None:
        from t2t.inference.bleu_files import bleu_of_files

        bleu = bleu_of_files(
            flags.translation, flags.reference, flags.tokenize, flags.lowercase, flags.encoding
        )
        logging.getLogger("t2t").info("signature %s", bleu.signature)
        print(f"BLEU = {bleu.score:.2f}")

    return command.run(action, argv)


if __name__ == "__main__":
    sys.exit(main())
