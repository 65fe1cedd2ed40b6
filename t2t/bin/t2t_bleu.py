"""Prints the BLEU of a translation, by sacreBLEU. Its signature goes to standard error."""

import logging

from t2t.bin.command import Command, entry_point


def _add_flags(command: Command) -> None:
    command.add("translation", "", "The file to score, one sentence a line.", required=True)
    command.add("reference", [], "A file of references. Repeats.", required=True)
    command.add("tokenize", "auto", "auto goes by the script. Or 13a, intl, zh, char, none.")
    command.add("lowercase", False, "Ignore case.")
    command.add("encoding", "utf-8", "Of files with no byte-order mark.")


@entry_point("t2t-bleu", __doc__, _add_flags)
def main(flags: Command) -> None:
    from t2t.inference.measured_files import columns_of
    from t2t.metrics import texts

    outputs, *references = columns_of([flags.translation, *flags.reference], flags.encoding)
    bleu = texts.bleu(outputs, references, flags.tokenize, flags.lowercase)
    logging.getLogger("t2t").info("signature %s", bleu.signature)
    print(f"BLEU = {bleu.score:.2f}")
