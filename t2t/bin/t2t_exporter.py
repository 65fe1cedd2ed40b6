"""Writes a trained run as a SavedModel, as ONNX or for Transformers, and prints where."""

from pathlib import Path

from t2t import runtime
from t2t.bin.command import Command, entry_point
from t2t.errors import UserError, unknown_name
from t2t.search.options import DecodeOptions

_FORMATS = {"saved_model": "export", "onnx": "export_onnx", "huggingface": "export_huggingface"}


def _add_flags(command: Command) -> None:
    command.add_run_flags(takes_several=True)
    command.add("export_dir", "", "It gets a numbered version. Default: <output_dir>/export.")
    command.add(
        "format",
        "saved_model",
        "saved_model, onnx for an encoder, or huggingface for a run of --pretrained.",
    )


@entry_point("t2t-exporter", __doc__, _add_flags)
def main(flags: Command) -> None:
    if flags.format not in _FORMATS:
        raise unknown_name("format", flags.format, _FORMATS)
    if flags.format == "huggingface" and any(flags.decode_hparams):
        raise UserError("--decode_hparams would be lost. Edit the folder's generation_config.json.")
    options = DecodeOptions.create(*flags.decode_hparams)
    runtime.start(worker_gpu=0)
    from t2t.inference import runs
    from t2t.inference.export import versions

    first, *others = runs.directories(flags.output_dir)
    if others and not flags.export_dir:
        raise UserError("Pass --export_dir. An ensemble has no directory of its own.")
    run = runs.Run.open(flags.output_dir, flags.checkpoint_path, flags.t2t_usr_dir, options)
    default = Path(first, _FORMATS[flags.format])
    folder = Path(flags.export_dir or default).expanduser()
    print(versions.export(run, options, flags.format, folder))
