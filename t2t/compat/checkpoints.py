"""Where Tensor2Tensor 1.x keeps the weights of its Transformer and Universal Transformer."""

import os
import re

import numpy as np
import tensorflow as tf

from t2t.errors import UserError
from t2t.models.model import Model
from t2t.models.universal_transformer import UniversalTransformer

_BOOKKEEPING = re.compile(r"global_step$|(training|losses_avg|train_stats)/")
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


def load_transformer(
    model: Model, checkpoint: str | os.PathLike[str], target_space_id: int = 0
) -> None:
    """Sets every weight of a model from a checkpoint prefix, such as `model.ckpt-3000`.

    Every variable in the checkpoint must be used, or be known bookkeeping.
    """
    reader = tf.train.load_checkpoint(os.fspath(checkpoint))
    unused = {name for name in reader.get_variable_to_shape_map() if not _BOOKKEEPING.match(name)}

    def read(name: str) -> np.ndarray:
        if not reader.has_tensor(name):
            raise UserError(f"{checkpoint} has no variable {name}.")
        unused.discard(name)
        return reader.get_tensor(name)

    root = "universal_transformer" if isinstance(model, UniversalTransformer) else "transformer"
    for path, parameter in model.parameters.items():
        shape = tuple(parameter.variable.shape)
        if path.endswith("/table"):
            scope = f"{root}/symbol_modality_{shape[0]}_{shape[1]}/{_table_scope(model, path)}"
            shards = sum(name.startswith(f"{scope}/weights_") for name in unused)
            value = np.concatenate([read(f"{scope}/weights_{i}") for i in range(max(shards, 1))])
        elif path == "input_bias":
            value = read(f"{root}/body/target_space_embedding/kernel")[target_space_id]
        else:
            value = read(f"{root}/body/{_body_name(model, path)}")
            if path.endswith("/step_signal/vectors"):
                value = value.reshape(len(value), -1)
        if value.shape != shape:
            raise UserError(f"{path} has shape {shape}, but {value.shape} in {checkpoint}.")
        parameter.variable.assign(value)
    if unused:
        raise UserError(
            f"{checkpoint} has weights that the model lacks: {', '.join(sorted(unused))}."
        )


def _table_scope(model: Model, path: str) -> str:
    if model.hparams.shared_embedding_and_softmax_weights:
        return "shared"
    scopes = {"input_embedding": "input_emb", "embedding": "target_emb", "head": "softmax"}
    return scopes[path.removesuffix("/table")]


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
