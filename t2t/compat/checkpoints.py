"""Where Tensor2Tensor 1.x keeps the weights of its Transformer and Universal Transformer."""

import contextlib
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tensorflow as tf

from t2t.errors import UserError
from t2t.features import Features
from t2t.models.model import Model
from t2t.models.universal_transformer import UniversalTransformer

_log = logging.getLogger(__name__)

_BOOKKEEPING = re.compile(
    r"^(training|losses_avg|train_stats)/|^(global_step|beta[12]_power)$|/Adam(_1)?$"
)
_SUBLAYERS = {
    "self_attention": "self_attention",
    "cross_attention": "encdec_attention",
    "feed_forward": "ffn",
}
_PARTS = {
    "query/kernel": "multihead_attention/q/kernel",
    "key/kernel": "multihead_attention/k/kernel",
    "value/kernel": "multihead_attention/v/kernel",
    "output/kernel": "multihead_attention/output_transform/kernel",
    **{
        f"positions/{table}": "multihead_attention/dot_product_attention_relative/"
        f"relative_positions_{table}/embeddings"
        for table in ("keys", "values")
    },
    **{f"widen/{name}": f"conv1/{name}" for name in ("kernel", "bias")},
    **{f"narrow/{name}": f"conv2/{name}" for name in ("kernel", "bias")},
}
_RECURRENCE = {
    "step_signal/vectors": "layer_embedding",
    "halting/unit/kernel": "sigmoid_activation_for_pondering/dense/kernel",
    "halting/bias": "sigmoid_activation_for_pondering/dense/bias",
}


class OldCheckpoint:
    """A name-based checkpoint of TensorFlow 1, by its prefix, such as `model.ckpt-3000`."""

    def __init__(self, prefix: str | os.PathLike[str]) -> None:
        self.prefix = os.fspath(prefix)
        with self._reading():
            self._reader = tf.train.load_checkpoint(self.prefix)
        names = self._reader.get_variable_to_shape_map()
        self.weights = {name for name in names if not _BOOKKEEPING.search(name)}
        self.has_encoder = any("/body/encoder/" in name for name in self.weights)
        self.step = int(self.read("global_step")) if "global_step" in names else 0

    @classmethod
    def find(cls, folder: Path, which: str) -> "OldCheckpoint":
        """By default the one that the file `checkpoint` names, on whatever disk it was."""
        if not folder.is_dir():
            raise UserError(f"--model_dir={folder} is not a directory.")
        if which:
            which = re.sub(r"\.(index|meta|data-\d+-of-\d+)$", "", os.path.expanduser(which))
            prefixes = [Path(which), folder / which, folder / f"model.ckpt-{which}"]
        else:
            state = folder / "checkpoint"
            text = state.read_text("utf-8", "replace") if state.is_file() else ""
            named = re.findall(r'(?<!all_)model_checkpoint_path: *"(?:.*[/\\])?(.+)"', text)
            found = [path.with_suffix("") for path in folder.glob("*.index")]
            found.sort(key=lambda path: -int(re.sub(r"\D", "", path.name) or 0))
            prefixes = [folder / name for name in named] + found
        for prefix in prefixes:
            if Path(f"{prefix}.index").is_file():
                _log.info("Reading %s", prefix)
                return cls(prefix)
        raise UserError(f"{folder} has no checkpoint {which or 'model.ckpt-N'}.index.")

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (tf.errors.OpError, RuntimeError, ValueError, IndexError) as error:
            cause = getattr(error, "message", str(error)).splitlines()[0]
            raise UserError(f"{self.prefix} is damaged, or lacks a file: {cause}") from None

    def read(self, name: str) -> np.ndarray:
        if not self._reader.has_tensor(name):
            raise UserError(f"{self.prefix} has no variable {name}.")
        with self._reading():
            return self._reader.get_tensor(name)

    def model_name(self) -> str:
        roots = sorted({name.split("/")[0] for name in self.weights if "/body/" in name})
        if roots not in (["transformer"], ["universal_transformer"]):
            raise UserError(
                f"{self.prefix} is of the model {' and '.join(roots) or '(none)'}. Only "
                "transformer and universal_transformer can be imported."
            )
        return roots[0]

    def check_vocabularies(self, features: Features) -> None:
        scopes = {name.split("/")[1] for name in self.weights if "_modality_" in name}
        if others := sorted(scope for scope in scopes if not scope.startswith("symbol_modality_")):
            raise UserError(f"{self.prefix} has {others[0]}, and only text can be imported.")
        theirs = sorted({int(scope.split("_")[2]) for scope in scopes})
        ours = sorted({each.vocabulary.vocab_size for each in features.values() if each.vocabulary})
        if ours != theirs:
            hint = "--target_vocab_file gives" if theirs[1:] else "--vocab_file must be"
            raise UserError(
                f"{self.prefix} has embeddings for {' and '.join(map(str, theirs))} ids, but the "
                f"vocabulary has {' and '.join(map(str, ours))}. {hint} the one that it was "
                "trained with."
            )


