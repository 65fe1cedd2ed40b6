"""Decodes or scores lines with a trained run. By default it uses the standard streams."""

import sys

from t2t import runtime
from t2t.bin.command import Command, entry_point
from t2t.errors import UserError, unknown_name
from t2t.search.options import DecodeOptions

_FORMATS = ("text", "json", "table", "srt", "vtt", "ctm")


def _add_flags(command: Command) -> None:
    command.add_run_flags(takes_several=True)
    command.add_worker_gpu()
    command.add("decode_from_file", "", "A file of inputs, one a line, or a table of them.")
    command.add("decode_to_file", "", "Where to write. It appears only when it is whole.")
    command.add("decode_interactive", False, "Answer each line as soon as it is typed.")
    command.add("score_file", "", "Print the log-probability of each input<TAB>target, or row.")
    command.add(
        "format",
        "text",
        "text; json: an object a line, as model.predict gives it; table: the input's, with one "
        "more column; srt or vtt: subtitles of one recording; ctm: the times of words.",
    )
    command.add("chat", False, "Take each line as a user's message to a chat model.")
    command.add("columns", "", "A table's input, and target to score: names, or positions from 0.")
    command.add("encoding", "utf-8", "Of input with no byte-order mark. Output is always UTF-8.")
    command.add("escape_newlines", False, r"Read and write a line feed as \n, and \ as \\.")
    command.add("rescore_with", "", "Another run, which chooses among the beam_size candidates.")
    command.add("picture_dir", "", "Save attention maps and halting times, or images, as PNG here.")
    command.add(
        "align", False, "Write the times of words as CTM, for lines of path<TAB>transcript."
    )
    command.add("skip_bad_files", False, "Count media files that cannot be read, and go on.")


@entry_point("t2t-decoder", __doc__, _add_flags)
def main(flags: Command) -> None:
    modes = [flags.decode_from_file, flags.score_file, flags.decode_interactive]
    if sum(map(bool, modes)) > 1:
        raise UserError("Pass only one of --decode_from_file, --score_file, --decode_interactive.")
    if flags.score_file and (flags.rescore_with or flags.picture_dir):
        raise UserError("--rescore_with and --picture_dir are for decoding, not --score_file.")
    if flags.align and (flags.score_file or flags.rescore_with or flags.picture_dir):
        raise UserError("--align goes with none of --score_file, --rescore_with, --picture_dir.")
    if flags.format not in _FORMATS:
        raise unknown_name("format", flags.format, _FORMATS)
    usual = "text", "table", *["ctm"] * flags.align
    if (flags.chat or flags.format not in usual) and (flags.score_file or flags.align):
        raise UserError("--chat and --format are for decoding, and not --score_file or --align.")
    if flags.format == "table" and flags.align:
        raise UserError("--align writes CTM, and no table.")
    if flags.data_dir and not any(modes) and sys.stdin.isatty():
        raise UserError("Pass --decode_from_file. To decode a dev set, run t2t-eval.")
    if "sampling_method=random" in flags.hparams:
        raise UserError("To sample, pass --decode_hparams=temperature=1 in place of --hparams.")
    options = DecodeOptions.create(*flags.decode_hparams)
    runtime.start(flags.worker_gpu)
    from t2t.inference import decoding_files

    decoding_files.run(flags, options)
