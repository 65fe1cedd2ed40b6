"""What `t2t-import` does: a Tensor2Tensor 1.x model directory in, a run directory out."""

import dataclasses
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from t2t import registry, storage
from t2t.compat import hparams as old_hparams
from t2t.compat.checkpoints import OldCheckpoint, load_transformer
from t2t.data_generators import schema
from t2t.data_generators.text_problems import text_feature
from t2t.errors import UserError, excerpt
from t2t.experiment import run_dir
from t2t.experiment.settings import Experiment
from t2t.features import Feature, Vocabulary
from t2t.hparams import HParams
from t2t.models.declarations import effect_of
from t2t.models.model import build_model
from t2t.training import checkpoints

_log = logging.getLogger(__name__)

# The weights do not show these, so no default may stand in for them.
_NEEDED = ("hidden_size", "num_heads", "pos", "layer_preprocess_sequence")
# We have other values of these too, but not with weights laid out as they were.
_ONLY = {
    "ffn_layer": ("dense_relu_dense",),
    "multiply_embedding_mode": ("sqrt_depth",),
    "norm_type": ("layer",),
    "pos": ("timing", "none"),
    "self_attention_type": ("dot_product", "dot_product_relative"),
    "transformer_ffn_type": ("fc",),
}


def import_model(flags: Any) -> None:
    """Takes the flags of `t2t-import`."""
    folder = Path(flags.model_dir).expanduser()
    destination = Path(flags.output_dir).expanduser().resolve()
    run_dir.check_unused(destination)
    checkpoint = OldCheckpoint.find(folder, flags.checkpoint_path)
    name = checkpoint.model_name()
    hparams = _hparams(
        folder / "hparams.json", name, flags.ignore_hparams.replace(",", " ").split()
    )

    paths = [Path(x or flags.vocab_file).expanduser() for x in ("", flags.target_vocab_file)]
    vocabularies = [schema.read_vocabulary(path, flags.oov_token or None) for path in paths]
    problem = flags.problem or _problem_of(paths[0], checkpoint.has_encoder)
    stored_problem, reverse = registry.split_problem_name(problem)
    features = _features(vocabularies, checkpoint.has_encoder, reverse)
    checkpoint.check_vocabularies(features)
    model = build_model(name, hparams, features)
    load_transformer(model, checkpoint.prefix, flags.target_space_id)
    if "input_bias" in model.parameters:
        _log.info(
            "Using --target_space_id=%d. It is 0 unless the problem set another, and the model "
            "directory does not record it.",
            flags.target_space_id,
        )

    experiment = Experiment(
        problem=problem,
        model=name,
        hparams_set=f"{name}_base",
        data_dir=str(paths[0].absolute().parent),
        output_dir=str(destination),
    )
    state = {"step": checkpoint.step, **checkpoints.describe_model(name, model)}
    weights = checkpoints.arrays_of(model.parameters, checkpoints.WEIGHTS)
    data = run_dir.Data(Path(experiment.data_dir), stored_problem, reverse, features)
    try:
        run_dir.write_imported(experiment, hparams, data, state, weights)
    except checkpoints.NotFiniteError as error:
        raise UserError(f"{error} is NaN or infinite in {checkpoint.prefix}.") from None
    _log.info("Imported %s at step %d into %s", name, checkpoint.step, flags.output_dir)


def _hparams(path: Path, model: str, ignored: Sequence[str]) -> HParams:
    if not path.is_file():
        raise UserError(f"There is no {path}, which holds the settings that the weights need.")
    given = {k: v for k, v in storage.read_json(path).items() if k not in ignored}
    if missing := [name for name in _NEEDED if name not in given]:
        raise UserError(f"{path} lacks {', '.join(missing)}.")
    hparams, refused, unknown, dropped = registry.hparams(f"{model}_base"), {}, [], {}
    for name, value in given.items():
        if name in hparams:
            try:
                hparams.override({name: old_hparams.in_our_terms(name, value)})
            except UserError as error:
                if effect_of(name, {}) in ("weights", "size"):
                    raise UserError(f"In {path}: {error}") from None
                dropped[name] = value
            if name in _ONLY and hparams.values()[name] not in _ONLY[name]:
                refused[name] = value
        elif name not in old_hparams.KNOWN:
            unknown.append(name)
        elif not old_hparams.KNOWN[name].allows(value):
            (refused if name in old_hparams.OF_THE_MODEL else dropped)[name] = value
    if refused:
        raise UserError(f"{path} has settings that t2t cannot honour: {_listed(refused)}.")
    if unknown:
        raise UserError(
            f"{path} has settings that t2t does not know: {', '.join(unknown)}. If the model did "
            f"not read them, pass --ignore_hparams={','.join(unknown)}."
        )
    if dropped:
        _log.warning("Further training and decoding go without: %s.", _listed(dropped))
    return hparams


def _listed(values: dict[str, Any]) -> str:
    return ", ".join(f"{name}={excerpt(value)}" for name, value in values.items())


def _problem_of(vocabulary: Path, has_inputs: bool) -> str:
    match = re.fullmatch(r"vocab\.(\w+)\.(\d+\.subwords|tokens)", vocabulary.name)
    return match[1] if match else "text2text_files" if has_inputs else "text2self_files"


def _features(sides: list[Vocabulary], has_inputs: bool, reverse: bool) -> dict[str, Feature]:
    """Under `_rev`, each side keeps the dims of the stored side that it is read from."""
    names = ["inputs", "targets"]
    features = {
        name: dataclasses.replace(text_feature(stored, vocabulary), role=name.removesuffix("s"))
        for name, stored, vocabulary in zip(
            names, names[:: -1 if reverse else 1], sides, strict=True
        )
    }
    return features if has_inputs else {"targets": features["targets"]}