def load_transformer(
    model: Model, prefix: str | os.PathLike[str], target_space_id: int = 0
) -> None:
    """Sets every weight of a model. Each in the checkpoint must be used, or be bookkeeping."""
    checkpoint = OldCheckpoint(prefix)
    unused = set(checkpoint.weights)

    def read(name: str) -> np.ndarray:
        unused.discard(name)
        return checkpoint.read(name)

    root = "universal_transformer" if isinstance(model, UniversalTransformer) else "transformer"
    for path, parameter in model.parameters.items():
        shape = tuple(parameter.variable.shape)
        if path.endswith("/table"):
            scope = f"{root}/symbol_modality_{shape[0]}_{shape[1]}/{_table_scope(model, path)}"
            shards = sum(name.startswith(f"{scope}/weights_") for name in checkpoint.weights)
            value = np.concatenate([read(f"{scope}/weights_{i}") for i in range(max(shards, 1))])
        elif path == "input_bias":
            spaces = read(f"{root}/body/target_space_embedding/kernel")
            if target_space_id >= len(spaces):
                raise UserError(f"--target_space_id must be below {len(spaces)}.")
            value = spaces[target_space_id]
        else:
            value = read(f"{root}/body/{_body_name(model, path)}")
            if path.endswith("/step_signal/vectors"):
                value = value.reshape(len(value), -1)
        if value.shape != shape:
            raise UserError(f"{path} has shape {shape}, but {value.shape} in {prefix}.")
        parameter.variable.assign(value)
    if unused:
        names = sorted(unused)
        more = f" and {len(names) - 12} more" if names[12:] else ""
        raise UserError(
            f"{prefix} has weights that the model lacks: {', '.join(names[:12])}{more}."
        )


def _table_scope(model: Model, path: str) -> str:
    hparams, table = model.hparams, path.removesuffix("/table")
    if hparams.shared_embedding_and_softmax_weights or (
        hparams.shared_embedding and table != "head"
    ):
        return "shared"
    return {"input_embedding": "input_emb", "embedding": "target_emb", "head": "softmax"}[table]


def _body_name(model: Model, path: str) -> str:
    is_pre_norm = model.hparams.layer_preprocess_sequence == "n"
    norm = f"layer_{'prepostprocess' if is_pre_norm else 'postprocess'}/layer_norm/layer_norm"
    parts = path.split("/", 3)
    if isinstance(model, UniversalTransformer) and parts[1] != "norm":
        parts[0] += f"/universal_transformer_{model.hparams.recurrence_type}"
        parts[1] = parts[1].replace("layer_", "rec_layer_")
    match parts:
        case [stack, "recurrence", owner, part]:
            return f"{stack}/{_RECURRENCE[f'{owner}/{part}']}"
        case [stack, "norm", name]:
            return f"{stack}/{norm}_{name}"
        case [stack, layer, sublayer, name] if sublayer.endswith("_norm"):
            return f"{stack}/{layer}/{_SUBLAYERS[sublayer.removesuffix('_norm')]}/{norm}_{name}"
        case [stack, layer, sublayer, part] if part in _PARTS:
            return f"{stack}/{layer}/{_SUBLAYERS[sublayer]}/{_PARTS[part]}"
    raise UserError(f"Tensor2Tensor's Transformer has nothing like {path}.")
