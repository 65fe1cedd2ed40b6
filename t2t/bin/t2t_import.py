"""Turns a public checkpoint, or a model of Tensor2Tensor 1.x, into a run directory."""

from t2t import runtime
from t2t.bin.command import Command, entry_point
from t2t.errors import UserError

_OF_TENSOR2TENSOR = (
    *("model_dir", "vocab_file", "target_vocab_file", "oov_token", "target_space_id"),
    *("checkpoint_path", "problem", "ignore_hparams"),
)


def _add_flags(command: Command) -> None:
    command.add("output_dir", "", "The run to write. It must be new or empty.", required=True)
    command.add("pretrained", "", "A public checkpoint: NAME[@REVISION] on the hub, or a folder.")
    command.add("model_dir", "", "Or Tensor2Tensor's, with hparams.json and model.ckpt-N files.")
    command.add("vocab_file", "", "Its .subwords or .tokens file, or bytes.")
    command.add("target_vocab_file", "", "That of the targets, where they have their own.")
    command.add("oov_token", "", "The unknown token of .tokens. Default: <UNK>, <unk> or UNK.")
    command.add("target_space_id", 0, "The problem's target_space_id, if it set one.")
    command.add("checkpoint_path", "", "A prefix such as model.ckpt-3000. Default: the newest.")
    command.add("problem", "", "For t2t-eval and fine-tuning. Default: as the vocabulary is named.")
    command.add("ignore_hparams", "", "Names in hparams.json that the model did not read: a,b.")


@entry_point("t2t-import", __doc__, _add_flags)
def main(flags: Command) -> None:
    if flags.pretrained and (given := list(filter(flags.is_given, _OF_TENSOR2TENSOR))):
        raise UserError(f"--{given[0]} is for a model of Tensor2Tensor, and not for --pretrained.")
    if not (flags.pretrained or (flags.model_dir and flags.vocab_file)):
        raise UserError("Pass --model_dir and --vocab_file, or else --pretrained.")
    runtime.start(worker_gpu=0)
    from t2t.compat import importing
    from t2t.experiment import public_runs

    if flags.pretrained:
        public_runs.import_model(flags.pretrained, flags.output_dir)
    else:
        importing.import_model(flags)
