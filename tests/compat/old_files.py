"""Writes files as Tensor2Tensor 1.x did, with none of our code."""

import json
import string

import numpy as np
import tensorflow as tf

from tests.helpers import COLOURS

WORDS = [f"{word}_" for word in (*COLOURS, *[*COLOURS.values()][1:])]
SUBTOKENS = ["<pad>_", "<EOS>_", *WORDS, "ro", *string.ascii_lowercase, *"\\_;0123456789 '<>EOSüß"]
HIDDEN, FILTER = 8, 12


def write_subwords(path, subtokens=SUBTOKENS):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"'{each}'\n" for each in subtokens), "utf-8")
    return path


def ids_of(text):
    """For colours."""
    words = (["ro", "t", "_"] if word == "rot" else [f"{word}_"] for word in text.split())
    return [SUBTOKENS.index(piece) for pieces in words for piece in pieces] + [1]


def write_shard(path, examples):
    with tf.io.TFRecordWriter(str(path)) as writer:
        for fields in examples:
            example = tf.train.Example()
            for name, ids in fields.items():
                example.features.feature[name].int64_list.value.extend(ids)
            writer.write(example.SerializeToString())


def old_weights(tables, pre_norm=True, has_inputs=True):
    """Of one layer a stack. `tables` gives the number of ids in each scope of embeddings."""
    shapes, square = {}, [HIDDEN, HIDDEN]
    norm = f"layer_{'prepostprocess' if pre_norm else 'postprocess'}/layer_norm/layer_norm"
    stacks = {"decoder": ["self_attention", *["encdec_attention"] * has_inputs]}
    if has_inputs:
        stacks["encoder"] = ["self_attention"]
        shapes["body/target_space_embedding/kernel"] = [32, HIDDEN]
    for stack, attentions in stacks.items():
        layer = f"body/{stack}/layer_0"
        for part in attentions:
            for name in "q", "k", "v", "output_transform":
                shapes[f"{layer}/{part}/multihead_attention/{name}/kernel"] = square
        for name, shape in ("conv1", [HIDDEN, FILTER]), ("conv2", [FILTER, HIDDEN]):
            shapes |= {f"{layer}/ffn/{name}/kernel": shape, f"{layer}/ffn/{name}/bias": shape[1:]}
        for owner in *(f"{layer}/{x}" for x in (*attentions, "ffn")), *[f"body/{stack}"] * pre_norm:
            shapes |= {f"{owner}/{norm}_{name}": [HIDDEN] for name in ("scale", "bias")}
    for scope, size in tables:
        for index, rows in enumerate(np.array_split(range(size), 16)):
            shapes[f"symbol_modality_{size}_{HIDDEN}/{scope}/weights_{index}"] = [len(rows), HIDDEN]
    generator = np.random.default_rng(0)
    return {f"transformer/{k}": generator.normal(0, 0.5, v).astype("f") for k, v in shapes.items()}


def write_model(folder, weights, step=70, **hparams):
    folder.mkdir(parents=True, exist_ok=True)
    bookkeeping = {"global_step": np.int64(step), "training/beta1_power": np.float32(0.5)}
    tensors = {**weights, **bookkeeping, "losses_avg/problem_0/total_loss": np.float32(1)}
    tf.raw_ops.SaveV2(
        prefix=str(folder / f"model.ckpt-{step}"),
        tensor_names=[*tensors],
        shape_and_slices=[""] * len(tensors),
        tensors=[*tensors.values()],
    )
    (folder / "checkpoint").write_text(f'model_checkpoint_path: "/gone/model.ckpt-{step}"\n')
    values = {"hidden_size": HIDDEN, "filter_size": FILTER, "num_heads": 2, "num_hidden_layers": 1}
    values |= {"pos": "timing", "layer_preprocess_sequence": "n", "learning_rate_minimum": None}
    values |= {"symbol_modality_num_shards": 16, "bottom": {}, "batch_size": 256}
    (folder / "hparams.json").write_text(json.dumps(values | hparams))
    return folder
