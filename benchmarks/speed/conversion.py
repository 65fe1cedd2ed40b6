"""Writes one of our Transformers as a CTranslate2 model."""

from typing import Any

import numpy as np

from benchmarks.speed.sizes import BASE
from benchmarks.speed.training import random_model
from t2t import runtime

_LONGEST = 512
_POSITIONS: dict[str, dict] = {
    "timing": {},
    "rotary": {"rotary_dim": 0, "rotary_interleave": False},
}
_FEED_FORWARD: dict[str, dict] = {
    "dense_relu_dense": {"activation": "RELU"},
    "swiglu": {"activation": "SWISH", "ffn_glu": True},
}


def convert(run: str, folder: str) -> None:
    """With no run, it is the random model at base size."""
    runtime.import_tensorflow()
    import tensorflow as tf
    from ctranslate2 import specs

    from t2t.experiment.run_dir import RunDir
    from t2t.layers.positions import add_timing_signal

    model: Any = RunDir(run).load_model(None, None)[0] if run else random_model(BASE)
    hparams, table = model.hparams, model.target_embedding.table.numpy()
    pre_norm = model.encoder.options.pre_norm
    given = {"num_heads": hparams.num_heads, "pre_norm": pre_norm}
    given |= _FEED_FORWARD[hparams.ffn_layer] | _POSITIONS[hparams.pos]
    given["activation"] = specs.Activation[given["activation"]]
    spec = specs.TransformerSpec(
        specs.TransformerEncoderSpec(len(model.encoder.blocks), **given),
        specs.TransformerDecoderSpec(len(model.decoder.blocks), **given),
    )
    if hparams.pos == "timing":
        signal = add_timing_signal(tf.zeros([1, _LONGEST, hparams.hidden_size]))[0].numpy()
        spec.encoder.position_encodings.encodings = signal
        spec.decoder.position_encodings.encodings = signal
    inputs = model._embed_inputs.table
    input_bias = 0 if model.input_bias is None else model.input_bias.numpy()
    spec.encoder.embeddings[0].weight = inputs.table.numpy() + input_bias / inputs.scale
    spec.decoder.embeddings.weight = table
    spec.decoder.projection.weight = model.head.table.numpy()
    spec.decoder.start_from_zero_embedding = True
    for theirs, stack in (spec.encoder, model.encoder), (spec.decoder, model.decoder):
        if pre_norm:
            _norm(theirs.layer_norm, stack.norm)
        for layer, block in zip(theirs.layer, stack.blocks, strict=True):
            _block(layer, block)
    spec.config.layer_norm_epsilon = hparams.norm_epsilon
    # Padding passes for the unknown token, which a search can be told to avoid.
    spec.config.unk_token, spec.config.eos_token = "0", "1"
    spec.config.bos_token = spec.config.decoder_start_token = "0"
    for register in spec.register_source_vocabulary, spec.register_target_vocabulary:
        register([str(i) for i in range(len(table))])
    spec.validate()
    spec.optimize()
    spec.save(folder)


def _block(layer: Any, block: Any) -> None:
    own = block.self_attention
    _linear(layer.self_attention.linear, [own.query, own.key, own.value], [own.output])
    _norm(layer.self_attention.layer_norm, block.self_norm)
    if cross := getattr(block, "cross_attention", None):
        _linear(layer.attention.linear, [cross.query], [cross.key, cross.value], [cross.output])
        _norm(layer.attention.layer_norm, block.cross_norm)
    linear = layer.ffn.linear_0, layer.ffn.linear_1
    _linear(linear, [block.feed_forward.widen], [block.feed_forward.narrow])
    if block.feed_forward.gate:
        _linear([layer.ffn.linear_0_noact], [block.feed_forward.gate])
    _norm(layer.ffn.layer_norm, block.feed_forward_norm)


def _linear(specs: Any, *groups: list[Any]) -> None:
    for spec, layers in zip(specs, groups, strict=True):
        spec.weight = np.ascontiguousarray(np.hstack([each.kernel.numpy() for each in layers]).T)
        if layers[0].bias is not None:
            spec.bias = layers[0].bias.numpy()


def _norm(spec: Any, norm: Any) -> None:
    spec.gamma, spec.beta = norm.scale.numpy(), norm.bias.numpy()
