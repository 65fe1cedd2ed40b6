"""Turns a Tensor2Tensor 1.x model directory and its vocabulary into a run directory."""

from t2t import runtime
from t2t.bin.command import Command, entry_point


def _add_flags(command: Command) -> None:
    command.add("model_dir", "", "It has hparams.json and model.ckpt-N files.", required=True)
    command.add("vocab_file", "", "The .subwords or .tokens file, or bytes.", required=True)
    command.add("output_dir", "", "The run to write. It must be new or empty.", required=True)
    command.add("target_vocab_file", "", "That of the targets, where they have their own.")
    command.add("oov_token", "", "The unknown token of .tokens. Default: <UNK>, <unk> or UNK.")
    command.add("target_space_id", 0, "The problem's target_space_id, if it set one.")
    command.add("checkpoint_path", "", "A prefix such as model.ckpt-3000. Default: the newest.")
    command.add("problem", "", "For t2t-eval and fine-tuning. Default: as the vocabulary is named.")
    command.add("ignore_hparams", "", "Names in hparams.json that the model did not read: a,b.")


@entry_point("t2t-import", __doc__, _add_flags)
def main(flags: Command) -> None:
    runtime.import_tensorflow()
    from t2t.compat import importing

    importing.import_model(flags)
